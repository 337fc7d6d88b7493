"""The length of a KV cache as a run-time number: one engine for every step, near misses, and appending in place."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from decoders import FLOAT, FORMS, Builder, decoder, encoder_decoder
from support import assert_close, make_graph, make_model, node, open_session, random, run_cli, run_onnxruntime

import ferrule

CACHE = (np.float32, [1, 2, "past", 8])


def oracle(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def advance(session, model, pieces, past=None, expected=None):
    """Feeds each piece of tokens in turn, holds every output against ONNX Runtime's, and gives the last presents."""
    expected = expected or oracle(model.model)
    for tokens in pieces:
        feed = model.feed(tokens, past)
        outputs = session.run(None, feed)
        assert_close(outputs, expected.run(None, feed), 2e-5)
        past = outputs[1:]
    return past


def singles(count):
    return [[3 + i % 90] for i in range(count)]


def counts(session):
    stats = session.stats()
    return {name: stats[name] for name in ("hits", "misses", "stand_in_runs", "compiles")}


# ---- One engine ----


@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize("form", FORMS)
def test_one_engine_serves_every_step(form, window):
    model = decoder(form, window=window)
    session = open_session(model.model)
    past = advance(session, model, [[5, 6, 7], [8]])
    assert counts(session) == {"hits": 0, "misses": 2, "stand_in_runs": 0, "compiles": 2}
    advance(session, model, singles(70), past)
    assert counts(session) == {"hits": 70, "misses": 2, "stand_in_runs": 0, "compiles": 2}


@pytest.mark.parametrize("form", [form for form in FORMS if form != "merged"])
def test_an_engine_made_for_one_token_and_no_past_serves_longer_caches(form):
    model = decoder(form)
    session = open_session(model.model)
    advance(session, model, singles(6))
    advance(session, model, singles(2))
    assert counts(session) == {"hits": 7, "misses": 1, "stand_in_runs": 0, "compiles": 1}


@pytest.mark.parametrize("form", ["genai", "plain_no_positions", "gpt2"])
def test_an_engine_made_for_the_last_position_serves_shorter_caches(form):
    model = decoder(form, context=16)
    past = advance(open_session(model.model), model, [list(range(15))])
    session = open_session(model.model)
    advance(session, model, singles(1), past)
    advance(session, model, singles(16))
    assert counts(session)["compiles"] == 1


@pytest.mark.parametrize("form", ["genai", "plain", "gpt2", "attention"])
def test_chunks_of_a_prompt_share_an_engine_and_large_masks_are_right(form):
    model = decoder(form)
    session = open_session(model.model)
    advance(session, model, np.random.default_rng(0).integers(0, 97, (4, 128)))
    assert counts(session)["compiles"] == 1


@pytest.mark.parametrize("form", ["plain", "gpt2", "attention"])
def test_a_mask_is_read_anew_in_each_step(form):
    model, numbers = decoder(form), np.random.default_rng(1)
    session, expected, past = open_session(model.model), oracle(model.model), None
    for total in range(1, 12):
        mask = numbers.integers(0, 2, (2, total))
        mask[:, -1] = 1
        feed = model.feed([[4], [9]], past, mask)
        outputs = session.run(None, feed)
        assert_close(outputs, expected.run(None, feed), 2e-5)
        past = outputs[1:]
    assert counts(session)["compiles"] == 1


@pytest.mark.parametrize("merged", [False, True])
def test_one_engine_serves_every_length_of_source_and_target(merged):
    model = encoder_decoder(merged)
    session, expected, s = open_session(model.model), oracle(model.model), model.sizes
    for seed, (seen, source) in enumerate([(4, 4), (5, 4), (1, 9), (70, 1), (3, 3)]):
        feed = {"input_ids": np.array([[7]]), "encoder_attention_mask": np.ones((1, source), np.int64)}
        feed |= {"use_cache_branch": np.array([True]), "encoder_hidden_states": random(1, source, s.width)}
        for i, port in enumerate(session.get_inputs()):
            if port.name.startswith("past"):
                length = source if "encoder" in port.name else seen
                feed[port.name] = random(1, s.heads, length, s.head_size, seed=100 * seed + i)
        feed = {port.name: feed[port.name] for port in session.get_inputs()}
        assert_close(session.run(None, feed), expected.run(None, feed), 2e-5)
    assert counts(session)["compiles"] == 1


@pytest.mark.parametrize("mode", ["background", "lazy", "frozen"])
def test_stand_ins_and_later_engines_serve_every_length(mode):
    model = decoder("plain")
    session = open_session(model.model, compile_mode=mode)
    past = advance(session, model, singles(3))
    session.wait()
    before = counts(session)
    advance(session, model, singles(20), past)
    grown = {name: count - before[name] for name, count in counts(session).items() if count != before[name]}
    assert grown == ({"misses": 20, "stand_in_runs": 20} if mode == "frozen" else {"hits": 20})


@pytest.mark.parametrize("options", [{"compile_mode": "background"}, {"cache_bytes": 1}], ids=str)
@pytest.mark.parametrize("form", ["genai", "merged"])
def test_threads_at_different_lengths_share_a_session(form, options):
    model = decoder(form)
    session, expected = open_session(model.model, threads=2, **options), oracle(model.model)

    def decode(start):
        past = advance(session, model, [list(range(start)), *singles(4)], expected=expected)
        session.trim()
        advance(session, model, singles(4), past, expected)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(decode, [1, 3, 60, 70]))


def test_masks_in_a_buffer_of_multi_head_attention_need_one_engine():
    def feed(held):
        masks = {"mask": np.int32(random(1, held + 1) > -1), "bias": random(1, 2, 1, held + 1)}
        return pasts(16) | masks | {"q": random(1, 1, 16), "held": np.array([held], np.int32)}

    names = ["q", "q", "q", "", "mask", "bias", "past_k", "past_v", "held"]
    layer = node("MultiHeadAttention", names, "y present_k present_v", domain="com.microsoft", num_heads=2)
    inputs = feed(1) | {"mask": (np.int32, [1, "total"]), "bias": (np.float32, [1, 2, 1, "total"])}
    model = make_model([layer], inputs, dict.fromkeys(layer.output, (np.float32, None)))
    session, expected = open_session(model), oracle(model)
    for held in (3, 4, 9, 1):
        assert_close(session.run(None, feed(held)), expected.run(None, feed(held)))
    with pytest.raises(ferrule.InvalidArgumentError, match="all past and new keys"):
        session.run(None, feed(5) | {"bias": random(1, 2, 1, 5)})
    assert counts(session)["compiles"] == 1


# ---- Profiles, bundles, the disk tier and reports ----


@pytest.mark.parametrize("form", ["genai", "plain"])
def test_an_engine_that_was_built_or_stored_serves_lengths_outside_its_samples(form, tmp_path):
    model = decoder(form)
    path = model.save(tmp_path) / "model.onnx"
    options = {"compile_mode": "frozen", "cache_dir": tmp_path / "cache"}
    built = open_session(path, **options)
    built.build([model.feed([1])])
    built.save(tmp_path / "model.ferrule")
    built.wait()
    given = open_session(model.model, compile_mode="frozen")
    given.set_profiles(json.dumps(built.profiles()))
    given.build()
    for session in (
        built,
        given,
        open_session(path, **options),
        open_session(tmp_path / "model.ferrule", cache_dir=""),
    ):
        before = counts(session)
        advance(session, model, singles(9))
        assert counts(session) == before | {"hits": before["hits"] + 9}


def test_reports_say_what_is_read_at_run_time(tmp_path):
    model = decoder("plain")
    session = open_session(model.model)
    (segment,) = session.report()["segments"]
    said = {each["name"]: each.get("run_time") for each in segment["inputs"]}
    pasts = {name: "length" for name in said if name.startswith("past")}
    assert said == {"input_ids": None, "position_ids": None, "attention_mask": "last axis"} | pasts
    assert "(length at run time)" in session.summary()
    assert session.report(dry_run=True)["segments"][0]["dry_run"] == "passed"
    prelude, body = run_cli("explain", model.save(tmp_path) / "model.onnx", "--dump", "specialise").stdout.split(
        "# the body"
    )
    assert "Shape(" in prelude and "Attention(" not in prelude
    assert "Attention(" in body and "Shape(" not in body
    feed = model.feed([3], advance(session, model, [[1, 2]]))
    assert session.trace(feed)[0]["kind"] == "prelude"
    assert [each["agrees"] for each in session.verify(feed)["segments"]] == [True]


def test_a_batch_with_a_cache_can_be_split():
    model = decoder("genai")
    axes = {port.name: 0 for port in (*model.model.graph.input, *model.model.graph.output)}
    session = open_session(model.model, batch_split=2, batch_axes=axes)
    advance(session, model, [[[i], [i + 1]] for i in range(6)])
    assert counts(session)["compiles"] == 1
    assert counts(session)["hits"] >= 10


# ---- Near misses ----


def attention_and(write, more_inputs=None):
    """One Attention with a past, and a further output `extra` that `write(builder, y)` makes."""
    b = Builder()
    y, _, _ = b.Attention("q", "q", "q", "", "past_k", "past_v", to_names=["y", "present_k", "present_v"])
    b.Identity(write(b, y), to_names=["extra"])
    inputs = {"q": (np.float32, [1, 2, 1, 8]), "past_k": CACHE, "past_v": CACHE} | (more_inputs or {})
    return make_model(b.nodes, inputs, "y present_k present_v extra", b.weights, 23)


def length(b, of="past_k"):
    return b.size(of, 2)


def pasts(size):
    return {"q": random(1, 2, 1, 8), "past_k": random(1, 2, size, 8, seed=1), "past_v": random(1, 2, size, 8, seed=2)}


LENGTH_IS_DATA = {
    "scale": lambda b, y: b.Mul(y, b.Cast(length(b), to=FLOAT)),
    "of the present": lambda b, y: b.Add(y, b.Cast(length(b, "present_v"), to=FLOAT)),
    "threshold": lambda b, y: b.Where(b.Greater(length(b), 9), y, b.Neg(y)),
    "an output": lambda b, y: b.Shape("present_k"),
    "rows of a large table": lambda b, y: b.Add(
        y, b.Slice(b.learned("table", 400, 8), b.shape(length(b)), b.shape(b.Add(length(b), 1)))
    ),
}
LENGTH_SIZES_THE_BODY = {
    "always": lambda b, y: b.Tile(y, b.shape(1, 1, b.Add(length(b), 1), 1)),
    "only from ten on": lambda b, y: b.Tile(y, b.shape(1, 1, b.Max(b.Sub(length(b), 8), 1), 1)),
    "only below three": lambda b, y: b.Tile(y, b.shape(1, 1, b.Min(b.Add(length(b), 1), 4), 1)),
    "by broadcasting": lambda b, y: b.Mul(
        y, b.Cast(b.Unsqueeze(b.Range(0, b.Div(b.Add(length(b), 8), 8), 1), [1]), to=FLOAT)
    ),
    "a slice of an activation": lambda b, y: b.Slice(
        y, b.shape(b.Mod(length(b), 8)), b.shape(b.Add(b.Mod(length(b), 8), 1)), [3]
    ),
    "the present is read": lambda b, y: b.ReduceSum("present_k", [2]),
    "the past is read": lambda b, y: b.ReduceSum("past_v", [2]),
    "an output that grows": lambda b, y: b.Range(0, length(b), 1),
}
LENGTHS = [4, 5, 0, 1, 2, 9, 10, 11, 17, 4]


@pytest.mark.parametrize("case", LENGTH_IS_DATA)
def test_a_length_that_is_only_data_needs_one_engine(case):
    model = attention_and(LENGTH_IS_DATA[case])
    session, expected = open_session(model), oracle(model)
    for size in LENGTHS:
        assert_close(session.run(None, pasts(size)), expected.run(None, pasts(size)))
    assert counts(session)["compiles"] == 1


@pytest.mark.parametrize("mode", ["strict", "background"])
@pytest.mark.parametrize("case", LENGTH_SIZES_THE_BODY)
def test_a_length_that_decides_a_shape_falls_back_to_exact_shapes(case, mode):
    model = attention_and(LENGTH_SIZES_THE_BODY[case])
    session, expected = open_session(model, compile_mode=mode), oracle(model)
    for size in LENGTHS:
        assert_close(session.run(None, pasts(size)), expected.run(None, pasts(size)))
    assert session.stats()["runs"] == len(LENGTHS)


def random_use_of_the_length(seed):
    """Arithmetic on the length, with flat stretches and jumps, that becomes sizes, indices or data."""
    numbers = np.random.default_rng(seed)

    def pick(*choices):
        return choices[numbers.integers(len(choices))]()

    def number(b, depth=3):
        k = int(numbers.integers(1, 12))
        if not depth:
            return length(b, str(numbers.choice(["past_k", "past_v", "present_k"])))
        n = number(b, depth - 1)
        return pick(
            lambda: b.Min(n, k),
            lambda: b.Max(n, k),
            lambda: b.Div(n, k),
            lambda: b.Mod(n, k),
            lambda: b.Size(b.Range(n, b.Add(number(b, 0), k), 1)),
            lambda: b.Size(b.Slice(b.learned("long", 1100), b.shape(n), b.shape(b.Add(n, k)))),
        )

    def write(b, y):
        for _ in range(2):
            n = b.Add(number(b), 1)
            ramp = b.Cast(b.Range(0, n, 1), to=FLOAT)
            y = pick(
                lambda y=y, ramp=ramp: b.Add(y, b.ReduceSum(ramp)),
                lambda y=y, ramp=ramp: b.Mul(y, b.Slice(ramp, [-1], [99])),
                lambda y=y, ramp=ramp: b.ReduceSum(b.Mul(b.Unsqueeze(y, [4]), ramp), [4], keepdims=0),
                lambda y=y, n=n: b.Slice(y, [0], b.shape(n), [3]),
                lambda y=y, n=n: b.Add(y, b.Gather(b.learned("long", 1100), n)),
            )
        return y

    return attention_and(write)


@pytest.mark.parametrize("seed", range(40))
def test_any_use_of_the_length_gives_the_right_answer(seed):
    model = random_use_of_the_length(seed)
    session, expected = open_session(model), oracle(model)
    for size in np.random.default_rng(seed).permutation(16):
        assert_close(session.run(None, pasts(size)), expected.run(None, pasts(size)))


def two_layers():
    """Each layer cuts the mask to its own length, so the layers' lengths may differ."""
    b, y, inputs, outputs = (
        Builder(),
        "q",
        {"q": (np.float32, [1, 2, 1, 8]), "mask": (np.float32, [1, "total"])},
        ["y1"],
    )
    for i in "01":
        mask = b.Slice("mask", [0], b.shape(b.Add(length(b, f"k{i}"), 1)), [1])
        outputs += [f"present_k{i}", f"present_v{i}"]
        y, _, _ = b.Attention(y, y, y, mask, f"k{i}", f"v{i}", to_names=[f"y{i}", *outputs[-2:]])
        inputs |= {f"k{i}": (np.float32, [1, 2, f"k{i}", 8]), f"v{i}": (np.float32, [1, 2, f"v{i}", 8])}
    return make_model(b.nodes, inputs, outputs, b.weights, 23)


def layered_feed(*sizes):
    caches = {
        name: random(1, 2, size, 8, seed=i)
        for i, (name, size) in enumerate(zip(["k0", "v0", "k1", "v1"], sizes, strict=True))
    }
    return {"q": random(1, 2, 1, 8), "mask": random(1, max(sizes) + 1)} | caches


def test_layers_whose_lengths_part_get_the_right_answer():
    session, expected = open_session(two_layers()), oracle(two_layers())
    for first, second in [(3, 3), (4, 4), (5, 2), (2, 5), (6, 6)]:
        feed = layered_feed(first, first, second, second)
        assert_close(session.run(None, feed), expected.run(None, feed))
    assert counts(session) == {"hits": 2, "misses": 3, "stand_in_runs": 0, "compiles": 3}


@pytest.mark.parametrize("mode", ["strict", "background"])
def test_lengths_that_do_not_fit_give_one_error_first_or_later_and_spoil_nothing(mode):
    session, wrong, messages = open_session(two_layers(), compile_mode=mode), layered_feed(3, 3, 3, 4), set()
    for size in (3, 4, 5):
        with pytest.raises(ferrule.InvalidArgumentError) as caught:
            session.run(None, wrong)
        messages.add(str(caught.value))
        feed = layered_feed(size, size, size, size)
        assert_close(session.run(None, feed), run_onnxruntime(two_layers(), feed))
        session.wait()
    assert len(messages) == 1
    assert counts(session)["compiles"] == 1


@pytest.mark.parametrize("form", ["plain", "gpt2"])
def test_a_mask_that_is_too_short_is_an_error(form):
    model = decoder(form)
    session = open_session(model.model)
    feed = model.feed([4], advance(session, model, singles(5)))
    with pytest.raises(ferrule.InvalidArgumentError):
        session.run(None, feed | {"attention_mask": np.ones((1, 3), np.int64)})
    assert_close(session.run(None, feed), run_onnxruntime(model.model, feed), 2e-5)


# ---- In place ----


def run_bound(session, feed, places):
    """Runs with the outputs that `places` names written into its arrays, and gives copies of all outputs."""
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for port in session.get_outputs():
        if port.name in places:
            binding.bind_ortvalue_output(port.name, ferrule.OrtValue.ortvalue_from_numpy(places[port.name]))
        else:
            binding.bind_output(port.name)
    session.run_with_iobinding(binding)
    return [np.copy(each) for each in binding.copy_outputs_to_cpu()]


def test_keys_may_be_appended_in_place_while_values_are_copied():
    model = decoder("genai", layers=1)
    _, keys, values = run_onnxruntime(model.model, model.feed([5, 6]))
    roomy = [np.pad(each, [(0, 0), (0, 0), (0, 6), (0, 0)]) for each in (keys, values)]
    feed = model.feed([7], roomy) | {"attention_mask": np.ones((1, 3), np.int64)}
    logits, *presents = run_bound(open_session(model.model), feed, {"present.0.key": roomy[0]})
    expected = run_onnxruntime(model.model, model.feed([7], [keys, values]))
    assert_close([logits, *(each[:, :, :3] for each in presents)], expected, 2e-5)
    assert not roomy[1][:, :, 2].any()


def test_a_cache_is_appended_to_inside_a_branch():
    def branch(*nodes):
        return make_graph(nodes, {}, {nodes[-1].output[0]: (np.float32, None)})

    append, keep = branch(node("TensorScatter", "cache update at", "new")), branch(node("Neg", "cache", "negated"))
    feed = scatter_feed(1, 3) | {"go": np.array(True)}
    for other in (keep, branch(node("Add", "blank blank", "cleared"))):
        choice = node("If", "go", "out", then_branch=append, else_branch=other)
        session = open_session(make_model([choice], feed, "out", {"blank": np.zeros_like(feed["cache"])}, 24))
        for go in (True, False):
            own = feed | {"cache": feed["cache"].copy(), "go": np.array(go)}
            expected = scattered(own) if go else -own["cache"] * (other is keep)
            run_bound(session, own, {"out": own["cache"]})
            assert_close(own["cache"], expected, 0)


def test_grouped_attention_appends_to_a_buffer_that_is_both_past_and_present():
    model = decoder("genai")
    session, s, tokens = open_session(model.model), model.sizes, [5, 6, 7, 8, 9, 10, 11]
    names = [port.name for port in session.get_outputs()[1:]]
    buffers = [np.full((1, s.kv_heads, 32, s.head_size), 77, np.float32) for _ in names]
    logits = []
    for start, end in [(0, 3), (3, 4), (4, 5), (5, 6), (6, 7)]:
        feed = model.feed(tokens[start:end], buffers) | {"attention_mask": np.ones((1, end), np.int64)}
        logits.append(run_bound(session, feed, dict(zip(names, buffers, strict=True)))[0][0])
    expected = run_onnxruntime(model.model, model.feed(tokens))
    assert_close(np.concatenate(logits), expected[0][0], 2e-5)
    assert_close([buffer[:, :, :7] for buffer in buffers], expected[1:], 2e-5)
    assert all((buffer[:, :, 7:] == 77).all() for buffer in buffers)  # A present that is copied has zeros there.
    assert counts(session)["compiles"] == 2


def test_one_array_as_the_past_of_every_layer_is_not_written_early():
    model = decoder("genai")
    session, shared = open_session(model.model), random(1, 2, 8, 16)
    feed = model.feed([3], [shared] * 4) | {"attention_mask": np.ones((1, 4), np.int64)}
    expected = run_onnxruntime(model.model, model.feed([3], [shared[:, :, :3].copy()] * 4))
    logits, *presents = run_bound(session, feed, {"present.0.key": shared})
    assert_close([logits, *(each[:, :, :4] for each in presents)], expected, 2e-5)


def scatter_model(*more, outputs="out", **attributes):
    inputs = {"cache": (np.float32, [2, 3, 6, 4]), "update": (np.float32, [2, 3, 2, 4]), "at": (np.int64, [2])}
    return make_model([node("TensorScatter", "cache update at", "out", **attributes), *more], inputs, outputs, opset=24)


def scattered(feed):
    result = feed["cache"].copy()
    for row, start in enumerate(feed["at"]):
        result[row][:, (start + np.arange(2)) % 6] = feed["update"][row]
    return result


def scatter_feed(*at):
    return {"cache": random(2, 3, 6, 4), "update": random(2, 3, 2, 4), "at": np.array(at)}


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("mode", "at"), [("linear", (4, 0)), ("circular", (5, 8))])
def test_a_lone_tensor_scatter_writes_into_its_cache(backend, mode, at):
    session, feed = open_session(scatter_model(mode=mode), backends=[backend], require_full=True), scatter_feed(*at)
    expected = scattered(feed)
    assert_close(session.run(None, feed), [expected], 0)
    run_bound(session, feed, {"out": feed["cache"]})
    assert_close(feed["cache"], expected, 0)


def test_a_bad_index_leaves_the_cache_as_it_was():
    feed = scatter_feed(0, 5)
    with pytest.raises(ferrule.InvalidArgumentError, match="overruns"):
        run_bound(open_session(scatter_model()), feed, {"out": feed["cache"]})
    assert_close(feed["cache"], scatter_feed(0, 5)["cache"], 0)


@pytest.mark.parametrize(
    "reader",
    [node("Sub", "out cache", "other"), node("Identity", "cache", "other"), node("Neg", "out", "other")],
    ids=lambda each: each.op_type,
)
def test_other_readers_see_the_cache_and_the_result_apart(reader):
    session, feed = open_session(scatter_model(reader, outputs="out other")), scatter_feed(1, 3)
    old, new = feed["cache"].copy(), scattered(feed)
    other = {"Sub": new - old, "Identity": old, "Neg": -new}[reader.op_type]
    assert_close(run_bound(session, feed, {"out": feed["cache"]}), [new, other], 0)


def test_a_cache_that_overlaps_another_input_is_not_written_early():
    feed = scatter_feed(1, 3)
    feed["update"] = feed["cache"].reshape(-1)[:48].reshape(2, 3, 2, 4)
    expected = scattered(feed)
    run_bound(open_session(scatter_model()), feed, {"out": feed["cache"]})
    assert_close(feed["cache"], expected, 0)


def test_a_present_that_starts_where_a_shorter_past_does_is_right():
    model, feed = attention_and(lambda b, y: y), pasts(3)
    expected = run_onnxruntime(model, feed)
    memory = np.zeros(2 * 4 * 8, np.float32)
    memory[:48] = feed["past_k"].ravel()
    feed["past_k"] = memory[:48].reshape(1, 2, 3, 8)
    assert_close(run_bound(open_session(model), feed, {"present_k": memory.reshape(1, 2, 4, 8)}), expected)
