"""The steps of `cpu` on packed tokens: that they stop at the last live row, and what a run does when a proof fails."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from cpu_support import guarded, ints
from lowbit_layers import Layer
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, run_onnxruntime

WIDTH, HEADS = 48, 3
LOWEST = np.finfo(np.float32).min


def attention(source, result):
    """Spelled-out attention, with the input `bias` as its mask."""
    q, k, v, s, p, m, y = (f"{result}_{part}" for part in "qkvspmy")
    nodes = []
    for name, perm in ((q, [0, 2, 1, 3]), (k, [0, 2, 3, 1]), (v, [0, 2, 1, 3])):
        nodes += [
            node("MatMul", [source, f"w{name[-1]}"], f"{name}0"),
            node("Reshape", [f"{name}0", "by_heads"], f"{name}1"),
            node("Transpose", f"{name}1", name, perm=perm),
        ]
    return [
        *nodes,
        node("MatMul", [q, k], s),
        node("Add", [s, "bias"], f"{s}1"),
        node("Softmax", f"{s}1", p, axis=-1),
        node("MatMul", [p, v], m),
        node("Transpose", m, y, perm=[0, 2, 1, 3]),
        node("Reshape", [y, "flat"], result),
    ]


def pooled(nodes, feed, weights=None, result="h"):
    """A model whose output is the sum of `result` over the tokens, each times its `weight`."""
    shared = {f"w{part}": random(WIDTH, WIDTH, seed=i) / 8 for i, part in enumerate("qkv")}
    shared |= {"by_heads": ints(0, 0, HEADS, -1), "flat": ints(0, 0, -1), "sequence": ints(1)}
    ending = [node("Mul", [result, "weight"], "weighed"), node("ReduceSum", "weighed sequence", "y")]
    read = {name for each in nodes + ending for name in each.input}
    weights = {name: array for name, array in (shared | (weights or {})).items() if name in read}
    return make_model(nodes + ending, feed, "y", weights, opset=23)


def two_layers(feed, middle=None, weights=None):
    """The nodes of `middle` turn `a` into `b`."""
    return pooled([*attention("x", "a"), *(middle or [node("Relu", "a", "b")]), *attention("b", "h")], feed, weights)


def padded(lengths, longest, side="right"):
    flags = np.arange(longest) < np.array(lengths)[:, None]
    if side == "holes":
        return np.random.default_rng(longest).permuted(flags, axis=1)
    return flags[:, ::-1] if side == "left" else flags


def feed_for(flags, fill=-10000, seed=0):
    return {
        "x": random(*flags.shape, WIDTH, seed=seed),
        "bias": np.where(flags, 0, fill).astype(np.float32)[:, None, None],
        "weight": flags.astype(np.float32)[..., None],
    }


def live_counts(session, feed):
    """The live tokens of each pass over the plan."""
    return [step["live_tokens"] for step in session.trace(feed) if step["kind"] == "live tokens"]


def packed_steps(session, feed):
    steps = session.trace(feed)
    kinds = [step["kind"] for step in steps]
    assert kinds.count("pack") == 1
    return steps[kinds.index("pack") : kinds.index("unpack")]


def low_bit(level):
    layer = Layer("b", WIDTH, WIDTH, block=16, level=level)
    return [layer.node], layer.weights


def quantised(dtype):
    weights = {"step": np.float32(0.02), "zero": dtype(3), "w_step": np.float32(0.002), "w_zero": np.int8(2)}
    weights["w"] = (40 * random(WIDTH, WIDTH)).clip(-63, 63).astype(np.int8)
    return [
        node("QuantizeLinear", "a step zero", "bytes"),
        node("DequantizeLinear", "bytes step zero", "left"),
        node("DequantizeLinear", "w w_step w_zero", "right"),
        node("MatMul", "left right", "b"),
    ], weights


def by_heads(*nodes):
    """Puts nodes from `c` to `d` between reshapes to [batch, sequence, heads, size] and back."""
    return [node("Reshape", "a by_heads", "c"), *nodes, node("Reshape", "d flat", "b")]


# The kind of step that each one must give, its nodes and its weights.
MIDDLES = {
    "dense": (
        "dense",
        [node("MatMul", "a w", "c"), node("Add", "c v", "d"), node("Gelu", "d", "e"), node("Add", "e a", "b")],
        {"w": random(WIDTH, WIDTH) / 8, "v": random(WIDTH)},
    ),
    "chain": (
        "elementwise",
        [node("Tanh", "a", "c"), node("Mul", "c v", "d"), node("Sub", "d a", "b")],
        {"v": random(WIDTH)},
    ),
    "layer norm": ("layer_norm", [node("LayerNormalization", "a v v", "b")], {"v": random(WIDTH) / 2}),
    "norm of heads": ("rms_norm", by_heads(node("RMSNormalization", "c v", "d")), {"v": random(WIDTH // HEADS) / 2}),
    "softmax": ("softmax", [node("Softmax", "a", "b", axis=-1)], {}),
    "softmax across heads": ("softmax", by_heads(node("Softmax", "c", "d", axis=2)), {}),
    "mean": ("reduce", [node("ReduceMean", "a last", "c"), node("Sub", "a c", "b")], {"last": ints(-1)}),
    "norm across heads": (
        "reduce",
        by_heads(node("ReduceL2", "c axis", "n"), node("Add", "c n", "d")),
        {"axis": ints(2)},
    ),
    "transpose": ("copy", by_heads(node("Transpose", "c", "d", perm=[0, 1, 3, 2])), {}),
    "concat": (
        "copy",
        [node("Split", "a", "c d", axis=-1, num_outputs=2), node("Neg", "d", "e"), node("Concat", "e c", "b", axis=-1)],
        {},
    ),
    "gather": ("gather", [node("Gather", "a order", "b", axis=2)], {"order": random(WIDTH).argsort()}),
    "gemm whose factor would make a weight underflow": (
        "matmul",
        [node("Reshape", "a rows", "c"), node("Gemm", "c w", "d", alpha=0.25), node("Reshape", "d shape", "b")],
        {"w": (random(WIDTH, WIDTH) / 2).clip(2e-38, 0.3), "rows": ints(-1, WIDTH), "shape": ints(4, -1, WIDTH)},
    ),
    "uint8": ("int8", *quantised(np.uint8)),
    "int8": ("int8", *quantised(np.int8)),
    "low-bit": ("low-bit dense", *low_bit(0)),
    "low-bit at level 4": ("low-bit dense int8", *low_bit(4)),
}


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("name", MIDDLES)
def test_each_step_follows_the_live_rows(name, isa):
    kind, nodes, weights = MIDDLES[name]
    feeds = [
        feed_for(padded(lengths, 90), LOWEST) for lengths in ([90] * 4, [90, 3, 61, 17], [1, 1, 2, 1], [89, 90, 90, 90])
    ]
    model = two_layers(feeds[0], nodes, weights)
    session = open_session(model, cpu_isa=isa, threads=2)
    for feed in feeds:
        tolerance = 1e-2 if "int8" in kind else 1e-5  # a value near a tie may round the other way
        assert_close(session.run(None, guarded(feed)), run_onnxruntime(model, feed), tolerance)
        inside = packed_steps(session, feed)
        assert kind in [step["kind"] for step in inside]
        assert {(step.get("live_tokens"), step.get("tokens")) for step in inside} == {(feed["weight"].sum(), 360)}


def test_a_step_that_computes_all_rows_does_not_stop_the_others_from_skipping():
    middle = [  # no kernel takes a norm whose scale is of another type
        node("Cast", "a", "wide", to=onnx.TensorProto.DOUBLE),
        node("LayerNormalization", "wide ones", "normal"),
        node("Cast", "normal", "real", to=onnx.TensorProto.FLOAT),
        node("Tanh", "real", "shift"),
        node("Sub", "a shift", "b"),
    ]
    feed = feed_for(padded([5, 20, 9], 20), LOWEST)
    ones = np.ones(feed["x"].shape[-1])
    model = two_layers(feed, middle, {"ones": ones})
    session = open_session(two_layers(feed, middle, {"ones": ones.astype(np.float32)}))
    other = feed_for(padded([20] * 3, 20)) | {"x": np.full_like(feed["x"], np.nan)}
    assert np.isnan(session.run(None, other)[0]).all()
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert live_counts(session, feed) == [34]
    assert [step["kind"] for step in packed_steps(session, feed) if "live_tokens" not in step] == [
        "plain LayerNormalization"
    ]


@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("form", ["keys", "queries", "heads", "causal", "band"])
def test_masks_apply_at_the_original_positions(form, side):
    flags = padded([131, 7, 70, 1, 13], 150, side)
    feed = feed_for(flags, LOWEST)
    distance = np.arange(150)[:, None] - np.arange(150)
    extra = {
        "keys": random(5, 1, 1, 150),
        "queries": np.zeros((150, 150)),
        "heads": random(HEADS, 150, 150),
        "causal": np.where(distance < 0, -20000, 0),
        "band": np.where(abs(distance) > 9, -20000, 0),
    }[form]
    feed["bias"] = (feed["bias"] + extra).astype(np.float32)
    model = two_layers(feed)
    for isa in CPU_ISAS:
        session = open_session(model, cpu_isa=isa, threads=2)
        assert_close(session.run(None, guarded(feed)), run_onnxruntime(model, feed))
        assert live_counts(session, feed) == [flags.sum()]


@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("bias_heads", [1, 6])
def test_heads_that_share_keys(bias_heads, causal, side):
    flags = padded([300, 2, 45], 310, side)
    flags[:, 0] |= bool(causal)  # or a query before the first live key would have none
    feed = feed_for(flags, LOWEST)
    feed["bias"] = feed["bias"] + random(bias_heads, 310, 310)
    nodes = [
        node("MatMul", "x wq", "q"),
        node("MatMul", "x narrow", "k"),
        node("Neg", "k", "v"),
        node("Attention", "q k v bias", "h", q_num_heads=6, kv_num_heads=2, is_causal=causal),
    ]
    model = pooled(nodes, feed, {"narrow": random(WIDTH, WIDTH // 3) / 8})
    session = open_session(model, threads=2)
    assert_close(session.run(None, guarded(feed)), run_onnxruntime(model, feed))
    assert live_counts(session, feed) == [flags.sum()]


def test_a_key_is_live_if_a_live_query_reaches_it_through_others():
    feed = feed_for(padded([1, 1], 12))
    reaches = np.eye(12, dtype=bool)
    reaches[[0, 9, 4, 5], [9, 4, 11, 6]] = True
    feed["bias"] = np.where(reaches, 0, -np.inf).astype(np.float32)[None, None]
    model = two_layers(feed)
    session = open_session(model)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert live_counts(session, feed) == [2 * len([0, 9, 4, 11])]


def test_no_live_token_at_all():
    feed = feed_for(padded([0, 0, 0], 10))
    session = open_session(two_layers(feed))
    assert not session.run(None, feed)[0].any()
    assert live_counts(session, feed) == [10]


def test_the_trace_counts_only_the_arithmetic_that_was_done():
    feed = feed_for(padded([3, 10, 5], 10))
    steps = open_session(two_layers(feed)).trace(feed)
    flops = {kind: {step["flops"] for step in steps if step["kind"] == kind} for kind in ("dense", "attention")}
    assert list(flops["dense"]) == [pytest.approx(2 * 18 * WIDTH * WIDTH)]
    assert list(flops["attention"]) == [pytest.approx(4 * (9 + 100 + 25) * WIDTH)]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_dead_rows_take_no_memory():
    feed, wide = feed_for(padded([8] * 16, 512), LOWEST), 8192
    middle = [node("MatMul", "a up", "c"), node("Relu", "c", "d"), node("MatMul", "d down", "b")]
    session = open_session(two_layers(feed, middle, {"up": random(WIDTH, wide) / 8, "down": random(wide, WIDTH) / 90}))
    before = resident_bytes()
    assert live_counts(session, feed) == [16 * 8]
    assert resident_bytes() - before < 16 * 512 * wide * 4 / 3


def spoilt(feed, value):
    x = feed["x"].copy()
    x[0, -1] = value
    return feed | {"x": x}


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e6])
def test_a_dead_token_that_matters_makes_the_run_start_again(value):
    feed = feed_for(padded([3, 10, 5], 10))
    model = two_layers(feed)
    session = open_session(model)
    (expected,), (plain,) = run_onnxruntime(model, spoilt(feed, value)), run_onnxruntime(model, feed)
    assert not np.allclose(expected[0], plain[0])
    np.testing.assert_allclose(session.run(None, spoilt(feed, value))[0], expected, 1e-3, 1e-4)
    assert live_counts(session, feed) == [18], "one failure must not stop the skipping"
    assert live_counts(session, spoilt(feed, value)) == [18, 30]


def test_runs_that_keep_failing_seldom_pay_twice_and_good_ones_skip_again():
    feed = feed_for(padded([3, 10, 5], 10))
    session = open_session(two_layers(feed))
    passes = [len(live_counts(session, spoilt(feed, np.nan))) for _ in range(100)]
    assert passes[0] == 2 and sum(passes) <= 110
    assert [live_counts(session, feed) for _ in range(100)][-30:] == [[18]] * 30


def test_threads_share_one_engine():
    feeds = [feed_for(padded([40, n, 41 - n], 40, "holes" if n % 2 else "right"), seed=n) for n in range(1, 25)]
    feeds[::5] = [spoilt(feed_for(padded([7, 40, 9], 40)), np.nan)] * 5
    model = two_layers(feeds[0])
    session = open_session(model, threads=2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    for feed, got in zip(feeds, results, strict=True):
        assert_close(got, run_onnxruntime(model, feed))
    assert session.stats()["compiles"] == 1


@pytest.mark.parametrize("threads", [1, 3])
def test_int16_layers_stop_at_the_last_live_row(threads):
    middle = [node("MatMul", "a up", "c"), node("Gelu", "c", "d"), node("MatMul", "d down", "b")]
    weights = {"up": random(WIDTH, 300) / 8, "down": random(300, WIDTH) / 16}
    feeds = [feed_for(padded(lengths, 90), LOWEST) for lengths in ([90, 90, 89], [1, 2, 1], [70, 9, 33])]
    model = two_layers(feeds[0], middle, weights)
    session = open_session(model, threads=threads)
    session.set_choices({"layers": {key: {"precision": "f16", "forced": True} for key in session.choices()["layers"]}})
    for feed in feeds:
        steps = [step for step in packed_steps(session, feed) if step["kind"] == "dense"]
        assert {(step["precision"], step["live_tokens"]) for step in steps} == {("f16", feed["weight"].sum())}
        assert_close(session.run(None, feed), run_onnxruntime(model, feed), 1e-3)
