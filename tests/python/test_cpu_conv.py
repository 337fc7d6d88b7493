"""Convolution on `cpu`, by each method, and the views that feed it."""

import numpy as np
import pytest
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, run_onnxruntime

pytestmark = pytest.mark.parametrize("isa", CPU_ISAS)


def check(nodes, feed, weights, isa, **options):
    """Compares with ONNX Runtime, and returns the kinds of step that ran."""
    model = make_model(nodes, feed, "y", weights)
    session = open_session(model, cpu_isa=isa, **options)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    return [step["kind"] for step in session.trace(feed)]


def random_convolution(rng, depthwise):
    rank = int(rng.integers(1, 3 if depthwise else 4))
    groups = int(rng.choice([2, 5, 16, 19, 40] if depthwise else [1, 1, 2, 3]))
    inputs, outputs = (1, 1) if depthwise else rng.choice([1, 3, 8, 21], 2)
    kernel = rng.choice([1, 2, 3, 3, 5, 7] if rank < 3 else [1, 2, 3], rank)
    dilations = rng.choice([1, 1, 1, 2], rank)
    size = (kernel - 1) * dilations + rng.integers(1, 20 if rank < 3 else 5, rank)
    attributes = {
        "group": groups,
        "strides": rng.choice([1, 1, 2, 3], rank).tolist(),
        "dilations": dilations.tolist(),
        "pads": rng.integers(0, 4, 2 * rank).tolist() if rng.random() < 0.7 else [0] * 2 * rank,
    }
    x = random(int(rng.integers(1, 3)), groups * inputs, *size)
    return attributes, x, {"w": random(groups * outputs, inputs, *kernel), "b": random(groups * outputs)}


@pytest.mark.parametrize("form", ["dense", "depthwise", "computed"])
def test_random_geometry(isa, form):
    rng = np.random.default_rng(7)
    for _ in range(60):
        attributes, x, weights = random_convolution(rng, form == "depthwise")
        nodes = [node("Conv", "x w b", "c", **attributes), node(rng.choice(["Relu", "HardSwish", "Tanh"]), "c", "y")]
        feed, weights = ({"x": x} | weights, {}) if form == "computed" else ({"x": x}, weights)
        kinds = check(nodes, feed, weights, isa, threads=2)
        assert not any(kind.startswith("plain") for kind in kinds)
        assert form != "depthwise" or "depthwise" in kinds or (attributes["group"] < 8 and "row conv" in kinds)


def test_narrow_groups(isa):
    rng, lanes = np.random.default_rng(9), {"avx512": 16, "avx2": 8}.get(isa, 1)
    for _ in range(80):
        width, groups = int(rng.choice([2, 3, 4, 4, 8, 8, 16])), int(rng.choice([2, 3, 5, 9]))
        kernel = [*rng.choice([1, 3, 4], rng.integers(2)), 3]
        strides, dilations = (rng.choice(values, len(kernel)).tolist() for values in ([1, 1, 2, 2, 3], [1, 1, 1, 2]))
        size = (np.array(kernel) - 1) * dilations + rng.integers(1, 30, len(kernel))
        window = {"strides": strides, "dilations": dilations, "pads": rng.integers(0, 4, 2 * len(kernel)).tolist()}
        channels = groups * width
        weights = {"w": random(channels, width, *kernel), "b": random(channels)}
        weights["s"] = random(channels, *[1] * len(kernel))
        nodes = [node("Conv", "x w b", "c", group=groups, **window), node("Mul", "c s", "m")]
        nodes.append(node(rng.choice(["Relu", "Tanh"]), "m", "y"))
        kinds = check(nodes, {"x": random(2, channels, *size)}, weights, isa, threads=2)
        fits = width != 3 and width < lanes <= channels and strides[-1] < 3 and dilations[-1] == 1
        assert ("narrow groups" in kinds) == fits


def test_random_geometry_with_many_channels(isa):
    """These are wide enough for Winograd's method to pay on most."""
    rng, kinds = np.random.default_rng(8), []
    for _ in range(40):
        attributes, x, weights = random_convolution(rng, False)
        inputs, outputs = rng.choice([33, 48, 67]), rng.choice([61, 96])
        x = random(x.shape[0], inputs, *x.shape[2:-1], x.shape[-1] + 200 // (x.ndim - 2) ** 3)
        weights = {"w": random(outputs, inputs, *weights["w"].shape[2:]), "b": random(outputs)}
        nodes = [node("Conv", "x w b", "y", **attributes | {"group": 1})]
        kinds += check(nodes, {"x": x}, weights, isa, threads=3)
    assert kinds.count("winograd 1x4") >= 15


def batch_norm_weights(channels):
    return {name: random(channels, seed=i) for i, name in enumerate(["scale", "shift", "mean"])} | {
        "variance": random(channels) ** 2 + 0.5
    }


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("tail", ["Relu", "Sigmoid"])
@pytest.mark.parametrize(
    ("shape", "pads", "kind"),
    [
        ((1, 48, 30, 37), [1, 1, 1, 1], "winograd 4x4"),
        ((3, 53, 13, 14), [0, 2, 1, 0], "winograd 4x4"),
        ((1, 150, 7, 7), [1, 1, 1, 1], "winograd 2x2"),
    ],
)
def test_winograd_with_its_epilogue(isa, threads, tail, shape, pads, kind):
    channels = shape[1]
    nodes = [
        node("Conv", "x w0", "r", pads=pads, dilations=[2, 2]),
        node("Conv", "x w", "c", pads=pads),
        node("BatchNormalization", "c scale shift mean variance", "n"),
        node("Add", "n r", "s"),
        node(tail, "s", "y"),
    ]
    weights = {"w0": random(channels, channels, 2, 2) / 10, "w": random(channels, channels, 3, 3) / 20}
    weights |= batch_norm_weights(channels)
    feed = {"x": random(*shape)}
    assert check(nodes, feed, weights, isa, threads=threads)[-2] == kind
    assert check(nodes, feed, weights, isa, winograd=False)[-2] == "conv"


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize(
    ("shape", "kernel", "window"),
    [
        *(((2, 67, 150), [taps], {"pads": [taps // 2, 1]}) for taps in (3, 4, 5, 7, 11)),
        ((1, 64, 301), [7], {"dilations": [5], "pads": [15, 15]}),
        ((1, 64, 203), [3], {"dilations": [27], "pads": [54, 0]}),
        ((1, 400, 803), [3], {"strides": [2], "pads": [1, 1]}),
        ((1, 130, 700), [10], {"strides": [3]}),
        ((1, 64, 17, 18), [1, 7], {"pads": [0, 3, 0, 3]}),
        ((1, 64, 17, 18), [7, 1], {"pads": [3, 0, 3, 0]}),
        ((2, 45, 15, 14), [5, 5], {"pads": [2, 0, 1, 6]}),
        ((1, 64, 23, 24), [3, 3], {"dilations": [2, 3], "pads": [2, 3, 2, 3]}),
        ((1, 64, 23, 40), [3, 3], {"strides": [1, 2], "dilations": [1, 2], "pads": [1] * 4}),
        ((1, 48, 5, 6, 12), [3, 2, 3], {"pads": [1, 0, 1, 1, 1, 1]}),
    ],
)
def test_winograd_along_one_axis(isa, threads, shape, kernel, window):
    filters = 150
    feed = {"x": random(*shape)}
    weights = {"w": random(filters, shape[1], *kernel) / 20} | batch_norm_weights(filters)
    nodes = [node("Conv", "x w", "c", **window), node("BatchNormalization", "c scale shift mean variance", "n")]
    batch, _, *image = run_onnxruntime(make_model(nodes, feed, "n", weights), feed)[0].shape
    feed["channels_last"] = random(batch, *image, filters)
    nodes.insert(0, node("Transpose", "channels_last", "r", perm=[0, len(shape) - 1, *range(1, len(shape) - 1)]))
    for tail in (
        [node("Add", "n r", "s"), node("Relu", "s", "y")],
        [node("LeakyRelu", "n", "s"), node("Add", "s r", "y")],
    ):
        kinds = check(nodes + tail, feed, weights, isa, threads=threads)
        assert [kind for kind in kinds if kind != "copy"] == ["winograd 1x4"]
    assert "conv" in check(nodes + tail, feed, weights, isa, winograd=False)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("bias", ["", "b"])
@pytest.mark.parametrize(
    ("shape", "kernel", "window"),
    [
        ((1, 70, 1, 1), [3, 3], {"pads": [1] * 4}),
        ((9, 530, 2, 2), [3, 3], {"pads": [1] * 4}),
        ((2, 64, 11, 10), [3, 3], {"dilations": [8, 12], "pads": [8, 12, 8, 12]}),
        ((3, 64, 9, 7), [3, 2], {"dilations": [6, 5], "strides": [2, 3], "pads": [6, 9, 7, 4]}),
        ((5, 67, 30), [5], {"dilations": [20], "pads": [40, 45]}),
        ((8, 64, 1, 2, 3), [3, 3, 3], {"pads": [1] * 6}),
    ],
)
def test_taps_in_the_padding_are_left_out(isa, threads, bias, shape, kernel, window):
    weights = {"w": random(75, shape[1], *kernel) / 20, "w0": random(75, shape[1], *kernel, seed=1) / 20}
    nodes = [
        node("Conv", "x w0", "r", **window),
        node("Conv", f"x w {bias}", "c", **window),
        node("Add", "c r", "s"),
        node("Tanh", "s", "y"),
    ]
    kinds = check(nodes, {"x": random(*shape)}, weights | {"b": random(75)}, isa, threads=threads, winograd=False)
    assert [kind for kind in kinds if kind != "copy"] == ["clipped conv"] * 2


@pytest.mark.parametrize(
    ("kind", "shape", "filters", "window"),
    [
        ("conv", (2, 5, 9, 11), (19, 5, 3, 2), {"pads": [1] * 4}),
        ("planar conv", (2, 3, 9, 41), (19, 3, 3, 3), {"strides": [2, 2], "pads": [1] * 4}),
        ("conv", (1, 21, 30), (15, 7, 3), {"group": 3, "strides": [4]}),
        ("pointwise", (1, 18, 5, 7), (6, 3, 1, 1), {"group": 6}),
        ("clipped conv", (2, 64, 11, 10), (75, 64, 3, 3), {"dilations": [8, 12], "pads": [8, 12, 8, 12]}),
        ("depthwise", (1, 19, 9, 16), (19, 1, 5, 5), {"group": 19, "strides": [2, 2], "pads": [2] * 4}),
        ("depthwise", (1, 9, 40), (9, 1, 4), {"group": 9, "dilations": [2], "pads": [6, 0]}),
        ("row conv", (1, 3, 40), (3, 1, 4), {"group": 3, "dilations": [2], "pads": [6, 0]}),
        ("row conv", (1, 2, 9, 41), (3, 2, 3, 3), {"strides": [2, 2], "pads": [1] * 4}),
        ("narrow groups", (1, 20, 8, 17), (20, 4, 3, 3), {"group": 5, "pads": [1] * 4}),
        ("narrow groups", (1, 18, 41), (18, 2, 3), {"group": 9, "strides": [2]}),
        ("conv_transpose", (1, 10, 6, 7), (10, 3, 3, 2), {"group": 2, "strides": [2, 3], "pads": [1, 0, 0, 1]}),
        ("conv_transpose", (1, 19, 23), (19, 1, 4), {"group": 19, "strides": [2], "dilations": [2]}),
        ("expand depthwise", (1, 3, 400, 33), (50, 1, 3, 3), {"group": 50, "pads": [1] * 4}),
    ],
)
def test_special_values_reach_only_what_depends_on_them(isa, kind, shape, filters, window):
    nodes = [node("ConvTranspose" if kind == "conv_transpose" else "Conv", "x w", "y", **window)]
    x, weights = random(*shape), {"w": random(*filters)}
    if kind == "expand depthwise":
        nodes = [node("Conv", "x w0", "wide"), node("Conv", "wide w", "y", **window)]
        weights["w0"] = random(filters[0], shape[1], 1, 1)
    x.flat[np.linspace(0, x.size - 1, 8, dtype=int)] = [np.nan, np.inf, -np.inf, 1e30] * 2
    model = make_model(nodes, {"x": x}, "y", weights)
    session = open_session(model, cpu_isa=isa, threads=2)
    (expected,) = open_session(model, backends=["reference"]).run(None, {"x": x})
    np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, rtol=1e-4, atol=1e-4)
    lacks_exchange = kind == "narrow groups" and not isa.startswith("avx")
    assert ("conv" if lacks_exchange else kind) in [step["kind"] for step in session.trace({"x": x})]


def test_concat_of_convolutions_moves_nothing(isa):
    nodes = [
        node("Conv", "x w0", "a"),
        node("Conv", "a w1", "b", group=20, pads=[1] * 4),
        node("Concat", "a b", "both", axis=1),
        node("Conv", "both w2", "y"),
    ]
    weights = {"w0": random(20, 3, 1, 1), "w1": random(20, 1, 3, 3), "w2": random(5, 40, 1, 1)}
    kinds = check(nodes, {"x": random(2, 3, 6, 7)}, weights, isa)
    assert kinds[1:-1] == ["pointwise", "depthwise", "pointwise"]


def test_channel_shuffle_is_one_copy(isa):
    nodes = [
        node("Conv", "x w", "a"),
        node("Reshape", "a split", "b"),
        node("Transpose", "b", "c", perm=[0, 2, 1, 3, 4]),
        node("Reshape", "c joined", "d"),
        node("Conv", "d w", "y"),
    ]
    weights = {"w": random(12, 12, 1, 1), "split": np.array([2, 3, 4, 5, 6]), "joined": np.array([2, 12, 5, 6])}
    assert len(check(nodes, {"x": random(2, 12, 5, 6)}, weights, isa)) == 5


def test_expansion_fused_with_its_depthwise_convolution(isa):
    rng = np.random.default_rng(3)
    for case in range(12):
        inputs, channels, width = (int(rng.choice(each)) for each in ([3, 16], [7, 24, 50], [19, 33]))
        batch, height = 1 + case % 3, 300_000 // (channels * width)
        kernel = rng.choice([1, 2, 3, 3, 5], 2).tolist()
        window = {"strides": rng.choice([1, 2, 3], 2).tolist(), "dilations": rng.choice([1, 1, 2], 2).tolist()}
        nodes = [
            node("Conv", "x w0 b0", "wide"),
            node(rng.choice(["Relu", "HardSwish", "Tanh"]), "wide", "active"),
            node("Conv", "active w1", "c", group=channels, pads=rng.integers(0, 6, 4).tolist(), **window),
            node("BatchNormalization", "c scale shift mean variance", "n"),
            node(rng.choice(["Relu", "Sigmoid"]), "n", "y"),
        ]
        weights = {"w0": random(channels, inputs, 1, 1), "b0": random(channels), "w1": random(channels, 1, *kernel)}
        feed = {"x": random(batch, inputs, height, width)}
        kinds = check(nodes, feed, weights | batch_norm_weights(channels), isa, threads=1 + case % 4)
        assert "expand depthwise" in kinds


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_expansion_in_slices_of_channels(isa, threads):
    for channels, side, taps, stride in [(72, 30, 3, 1), (200, 14, 5, 2), (370, 21, 5, 1), (132, 24, 4, 3)]:
        window = {"group": channels, "strides": [stride] * 2, "pads": [taps // 2] * 4}
        nodes = [
            node("Conv", "x w0 b0", "wide"),
            node("HardSwish", "wide", "active"),
            node("Conv", "active w1 b1", "c", **window),
            node("Add", "c shared", "s"),
            node("Relu", "s", "y"),
        ]
        weights = {"w0": random(channels, 9, 1, 1), "w1": random(channels, 1, taps, taps)}
        weights |= {"b0": random(channels), "b1": random(channels, seed=1)}
        feed = {"x": random(1, 9, side * threads, side), "shared": random(1, channels, 1, 1)}
        assert check(nodes, feed, weights, isa, threads=threads).count("expand depthwise") == 1


@pytest.mark.parametrize("expands", [False, True])
@pytest.mark.parametrize(
    ("tail", "pooling", "is_fused"),
    [
        ([node("Relu", "c", "a")], node("GlobalAveragePool", "a", "p"), True),
        ([node("Sigmoid", "c", "s"), node("Mul", "c s", "a")], node("ReduceMean", "a image", "p"), True),
        ([node("HardSwish", "c", "a")], node("ReduceMean", "a image", "p", keepdims=0), True),
        ([node("Tanh", "c", "a")], node("GlobalAveragePool", "a", "p"), False),
        ([node("Add", "c shared", "a")], node("GlobalAveragePool", "a", "p"), False),
        ([node("Relu", "c", "a")], node("GlobalMaxPool", "a", "p"), False),
        ([node("Relu", "c", "a")], node("ReduceMean", "a rows", "p"), False),
        ([node("Relu", "c", "a")], node("ReduceSum", "a image", "p"), False),
    ],
)
def test_depthwise_convolution_sums_for_the_pooling_after_it(isa, expands, tail, pooling, is_fused):
    for channels, size, taps in [(3, (9, 10), 3), (37, (17, 9), 5), (150, (15, 16), 3), (21, (2, 250), 4)]:
        nodes = [node("Conv", "x w0", "wide")] * expands
        nodes += [node("Conv", "wide w" if expands else "x w", "c", group=channels, pads=[2] * 4), *tail, pooling]
        weights = {"w0": random(channels, channels, 1, 1) / 8, "w": random(channels, 1, taps, taps)}
        weights |= {"image": np.array([-1, 2]), "rows": np.array([3])}
        feed = {"x": random(2, channels, *size), "shared": random(1, channels, 1, 1)}
        model = make_model(nodes, feed, "p a", weights)
        session = open_session(model, cpu_isa=isa, threads=2)
        assert_close(session.run(None, feed), run_onnxruntime(model, feed))
        assert ("reduce" not in [step["kind"] for step in session.trace(feed)]) == is_fused


def test_first_layer_is_read_in_planes(isa):
    rng = np.random.default_rng(4)
    for case in range(30):
        inputs, outputs = int(rng.integers(1, 5)), int(rng.choice([5, 16, 24, 32, 40, 64, 70]))
        kernel, dilations = rng.choice([1, 2, 3, 3, 7], 2), rng.choice([1, 1, 2], 2)
        window = {"strides": [1 + case % 3, 1 + case % 2], "dilations": dilations.tolist()}
        x = random(1 + case % 2, inputs, *(kernel - 1) * dilations + [rng.integers(12, 22), rng.integers(28, 60)])
        activation = rng.choice(["Relu", "HardSwish", "Sigmoid"])
        nodes = [
            node("Conv", "x w b" if case % 4 else "x w", "c", pads=rng.integers(0, 3, 4).tolist(), **window),
            *[
                [node(activation, "c", "y")],
                [node("Add", "c shared", "s"), node(activation, "s", "y")],
                [node(activation, "c", "s"), node("Add", "s shared", "y")],
            ][rng.integers(3)],
        ]
        weights = {"w": random(outputs, inputs, *kernel), "b": random(outputs)}
        feed = {"x": x, "shared": random(1, outputs, 1, 1)}
        assert check(nodes, feed, weights, isa, threads=1 + case % 3, winograd=False)[0] == "planar conv"
