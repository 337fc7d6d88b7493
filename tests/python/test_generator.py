"""A generator's sequences, held against ONNX Runtime reading the same tokens from scratch."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from decoders import FORMS, decoder, encoder_decoder
from gpu_support import GPU
from support import assert_close, make_graph, make_model, node, random, require_backend, run_onnxruntime

import ferrule

MODELS = [*FORMS, "pair", "merged_pair"]
RAGGED = ["genai", "plain", "gpt2", "attention", "merged"]
PLACES = {"paged": {}, "dense": {"backends": ["reference"]}, "device": {"device": GPU}}
TOLERANCE = 2e-5


def make(name, **sizes):
    return encoder_decoder(name == "merged_pair", **sizes) if "pair" in name else decoder(name, **sizes)


def open_generator(model, folder, place="paged", **options):
    if place == "device":
        require_backend(GPU)
    generator = ferrule.Generator(model.save(folder), **({"threads": 1} | PLACES[place] | options))
    assert generator.describe()["cache"] == ("paged" if place == "paged" else "dense")
    return generator


def tokens_of(count, seed=0):
    return np.random.default_rng([seed, count]).integers(0, 97, count).tolist()


class Text:
    """A sequence, beside a plain list of what its tokens should be."""

    def __init__(self, model, generator, tokens=(), source_length=9):
        self.model, self.tokens = model, []
        self.source = tokens_of(source_length, 1) if generator.encoder else None
        self.sequence = generator.start(self.source and {"input_ids": np.array([self.source])})
        self.append(tokens)

    def append(self, tokens):
        self.sequence.append(tokens)
        self.tokens += tokens

    def fork(self):
        twin = object.__new__(Text)
        vars(twin).update(vars(self), sequence=self.sequence.fork(), tokens=list(self.tokens))
        return twin

    def expected(self):
        return self.model.logits(self.tokens, self.source)[-1]

    def check(self, tolerance=TOLERANCE):
        assert self.sequence.tokens == self.tokens
        assert_close(self.sequence.logits(), self.expected(), tolerance)

    def take(self, token):
        """Notes a greedy choice, which must be the likeliest token to within rounding."""
        expected = self.expected()
        assert expected[token] >= expected.max() - 1e-4
        self.tokens.append(token)


def step_together(generator, texts):
    for text, token in zip(texts, generator.next([text.sequence for text in texts]), strict=True):
        text.take(token)


@pytest.mark.parametrize("place", ["paged", "dense"])
@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_onnxruntimes(name, place, tmp_path):
    model = make(name)
    text = Text(model, open_generator(model, tmp_path, place), tokens_of(61))
    text.check()
    tokens = [text.sequence.next() for _ in range(6)]
    assert tokens == model.greedy(text.tokens, 6, text.source)
    text.tokens += tokens
    text.check()


@pytest.mark.parametrize("name", ["genai", "plain", "gpt2", "merged"])
@pytest.mark.parametrize("window", [0, 70])
def test_a_long_prompt_goes_in_a_few_chunks(name, window, tmp_path):
    model = make(name, window=window)
    generator = open_generator(model, tmp_path)
    text = Text(model, generator, tokens_of(5))
    text.append(tokens_of(256 + 128 + 48 + 3))
    assert generator.stats()["runs"] <= 5
    assert generator.describe()["last_row_only"]
    text.check()


def run_program(model, generator, seed, steps):
    dice = np.random.default_rng(seed)
    texts = [Text(model, generator, tokens_of(60 + 2 * i, seed), source_length=60 + 8 * i) for i in range(2)]
    for _ in range(steps):
        text = texts[dice.integers(len(texts))]
        group = [texts[i] for i in dice.permutation(len(texts))[: dice.integers(2, 5)]]
        match dice.choice(["append", "rewind", "fork", "next", "batch", "append_each", "check"]):
            case "append":
                text.append(dice.integers(0, 97, dice.choice([1, 2, 5, 66] if len(text.tokens) < 99 else 3)).tolist())
            case "rewind":
                length = int(dice.choice([0, 1, 63, 64, 65, len(text.tokens) - 1, len(text.tokens)]))
                text.tokens = text.tokens[:length]
                text.sequence.rewind(len(text.tokens))
                text.append([] if text.tokens else [3])
            case "fork":
                texts = [*texts, text.fork()][-4:]
            case "next":
                text.take(text.sequence.next())
            case "batch":
                for _ in range(3):
                    step_together(generator, group)
            case "append_each":
                generator.append([each.sequence for each in group], added := tokens_of(len(group), seed))
                for each, token in zip(group, added, strict=True):
                    each.tokens.append(token)
            case "check":
                text.check()
    for text in texts:
        text.check()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("place", "steps"), [("paged", 40), ("dense", 16)])
def test_random_programs_agree_with_computing_from_scratch(name, place, steps, tmp_path):
    model = make(name, layers=1 if place == "dense" else 2)
    generator = open_generator(model, tmp_path, place)
    run_program(model, generator, MODELS.index(name), steps)
    gc.collect()
    assert generator.describe()["cache_bytes"] == 0


@pytest.mark.parametrize("name", ["genai", "merged_pair"])
def test_a_cache_on_a_device_can_be_batched_and_rewound(name, tmp_path):
    model = make(name, layers=1)
    generator = open_generator(model, tmp_path, "device")
    first = Text(model, generator, tokens_of(3))
    second = first.fork()
    second.sequence.rewind(2)
    second.tokens.pop()
    second.append([5])
    for _ in range(3):
        step_together(generator, [first, second])
    first.check()
    second.check()


@pytest.mark.parametrize("place", ["paged", "dense"])
@pytest.mark.parametrize("name", MODELS)
def test_sequences_share_passes_where_the_model_allows(name, place, tmp_path):
    model = make(name, layers=1)
    generator = open_generator(model, tmp_path, place)
    assert generator.describe()["ragged_batches"] == (name in RAGGED)
    texts = [Text(model, generator, tokens_of(n, i), source_length=3 + 33 * i) for i, n in enumerate([63, 4, 63, 4])]
    step_together(generator, texts)  # The prompts' logits are there already.
    before = generator.stats()["runs"]
    step_together(generator, texts[:1])
    one_pass, texts[0] = generator.stats()["runs"] - before, Text(model, generator, tokens_of(63))
    texts[0].take(texts[0].sequence.next())
    before = generator.stats()["runs"]
    for _ in range(2):
        step_together(generator, texts)
    assert generator.stats()["runs"] - before == 2 * one_pass * (1 if name in RAGGED else 2)
    for text in texts:
        text.check()


def test_next_costs_one_pass_and_the_first_none(tmp_path):
    generator = open_generator(make("genai"), tmp_path)
    assert len(list(generator.generate(tokens_of(8), max_new_tokens=5, stop_tokens=[]))) == 5
    assert generator.stats()["runs"] == 1 + 4


def test_forks_share_pages_until_they_write(tmp_path):
    generator = open_generator(make("genai"), tmp_path)
    page_bytes = 2 * 2 * 2 * 16 * 64 * 4  # layers, keys and values, heads, their size, positions, bytes

    def pages():
        return generator.describe()["cache_bytes"] / page_bytes

    sequence = generator.start()
    assert pages() == 0
    sequence.append(tokens_of(130))
    twin = sequence.fork()
    assert pages() == 3
    twin.append([1])
    assert pages() == 4
    sequence.rewind(64)
    assert pages() == 3
    del twin
    assert pages() == 1


@pytest.mark.parametrize("name", ["pair", "merged_pair"])
def test_forks_share_the_keys_of_the_encoder(name, tmp_path):
    model = make(name)
    generator = open_generator(model, tmp_path)
    text = Text(model, generator, source_length=130)
    twins = [text.fork() for _ in range(3)]
    for token, twin in enumerate(twins):
        twin.append([0, token])
        twin.append([5])
        twin.check()
    assert generator.encoder.stats()["runs"] == 1
    assert generator.describe()["cache_bytes"] == (3 + len(twins)) * 2 * 2 * 4 * 16 * 64 * 4


def test_the_encoders_mask_is_honoured(tmp_path):
    model = make("merged_pair")
    generator = open_generator(model, tmp_path)
    padded = {"input_ids": np.array([[5, 6, 7, 0, 0]]), "attention_mask": np.array([[1, 1, 1, 0, 0]])}
    assert list(generator.generate(inputs=padded, max_new_tokens=4, stop_tokens=[])) == model.greedy([0], 4, [5, 6, 7])


@pytest.mark.parametrize("name", ["genai", "plain", "merged_pair"])
def test_lowered_precision_halves_the_cache(name, tmp_path):
    model, sizes = make(name), []
    for precision, dtype in [("f32", "float32"), ("f16", "float16")]:
        generator = open_generator(model, tmp_path, precision=precision)
        text = Text(model, generator, tokens_of(70))
        text.sequence.rewind(66)
        del text.tokens[66:]
        text.append([1])
        text.check(5e-3)
        assert generator.describe()["cache_dtype"] == dtype
        sizes.append(generator.describe()["cache_bytes"])
    assert sizes[0] == 2 * sizes[1]


@pytest.mark.parametrize("place", ["paged", "dense"])
def test_what_was_rewound_leaves_no_trace(place, tmp_path):
    """A masked key that is NaN would still spoil the sum."""
    model = make("plain")
    (table,) = (each for each in model.model.graph.initializer if each.name == "embedding")
    table.raw_data = np.full(64, np.nan, np.float32).tobytes() + table.raw_data[4 * 64 :]
    generator = open_generator(model, tmp_path, place)
    text, longer = Text(model, generator, [5, 6, 7]), Text(model, generator, [9] * 8)
    text.sequence.append([0, 0, 0])
    with pytest.raises(ferrule.InvalidModelError, match="NaN"):
        text.sequence.next()
    text.sequence.rewind(3)
    for _ in range(2):
        step_together(generator, [text, longer])
    text.check()


def test_threads_use_forks_of_one_sequence(tmp_path):
    model = make("genai")
    generator = open_generator(model, tmp_path, threads=2)
    root = Text(model, generator, tokens_of(60))
    texts = [root.fork() for _ in range(4)]
    del generator, root  # The sequences keep the model alive.

    def go_on(seed):
        for token in tokens_of(10, seed):
            texts[seed].append([token])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(go_on, range(4)))
    for text in texts:
        text.check()


def test_a_recurrent_state_is_rewound_by_reading_again(tmp_path):
    """The state is the sum of the embeddings so far, as in the hybrid models that have one beside their keys."""
    nodes = [
        node("Gather", "table input_ids", "x"),
        node("ReduceSum", "x one", "added"),
        node("Add", "past.0.recurrent added", "present.0.recurrent"),
        node("MatMul", "present.0.recurrent head", "logits"),
    ]
    state, weights = (np.float32, ["batch", 1, 8]), {"table": random(97, 8), "head": random(8, 97), "one": [1]}
    inputs = {"input_ids": (np.int32, ["batch", "count"]), "past.0.recurrent": state}
    model = make_model(nodes, inputs, {"logits": (np.float32, ["batch", 1, 97]), "present.0.recurrent": state}, weights)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    generator = ferrule.Generator(tmp_path)
    sequence = generator.start()
    sequence.append(tokens_of(20))
    twin = sequence.fork()
    twin.rewind(7)
    sequence.rewind(7)
    generator.append([sequence, twin], [1, 2])
    generator.append([twin, sequence], [3, 4])
    for each in (sequence, twin):
        feed = {"input_ids": np.int32([each.tokens]), "past.0.recurrent": np.zeros((1, 1, 8), np.float32)}
        assert_close(each.logits(), run_onnxruntime(model, feed)[0][0, 0])


def switching_model(length):
    """As onnxruntime-genai builds Phi-3 for long contexts: a text of more than `length` tokens is rotated otherwise."""
    model = make("genai", layers=1)
    graph = model.model.graph
    (attention,) = (each for each in graph.node if each.op_type == "GroupQueryAttention")
    cos, sin = attention.input[7:9]
    branches = {
        branch: make_graph(
            [node("Identity", table, f"{branch}{i}") for i, table in enumerate(tables)],
            {},
            {f"{branch}{i}": (np.float32, None) for i in range(2)},
        )
        for branch, tables in [("then_branch", (sin, cos)), ("else_branch", (cos, sin))]
    }
    attention.input[7:9] = "cos", "sin"
    for each in [
        node("If", "is_long", "cos sin", **branches),
        node("Greater", "mask_length switch", "is_long"),
        node("Gather", "mask_shape one", "mask_length"),
        node("Shape", "attention_mask", "mask_shape"),
        node("Constant", "", "one", value_int=1),
        node("Constant", "", "switch", value_int=length),
    ]:
        graph.node.insert(0, each)
    return model


@pytest.mark.parametrize("place", ["paged", "dense"])
def test_a_text_is_read_again_where_its_rotation_switches(place, tmp_path):
    model = switching_model(64)
    generator = open_generator(model, tmp_path, place)
    assert generator.describe()["ragged_batches"]
    Text(model, generator, tokens_of(90)).check()
    run_program(model, generator, 1, 40)


def scattering_model(room):
    """ONNX's own form of a cache with room: TensorScatter writes it, and Attention is told how much is filled."""
    nodes = [
        node("Gather", "table input_ids", "x"),
        node("Unsqueeze", "x one", "h"),
        node("TensorScatter", "past.0.key h write_indices", "present.0.key"),
        node("Neg", "h", "v"),
        node("TensorScatter", "past.0.value v write_indices", "present.0.value"),
        node("Attention", ["h", "present.0.key", "present.0.value", "", "", "", "nonpad_kv_seqlen"], "y", is_causal=1),
        node("Squeeze", "y one", "z"),
        node("MatMul", "z head", "logits"),
    ]
    cache, lengths = (np.float32, ["batch", 1, room, 8]), (np.int64, ["batch"])
    inputs = {"input_ids": (np.int64, ["batch", "count"]), "write_indices": lengths, "nonpad_kv_seqlen": lengths}
    inputs |= {"past.0.key": cache, "past.0.value": cache}
    outputs = {"logits": (np.float32, ["batch", "count", 97]), "present.0.key": cache, "present.0.value": cache}
    model = make_model(nodes, inputs, outputs, {"table": random(97, 8), "head": random(8, 97), "one": [1]}, 24)

    def logits(tokens, _source):
        x = random(97, 8).astype(np.float64)[tokens]
        weights = np.exp(x @ x[-1] / 8**0.5)
        return [-weights @ x / weights.sum() @ random(8, 97)]

    return SimpleNamespace(model=model, logits=logits)


@pytest.mark.parametrize("room", [200, "room"])
def test_a_cache_with_room_is_shared_by_forks_and_written_in_place(room, tmp_path):
    model = scattering_model(room)
    (tmp_path / "model.onnx").write_bytes(model.model.SerializeToString())
    generator = ferrule.Generator(tmp_path, threads=1)
    assert generator.context_length == (200 if room == 200 else None)
    for seed in range(3):
        run_program(model, generator, seed, 40)


# ---- Errors ----


@pytest.mark.parametrize("place", ["paged", "dense"])
@pytest.mark.parametrize("name", ["genai", "gpt2"])
def test_a_full_context_is_an_error_and_the_sequence_goes_on(name, place, tmp_path):
    """With no configuration, the limit is the size of the table of rotations or positions."""
    model = make(name, context=70, layers=1)
    model.files = {"model.onnx": model.model}
    generator = open_generator(model, tmp_path, place)
    assert generator.context_length == 70
    text = Text(model, generator, tokens_of(68))
    with pytest.raises(ferrule.LimitExceededError, match=r"context is full.* 68 .* 3 .* 70"):
        text.sequence.append([1, 2, 3])
    for token in list(text.sequence.generate(stop_tokens=[])):
        text.take(token)
    assert len(text.sequence) == 70
    with pytest.raises(ferrule.LimitExceededError, match="context is full"):
        text.sequence.next()
    text.check()


def test_wrong_calls_leave_the_sequence_as_it_was(tmp_path):
    model = make("plain")
    generator = open_generator(model, tmp_path)
    text, empty = Text(model, generator, [4, 5]), generator.start()
    for call, words in [
        (lambda: text.sequence.append([1, 97]), "97"),
        (lambda: text.sequence.append([-1]), "-1"),
        (lambda: text.sequence.rewind(3), "has only 2"),
        (lambda: generator.next([text.sequence, empty]), "empty"),
        (empty.logits, "empty"),
        (lambda: generator.start({"input_ids": np.array([[1]])}), "no encoder"),
    ]:
        with pytest.raises(ferrule.InvalidArgumentError, match=words):
            call()
    text.check()


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({}, "missing input 'input_ids'"),
        ({"input_ids": np.array([[1], [2]])}, "batch of one"),
        ({"input_ids": np.zeros((1, 0), np.int64)}, "not empty"),
        ({"input_ids": np.array([[-1]])}, "-1 is negative"),
        ({"input_ids": np.array([[97]])}, "97"),
        ({"input_id": np.array([[1]])}, "no input 'input_id'"),
    ],
)
def test_wrong_inputs_for_the_encoder_are_named(inputs, words, tmp_path):
    with pytest.raises(ferrule.Error, match=words):
        open_generator(make("pair"), tmp_path).start(inputs)


@pytest.mark.parametrize("place", ["paged", "dense"])
def test_a_pass_that_fails_undoes_the_chunks_before_it(place, tmp_path):
    """Positions are looked up in a way that hides the size of their table, so the model itself runs off its end."""
    model = make("gpt2", context=300, layers=1)
    (gather,) = (each for each in model.model.graph.node if each.input[0] == "positions")
    gather.input[1] = "hidden_positions"
    model.model.graph.node.insert(0, node("Abs", "position_ids", "hidden_positions"))
    model.files = {"model.onnx": model.model}
    text = Text(model, open_generator(model, tmp_path, place), tokens_of(10))
    before = text.sequence.logits()
    with pytest.raises(ferrule.Error):
        text.sequence.append(tokens_of(295))
    np.testing.assert_array_equal(text.sequence.logits(), before)
    text.append([1, 2])
    text.check()


# ---- Cancellation ----


def test_a_cancellation_is_reported_once(tmp_path):
    model = make("genai")
    generator = open_generator(model, tmp_path)
    first, second = Text(model, generator, [4, 5]), Text(model, generator, [6])
    for call in [second.sequence.next, lambda: generator.append([first.sequence, second.sequence], [1, 2])]:
        second.sequence.cancel()
        with pytest.raises(ferrule.CancelledError):
            call()
        first.check()
        second.check()


def test_another_thread_cancels_a_long_prompt(tmp_path):
    model = make("plain", context=1 << 20)
    generator = open_generator(model, tmp_path)
    text = Text(model, generator, tokens_of(10))
    pages, runs = generator.describe()["cache_bytes"], generator.stats()["runs"]

    def cancel_once_under_way():
        while generator.stats()["runs"] < runs + 2:
            pass
        text.sequence.cancel()

    canceller = threading.Thread(target=cancel_once_under_way, daemon=True)
    canceller.start()
    with pytest.raises(ferrule.CancelledError):
        text.sequence.append(np.ones(1 << 17, np.int64))
    canceller.join()
    assert generator.describe()["cache_bytes"] == pages
    text.append([3])
    text.check()
