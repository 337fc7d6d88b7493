"""Appending, rewinding, forking and batching sequences, with paged, dense and device caches."""

import gc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from generator_support import MODELS, RAGGED, Text, make, open_generator, run_program, step_together, tokens_of

import ferrule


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


@pytest.mark.parametrize("name", ["genai", "plain", "attention"])
def test_a_bfloat16_decoder_runs_on_cpu(name, tmp_path):
    model = make(name)
    path = model.save(tmp_path) / "model.onnx"
    narrow = onnx.load(path)
    for weight in narrow.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT:
            array = np.maximum(onnx.numpy_helper.to_array(weight), -3e38).astype(ml_dtypes.bfloat16)
            weight.CopyFrom(onnx.numpy_helper.from_array(np.asarray(array), weight.name))
    for port in (*narrow.graph.input, *narrow.graph.output):
        if port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            port.type.tensor_type.elem_type = onnx.TensorProto.BFLOAT16
    for cast in (each for each in narrow.graph.node if each.op_type == "Cast"):
        if cast.attribute[0].i == onnx.TensorProto.FLOAT:
            cast.attribute[0].i = onnx.TensorProto.BFLOAT16
    onnx.save(narrow, path)
    text = Text(model, ferrule.Generator(tmp_path, threads=1, backends=["cpu"], require_full=True), tokens_of(20))
    for token in tokens_of(3):
        text.check(2e-2)  # against the float32 weights
        text.append([token])


def test_the_rotations_of_a_long_context_are_read_as_they_are_needed(tmp_path):
    model = make("genai", context=2**15, heads=2, head_size=64, layers=1)
    path = model.save(tmp_path) / "model.onnx"
    onnx.save(onnx.load(path), path, save_as_external_data=True)
    generator = ferrule.Generator(tmp_path, threads=1)
    texts = [Text(model, generator, tokens_of(count)) for count in (3, 70)]
    for _ in range(3):
        step_together(generator, texts)
    for text in texts:
        text.check()
    assert generator.stats()["prepared_bytes"] < 2**15 * 32 * 4  # which one of the two tables has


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


@pytest.mark.parametrize(
    "options", [{"batch_split": 2}, {"compile_mode": "frozen"}, {"compile_mode": "strict"}, {"cache_bytes": 1}], ids=str
)
def test_a_sessions_options_change_no_answer(options, tmp_path):
    for name in ("genai", "plain"):
        model = make(name, layers=1)
        run_program(model, open_generator(model, tmp_path / name, **options), 3, 12)


def test_a_recorded_decoder_is_saved_as_a_bundle(tmp_path):
    model = make("plain", layers=1)
    generator = open_generator(model, tmp_path)
    generator.decoder.record()
    tokens = list(generator.generate(tokens_of(9), 3, stop_tokens=[]))
    generator.decoder.build()
    generator.decoder.save(tmp_path / "model.ferrule")
    reopened = ferrule.Generator(tmp_path / "model.ferrule")
    assert list(reopened.generate(tokens_of(9), 3, stop_tokens=[])) == tokens == model.greedy(tokens_of(9), 3)
