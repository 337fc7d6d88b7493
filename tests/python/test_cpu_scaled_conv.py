"""Convolutions under `precision=f16`, against float64 and against the error of operands rounded to float16."""

import itertools

import numpy as np
import pytest
from cpu_support import LAYOUTS, guarded, laid_out
from rounding_support import assert_each_is_near_float16, to_bits
from support import CPU_ISAS, make_model, node, open_session, random

import ferrule

FORCED = {"precision": "f16", "forced": True}
# The kind of step, and the shapes of the input and the filters with the window's attributes.
METHODS = {
    "pointwise": ("scaled pointwise", (2, 200, 5, 6), (40, 200, 1, 1), {}),
    "direct": ("scaled conv", (1, 70, 11, 12), (48, 70, 3, 2), {"strides": [2, 1], "pads": [1] * 4}),
    "grouped": ("scaled conv", (2, 96, 30), (60, 32, 3), {"group": 3, "dilations": [2]}),
    "winograd": ("scaled winograd", (1, 136, 9, 10), (72, 136, 3, 3), {"pads": [1] * 4}),
    "pairs": ("scaled winograd 1x2", (1, 136, 9, 10), (72, 136, 3, 2), {"dilations": [2, 1], "pads": [2, 0, 1, 1]}),
    "windows": ("scaled windows", (1, 3, 30, 31), (32, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
}
each_method = pytest.mark.parametrize("name", METHODS)


def convolve(x, w, window):
    rank, groups = x.ndim - 2, window.get("group", 1)
    strides, dilations = window.get("strides", [1] * rank), window.get("dilations", [1] * rank)
    pads = window.get("pads", [0] * 2 * rank)
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [x.shape[2 + i] - (w.shape[2 + i] - 1) * dilations[i] for i in range(rank)]
    y = 0
    for tap in itertools.product(*map(range, w.shape[2:])):
        part = x[..., *(slice(t * d, t * d + n, s) for t, d, n, s in zip(tap, dilations, spans, strides, strict=True))]
        filters = w[..., *tap].astype(np.float64).reshape(groups, len(w) // groups, -1)
        y = y + np.einsum("gmc,ngcp->ngmp", filters, part.reshape(len(x), groups, w.shape[1], -1))
    return y.reshape(len(x), len(w), *part.shape[2:])


def half(values):
    return to_bits(values, 11)


def run_forced(model, feed, isa=CPU_ISAS[-1], **options):
    """The output with the layer "conv" forced to 16 bits, and the kinds of the steps that multiply in those."""
    session = open_session(model, cpu_isa=isa, require_full=True, **options)
    session.set_choices({"layers": {"conv": FORCED}})
    kinds = [step["kind"] for step in session.trace(feed) if step.get("precision") == "f16"]
    return session.run(None, guarded(feed))[0], kinds


def run_layer(x, w, window, isa=CPU_ISAS[-1], **options):
    model = make_model([node("Conv", "x w", "y", name="conv", **window)], {"x": x}, "y", {"w": w})
    return run_forced(model, {"x": x}, isa, **options)


def assert_beats_half(got, exact, rounded, note=""):
    assert np.linalg.norm(got - exact) <= np.linalg.norm(rounded - exact), note


def random_layer(rng):
    rank, groups = int(rng.choice([1, 2, 2, 3])), int(rng.choice([1, 1, 1, 2]))
    channels = int(rng.choice([16, 33, 64, 129, 270] + [3, 9] * (groups == 1)))
    kernel = rng.choice([1, 2, 3, 3, 5] if rank < 3 else [1, 2, 3], rank)
    window = {"group": groups, "pads": rng.integers(0, 3, 2 * rank).tolist()}
    style = rng.integers(4)
    if style == 0:
        kernel[:] = 3
    elif style == 1 and channels >= 16:
        kernel[:] = 1
        window |= {"strides": [int(rng.integers(1, 3))] * rank, "pads": [0] * 2 * rank}
    else:
        window |= {"strides": rng.integers(1, 3, rank).tolist(), "dilations": rng.integers(1, 3, rank).tolist()}
    sides = 2 * kernel - 1 + rng.integers(0, [60, 12, 4][rank - 1], rank)
    x = rng.standard_normal((rng.integers(1, 3), groups * channels, *sides), np.float32)
    w = rng.standard_normal((groups * rng.choice([5, 24, 64, 100, 144]), channels, *kernel), np.float32)
    return x, w / np.float32(np.sqrt(w[0].size)), window


def test_random_geometries_layouts_and_epilogues():
    rng, seen = np.random.default_rng(5), set()
    for case in range(40):
        x, w, window = random_layer(rng)
        x -= np.float32(rng.choice([0, 0, 1]))
        rectifies = case % 2
        inputs = np.maximum(x, 0) if rectifies else x
        exact, rounded = convolve(inputs, w, window), convolve(half(inputs), half(w), window)
        bias, residual = random(len(w)), random(*exact.shape)
        nodes = [
            node("Relu" if rectifies else "Identity", "x", "a"),
            node("Conv", "a w b", "c", name="conv", **window),
            node("Add", "c r", "s"),
            node(["Identity", "Relu", "Tanh"][case % 3], "s", "y"),
        ]
        model, feed = laid_out(nodes, {"x": x, "r": residual}, "y", {"w": w, "b": bias}, LAYOUTS[case // 2 % 4], 21)
        activation = [np.asarray, lambda s: np.maximum(s, 0), np.tanh][case % 3]
        addend = residual + bias.reshape(-1, *[1] * (x.ndim - 2)).astype(np.float64)
        exact, rounded = activation(exact + addend), activation(rounded + addend)
        for isa in CPU_ISAS:
            got, kinds = run_forced(model, feed, isa, threads=1 + case // 3 % 3, vnni=bool(case % 5))
            assert_beats_half(got, exact, rounded, f"case {case}, {isa}")
            assert kinds or w[0].size < 16
            seen.update(kinds)
    assert seen == {method[0] for method in METHODS.values()}


@pytest.mark.parametrize("isa", [isa for isa in CPU_ISAS if isa.startswith("avx")])
def test_skipping_zeros_gives_the_dense_sums(isa):
    """A ReLU that comes before the graph is not seen, so there the same values take the dense kernel."""
    rng = np.random.default_rng(2)
    for case in range(16):
        channels, filters, side = int(rng.choice([64, 101, 128, 300])), 64 * int(rng.integers(2, 6)), 1 + 2 * (case % 2)
        window = {"strides": [2, 1], "pads": [side // 2] * 4}
        x, w = (
            random(1, channels, 13, 7 + case) - np.float32(rng.choice([0.5, 1, 3])),
            random(filters, channels, side, side),
        )
        if case % 3 == 0:
            w[rng.random(w.shape) < 3e-4] *= 300
        if case % 5 == 0:
            x[0, 5, 2, 2] = [np.nan, np.inf][case % 2]
        residual = random(1, filters, 7, 7 + case)
        tails = (
            [("Add", "c r", "s"), ("Relu", "s", "y")],
            [("Relu", "c", "s"), ("Add", "s r", "y")],
            [("Tanh", "c", "y")],
        )
        results = []
        for first, inputs in (("Relu", x), ("Identity", np.maximum(x, 0))):
            nodes = [node(first, "x", "a"), node("Conv", "a w b", "c", name="conv", **window)]
            nodes += [node(*each) for each in tails[case // 2 % 3]]
            weights = {"w": w / 32, "b": random(filters)}
            model, feed = laid_out(nodes, {"x": inputs, "r": residual}, "y", weights, "channels_last", 21)
            results.append(run_forced(model, feed, isa, threads=1 + case % 3, vnni=case % 4 < 2, winograd=False)[0])
        np.testing.assert_allclose(*results, rtol=1e-5, atol=2e-5, err_msg=f"case {case}")


def hard_cases(x, w, window, rng):
    groups = window.get("group", 1)

    def sizes(count, axis, spread):
        return np.float32(spread) ** rng.uniform(-1, 1, count).astype("f").reshape(-1, *[1] * (x.ndim - axis - 1))

    unequal = sizes(w.shape[1], 1, 100)
    spread = np.concatenate([unequal] * groups)
    yield "large mean", x + 100, w
    yield "tiny and huge", x * np.float32(1e-20), w * np.float32(1e15)
    yield "sparse inputs", np.maximum(x - 1.5, 0), w
    yield "outlying channels", x * spread, w
    yield "a folded batch norm", x * spread, w / unequal
    yield "unequal filters", x, w * sizes(len(w), 0, 1000)
    yield "unequal pixels", x * sizes(x.shape[-1], x.ndim - 1, 5), w
    yield "outlying weights", x, np.where(rng.random(w.shape) < 3e-4, w * 300, w)
    yield "pruned weights", np.where(rng.random(x.shape) < 1e-3, x * 1e4, x), np.where(rng.random(w.shape) < 0.5, 0, w)


@each_method
def test_hard_values_are_as_accurate_as_in_float16(name):
    kind, shape, filters, window = METHODS[name]
    for case, x, w in hard_cases(random(*shape), random(*filters), window, np.random.default_rng(1)):
        got, kinds = run_layer(x, w, window)
        assert kinds == ["scaled conv" if "winograd" in kind and case == "pruned weights" else kind], case
        assert_beats_half(got, convolve(x, w, window), convolve(half(x), half(w), window), case)


@each_method
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 300])
def test_one_input_spoils_only_the_outputs_that_depend_on_it(name, value):
    _, shape, filters, window = METHODS[name]
    x, w = random(*shape), random(*filters)
    place = (0, 1, *[3] * (x.ndim - 2))
    marked = np.zeros(shape)
    marked[place] = 1
    depends = convolve(marked, np.ones(filters), window) > 0
    ordinary = convolve(x, w, window)[~depends], convolve(half(x), half(w), window)[~depends]
    x[place] = value
    reached = convolve(x, w, window)[depends]
    for isa in CPU_ISAS:
        got, _ = run_layer(x, w, window, isa)
        assert_beats_half(got[~depends], *ordinary, isa)
        np.testing.assert_allclose(got[depends], reached, atol=5e-4 * abs(reached).max() if np.isfinite(value) else 0)


@each_method
def test_weights_that_are_not_finite_stay_float32(name):
    _, shape, filters, window = METHODS[name]
    x, w = random(*shape), random(*filters)
    w[3, 1] = np.nan
    got, kinds = run_layer(x, w, window)
    assert not kinds
    assert np.isnan(got[:, 3]).all()
    np.testing.assert_allclose(np.delete(got, 3, 1), np.delete(convolve(x, w, window), 3, 1), atol=1e-3)


@each_method
def test_rounding_depends_on_neither_the_instruction_set_nor_the_threads(name):
    _, shape, filters, window = METHODS[name]
    x, w = random(*shape), random(*filters)
    first, _ = run_layer(x, w, window)
    error = np.linalg.norm(first - convolve(x, w, window))
    for isa in CPU_ISAS:
        assert np.linalg.norm(run_layer(x, w, window, isa, threads=3)[0] - first) < error / 3


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("threads", [1, 2])
def test_inverted_residual_block(isa, threads):
    x, w, taps = random(2, 40, 21, 19), random(200, 40, 1, 1), random(200, 1, 3, 3)
    window = {"group": 200, "pads": [1] * 4, "strides": [2, 2]}
    nodes = [node("Conv", "x w", "e", name="conv"), node("Relu", "e", "a"), node("Conv", "a taps", "y", **window)]
    model = make_model(nodes, {"x": x}, "y", {"w": w, "taps": taps})
    got, kinds = run_forced(model, {"x": x}, isa, threads=threads)
    assert kinds == ["expand depthwise"]
    exact, rounded = (convolve(np.maximum(convolve(f(x), f(w), {}), 0), taps, window) for f in (np.asarray, half))
    assert_beats_half(got, exact, rounded)


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("kind", ["gate pointwise", "norm pointwise"])
def test_prologues(isa, kind):
    feed, weights = {"x": random(2, 150, 14, 13)}, {"w": random(72, 150, 1, 1)}
    if kind == "gate pointwise":
        feed["g"] = np.maximum(random(2, 150, 1, 1), 0)
        nodes, inputs = [node("Mul", "x g", "a")], feed["x"] * feed["g"]
    else:
        weights |= {"s": random(150), "b": random(150, seed=1), "m": np.zeros(150, "f"), "v": np.ones(150, "f")}
        nodes = [node("BatchNormalization", "x s b m v", "n", epsilon=0.0), node("Relu", "n", "a")]
        inputs = np.maximum(feed["x"] * weights["s"][:, None, None] + weights["b"][:, None, None], 0)
    model = make_model([*nodes, node("Conv", "a w", "y", name="conv")], feed, "y", weights)
    got, kinds = run_forced(model, feed, isa, threads=2)
    assert kinds == [kind]
    assert_beats_half(got, convolve(inputs, weights["w"], {}), convolve(half(inputs), half(weights["w"]), {}))


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("groups", [1, 2])
def test_transposed(isa, groups):
    x, w = random(2, 150, 17, 16), random(150, 12, 4, 4)
    layer = node("ConvTranspose", "x w", "y", name="conv", strides=[2, 2], group=groups)
    got, kinds = run_forced(make_model([layer], {"x": x}, "y", {"w": w}), {"x": x}, isa, threads=2)
    assert kinds == ["conv_transpose"]
    spaced = np.zeros((2, 150, 33, 31))
    spaced[..., ::2, ::2] = x
    turned = w.reshape(groups, -1, 12, 4, 4).swapaxes(1, 2).reshape(12 * groups, -1, 4, 4)[..., ::-1, ::-1]
    window = {"group": groups, "pads": [3] * 4}
    assert_beats_half(got, convolve(spaced, turned, window), convolve(half(spaced), half(turned), window))


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_the_option_takes_16_bits_only_where_they_gain(isa):
    x, weights = random(1, 256, 12, 12), {"wide": random(256, 256, 1, 1), "thin": random(2, 256, 1, 1)}
    nodes = [node("Conv", "x wide", "a", name="wide"), node("Conv", "a thin", "y", name="thin")]
    model = make_model(nodes, {"x": x}, "y", weights)
    for precision in ("f32", "f16", "bf16"):
        trace = open_session(model, cpu_isa=isa, precision=precision).trace({"x": x})
        scaled = [step["layer"] for step in trace if step.get("precision") == "f16"]
        assert scaled == (["wide"] if precision != "f32" and isa.startswith("avx") else [])


@each_method
def test_weights_stored_as_float16(name):
    kind, shape, filters, window = METHODS[name]
    x, w = random(*shape), random(*filters, dtype=np.float16)
    nodes = [node("Cast", "stored", "w", to=1), node("Conv", "x w", "y", name="conv", **window)]
    got, kinds = run_forced(make_model(nodes, {"x": x}, "y", {"stored": w}), {"x": x})
    assert kinds == [kind]
    exact = convolve(x, w, window)
    assert np.linalg.norm(got - exact) < 3e-4 * np.linalg.norm(exact)


@each_method
def test_every_run_is_accurate_under_default_options(name):
    _, shape, filters, window = METHODS[name]
    x, w = random(*shape), random(*filters)
    model = make_model([node("Conv", "x w", "y", **window)], {"x": x}, "y", {"w": w})
    session = ferrule.InferenceSession(model, precision="f16")
    for _ in range(4):
        assert_beats_half(session.run(None, {"x": x})[0], convolve(x, w, window), convolve(half(x), half(w), window))


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_a_dense_layer_after_a_relu(isa):
    x, w = random(2, 75, 300) - 1, random(300, 192)
    w[17, 130] = 500
    model = make_model([node("Relu", "x", "a"), node("MatMul", "a w", "y", name="conv")], {"x": x}, "y", {"w": w})
    got, kinds = run_forced(model, {"x": x}, isa, threads=2)
    assert kinds == ["dense"]
    inputs = np.maximum(x, 0)
    assert_beats_half(got, inputs.astype(np.float64) @ w, half(inputs) @ half(w))


@each_method
@pytest.mark.parametrize("factor", [0, 1e-7])
def test_a_sentinel_spoils_no_output_whose_own_tap_is_small(name, factor):
    kind, image, filters, window = METHODS[name]
    rng = np.random.default_rng(3)
    x, w = rng.standard_normal(image, np.float32) * np.float32(1e-5), rng.standard_normal(filters, np.float32)
    w += np.copysign(np.float32(0.03), w)  # a block keeps only two small weights in full, so none is small by chance
    x[0, 1, *[4] * (x.ndim - 2)] = 100
    w[::5, 1, *[side // 2 for side in filters[2:]]] *= np.float32(factor)
    if name != "windows":  # where a whole filter of tiny weights is too many outliers
        w[3::5, 1] *= np.float32(factor)
    exact, magnitudes = convolve(x, w, window), convolve(abs(x), abs(w), window)
    for i, isa in enumerate(CPU_ISAS):
        got, kinds = run_layer(x, w, window, isa, threads=1 + i)
        assert kinds == [kind]
        assert_each_is_near_float16(got, exact, magnitudes)
