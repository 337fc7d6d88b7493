"""Winograd's method on `cpu` keeps a NaN, an infinity or a huge value from the outputs that do not depend on it."""

import itertools

import numpy as np
import onnx
import pytest
from cpu_support import guarded
from support import CPU_ISAS, make_model, node, open_session, random

import ferrule

SQUARE, SMALL_SQUARE, LINE = "winograd 4x4", "winograd 2x2", "winograd 1x4"
# The input's shape, the filters' count and shape, the window, and the method that is taken.
LAYERS = {
    "3x3": ((2, 35, 17, 19), (35, 3, 3), {"pads": [1, 1, 1, 1]}, SQUARE),
    "3x3 unevenly padded": ((1, 48, 21, 18), (32, 3, 3), {"pads": [0, 4, 3, 0]}, SQUARE),
    "3x3 small": ((1, 70, 7, 7), (64, 3, 3), {"pads": [1, 1, 1, 1]}, SMALL_SQUARE),
    # A wider image to so few channels is convolved row by row.
    "3x3 to one channel": ((1, 48, 28, 15), (1, 3, 3), {"pads": [1, 1, 1, 1]}, SQUARE),
    "causal": ((1, 64, 203), (64, 3), {"dilations": [9], "pads": [18, 0]}, LINE),
    "four taps": ((2, 67, 70), (70, 4), {"pads": [2, 1]}, LINE),
    "seven taps": ((1, 64, 90), (130, 7), {"pads": [3, 3]}, LINE),
    "strided": ((1, 64, 402), (96, 10), {"strides": [3]}, LINE),
    "7x1": ((1, 64, 17, 9), (64, 7, 1), {"pads": [3, 0, 3, 0]}, LINE),
    "5x5": ((1, 45, 15, 14), (80, 5, 5), {"pads": [2, 2, 2, 2]}, LINE),
    "dilated": ((1, 64, 15, 24), (64, 3, 3), {"dilations": [2, 3], "pads": [2, 3, 2, 3]}, LINE),
    "3-D": ((1, 48, 5, 4, 12), (64, 3, 2, 3), {"pads": [1, 0, 1, 1, 1, 1]}, LINE),
}
SOME_LAYERS = ["3x3", "3x3 small", "causal", "5x5"]
SPECIAL_VALUES = [np.nan, np.inf, -np.inf, 60, 255, 1000, -9999, 65535, 1e30, np.finfo(np.float32).min]
# Of the root of the sum of the squares of an output's terms, which is about 1 for values near 1.
TOLERANCE = 5e-4


def convolve(x, w, window):
    """In float64, a tap at a time."""
    rank = x.ndim - 2
    strides, dilations = (window.get(key, [1] * rank) for key in ("strides", "dilations"))
    pads = window.get("pads", [0] * 2 * rank)
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [size - (taps - 1) * step for size, taps, step in zip(x.shape[2:], w.shape[2:], dilations, strict=True)]
    y = 0
    with np.errstate(invalid="ignore"):
        for tap in np.ndindex(*w.shape[2:]):
            axes = zip(tap, dilations, spans, strides, strict=True)
            seen = x[:, :, *(slice(at * step, at * step + span, stride) for at, step, span, stride in axes)]
            y = y + np.tensordot(w[:, :, *tap].astype(np.float64), seen, (1, 1))
    return np.moveaxis(y, 0, 1)


def sums_and_margins(x, w, window):
    """A single term may be tiny by chance, so each counts as if its weight had the filter's usual size, or was zero."""
    usual = np.array([np.median(np.abs(each[each != 0])) for each in w]).reshape(-1, *[1] * (w.ndim - 1))
    squares = np.square(np.where(w == 0, 0, np.maximum(np.abs(w), usual)), dtype=np.float64)
    return convolve(x, w, window), TOLERANCE * np.sqrt(convolve(np.square(x, dtype=np.float64), squares, window))


def assert_each_right(got, expected, margins, note=""):
    """Near the end of float32's range, whether a sum overflows depends on the order of its terms."""
    with np.errstate(invalid="ignore"):
        right = np.where(np.isfinite(expected), np.abs(got - expected) <= margins, got == expected)
        right |= (np.isnan(got) & np.isnan(expected)) | (np.isfinite(margins) & (margins > 3e37 * TOLERANCE))
    assert right.all(), f"{note}: {(~right).sum()} wrong, such as {got[~right][:3]} for {expected[~right][:3]}"


def layer(name):
    shape, (filters, *kernel), window, kind = LAYERS[name]
    w = random(filters, shape[1], *kernel) / np.float32(np.sqrt(shape[1] * np.prod(kernel)))
    return random(*shape), w, window, kind


def sessions_for(nodes, feed, weights, kind):
    """One for each instruction set. With five threads, those of a small layer share each tile's channels."""
    model = make_model(nodes, feed, "y", weights)
    sessions = {
        isa: open_session(model, cpu_isa=isa, threads=threads)
        for isa, threads in zip(CPU_ISAS, itertools.cycle([2, 1, 5]))
    }
    for session in sessions.values():
        assert kind in [step["kind"] for step in session.trace(feed)]
    return sessions


def check(inputs, w, window, kind):
    sessions = None
    for note, x in inputs:
        sessions = sessions or sessions_for([node("Conv", "x w", "y", **window)], {"x": x}, {"w": w}, kind)
        expected, margins = sums_and_margins(x, w, window)
        for isa, session in sessions.items():
            assert_each_right(session.run(None, guarded({"x": x}))[0], expected, margins, f"{note}, {isa}")


def spoiled(x, value, how, seed=0):
    rng, x = np.random.default_rng(seed), x.copy()
    pixels = rng.random((len(x), *x.shape[2:])) < max(0.02, 2 / x[:, 0].size)
    corner = tuple(slice(rng.integers(size // 4, size // 2 + 1), None) for size in x.shape[2:])
    if how == "pixels":
        np.moveaxis(x, 1, -1)[pixels] = value
    elif how == "one channel":
        x[:, rng.integers(x.shape[1])][pixels] = value
    elif how == "region":
        x[:, :, *corner] = value
    else:
        kept = (
            ...,
            *(
                slice(part.start, part.start + max(size // 2, 3))
                for part, size in zip(corner, x.shape[2:], strict=True)
            ),
        )
        x, x[kept] = np.full_like(x, value), x[kept]
    return x


@pytest.mark.parametrize("how", ["pixels", "one channel", "region", "most"])
@pytest.mark.parametrize("name", LAYERS)
def test_special_values_stay_in_their_windows(name, how):
    x, *rest = layer(name)
    check([(value, spoiled(x, value, how, seed)) for seed, value in enumerate(SPECIAL_VALUES)], *rest)


@pytest.mark.parametrize("name", SOME_LAYERS)
def test_the_scale_of_the_data_does_not_matter(name):
    x, *rest = layer(name)
    inputs = [(scale, spoiled(x, -9999, "pixels") * np.float32(scale)) for scale in (1e-28, 1e-6, 1e6, 1e28)]
    check([*inputs, ("zeros", spoiled(x * 65535, 0, "region"))], *rest)


@pytest.mark.parametrize("name", SOME_LAYERS)
def test_channels_of_other_scales_hide_nothing(name):
    x, w, *rest = layer(name)
    x[:, 1].flat[::37] = -9999
    x[:, 0] *= 1e5
    w[:, 0] /= 1e5
    w[3] *= 1e8
    check([("", x)], w, *rest)


@pytest.mark.parametrize("name", SOME_LAYERS)
def test_an_input_that_only_one_filter_reads(name):
    x, w, *rest = layer(name)
    w[:, 7] = 0
    w[7] = 0
    w[7, 7] = 0.3
    x[:, 7] = 1
    x[:, 7].flat[::37] = -9999
    check([("", x)], w, *rest)


@pytest.mark.parametrize("name", SOME_LAYERS)
def test_masked_taps_read_nothing(name):
    """As in PixelCNN, an input can be inside a tile and reach none of its outputs."""
    x, w, *rest = layer(name)
    w.reshape(*w.shape[:2], -1)[:, :, w[0, 0].size // 2 :] = 0
    check([(seed, spoiled(x, 1e30, "one channel", seed)) for seed in range(6)], w, *rest)


@pytest.mark.parametrize("filters", ["pruned", "shifts", "differences of channels"])
@pytest.mark.parametrize("name", [*SOME_LAYERS, "seven taps", "3x3 to one channel"])
def test_no_data_values_that_the_products_do_not_show(name, filters):
    """Each pixel of a tile may have channels that read one and channels that do not, or their terms may cancel."""
    x, w, window, kind = layer(name)
    rng = np.random.default_rng(0)
    if filters == "pruned":
        w *= 3 * (rng.random(w.shape) < 0.1)
    elif filters == "shifts":
        w[...] = 0
        w.reshape(len(w), -1)[range(len(w)), rng.integers(w[0].size, size=len(w))] = 1
    else:
        w -= w.mean(1, keepdims=True)
    rows, dense = np.zeros(x.shape, bool), rng.random(x[:, :1].shape) < 0.3
    rows[:, :, 1::3] = True
    places = [rows, spoiled(np.zeros_like(rows), True, "pixels"), rows | dense, np.zeros_like(rows)]
    places[-1][:, :3] = dense
    expected = convolve(x, w, window)
    sessions = sessions_for([node("Conv", "x w", "y", **window)], {"x": x}, {"w": w}, kind)
    for missing, value in zip(places, [65535, -9999, -9999, 65535], strict=True):
        free = convolve(missing, w != 0, window) == 0
        for isa, session in sessions.items():
            (y,) = session.run(None, guarded({"x": np.where(missing, np.float32(value), x)}))
            assert np.abs(y - expected)[free].max(initial=0) < 1e-3, isa


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e4, 3e38])
@pytest.mark.parametrize("name", SOME_LAYERS)
def test_special_weights(name, value):
    x, w, *rest = layer(name)
    w[2, 3].flat[w[0, 0].size // 2] = value
    w[5, 4].flat[0] = -value
    check([("", np.maximum(x, 0) / 1000)], w, *rest)


@pytest.mark.parametrize("tail", ["add, clamp", "leak, add"])
@pytest.mark.parametrize("name", SOME_LAYERS)
def test_the_epilogue_is_applied_once(name, tail):
    """The residual is the input itself, and the result is written into a part of another."""
    x, w, window, kind = layer(name)
    channels = x.shape[1]
    w = np.resize(w, (channels, *w.shape[1:]))
    per_channel = (channels, *[1] * (x.ndim - 2))
    weights = {"w": w, "b": random(channels), "s": 1 + np.abs(random(*per_channel))}
    nodes = [
        node("Transpose", "stored", "x", perm=[0, x.ndim - 1, *range(1, x.ndim - 1)]),
        node("Conv", "x w b", "c", **window),
        node("Mul", "c s", "m"),
        *{
            "add, clamp": [node("Add", "m x", "t"), node("Relu", "t", "r")],
            "leak, add": [node("LeakyRelu", "m", "t", alpha=0.5), node("Add", "t x", "r")],
        }[tail],
        node("Concat", "x r", "y", axis=1),
    ]
    sessions = sessions_for(nodes, {"stored": np.moveaxis(x, 1, -1)}, weights, kind)
    for value in (np.inf, -9999):
        bad = spoiled(x, value, "one channel")
        sums, margins = sums_and_margins(bad, w, window)
        with np.errstate(invalid="ignore"):
            m = (sums + weights["b"].reshape(per_channel)) * weights["s"]
            expected = np.maximum(m + bad, 0) if tail == "add, clamp" else np.maximum(m, m / 2) + bad
        for isa, session in sessions.items():
            (y,) = session.run(None, {"stored": np.moveaxis(bad, 1, -1)})
            np.testing.assert_array_equal(y[:, :channels], bad)
            assert_each_right(y[:, channels:], expected, margins * weights["s"], isa)


def test_a_huge_bias_in_one_channel_hides_nothing():
    x, w, window, kind = layer("3x3")
    x, bias = spoiled(x, -9999, "one channel"), np.zeros(len(w), np.float32)
    bias[0] = 1e6
    sums, margins = sums_and_margins(x, w, window)
    sums[:, 0] += 1e6
    margins[:, 0] += 1
    for isa, session in sessions_for(
        [node("Conv", "x w b", "y", **window)], {"x": x}, {"w": w, "b": bias}, kind
    ).items():
        assert_each_right(session.run(None, {"x": x})[0], sums, margins, isa)


@pytest.mark.parametrize("name", SOME_LAYERS)
def test_only_special_values_need_the_plain_filters(name):
    """Their arrival in the store shows that a tile was computed directly."""
    x, w, window, kind = layer(name)
    ordinary = [x, np.maximum(x, 0), x + 100, x * 1e-20, x * 1e20, np.zeros_like(x), spoiled(x, 0.3, "region")]
    for session in sessions_for([node("Conv", "x w", "y", **window)], {"x": x}, {"w": w}, kind).values():
        before = session.stats()["prepared_bytes"]
        for each in ordinary:
            session.run(None, {"x": each})
        assert session.stats()["prepared_bytes"] == before
        session.run(None, {"x": spoiled(x, np.nan, "pixels")})
        assert session.stats()["prepared_bytes"] >= before + w.nbytes


def test_filters_that_follow_from_the_shape():
    x, w, window, kind = layer("3x3")
    nodes = [
        node("Shape", "x", "batch", end=1),
        node("Cast", "batch", "factor", to=onnx.TensorProto.FLOAT),
        node("Mul", "half factor", "w"),
        node("Conv", "x w", "y", **window),
    ]
    x, w = spoiled(x[:, :24], np.nan, "pixels"), w[:9, :24]
    for isa, session in sessions_for(nodes, {"x": x}, {"half": w / 2}, kind).items():
        assert_each_right(session.run(None, {"x": x})[0], *sums_and_margins(x, w, window), isa)


@pytest.mark.parametrize("name", SOME_LAYERS)
def test_every_run_agrees_under_default_options(name):
    x, w, window, kind = layer(name)
    feed = {"x": spoiled(spoiled(x, 65535, "region"), np.nan, "one channel")}
    session = ferrule.InferenceSession(make_model([node("Conv", "x w", "y", **window)], feed, "y", {"w": w}))
    sizes = []
    for _ in range(3):
        assert_each_right(session.run(None, feed)[0], *sums_and_margins(feed["x"], w, window))
        session.wait()
        sizes.append(session.stats()["prepared_bytes"])
    assert len(set(sizes)) == 1, "the stand-in's filters serve"
    assert kind in [step["kind"] for step in session.trace(feed)]
