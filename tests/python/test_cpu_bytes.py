"""Quantised networks whose activations stay bytes on `cpu`: Winograd, depthwise, fused residuals and pooling."""

import itertools

import numpy as np
import pytest
from cpu_support import laid_out, run_cpu
from onnx import TensorProto
from single_op import integers
from support import CPU_ISAS, make_model, node, random, run_onnxruntime

X86 = [isa for isa in CPU_ISAS if isa.startswith("avx")]
MACHINES = [("portable", 1, True), *((isa, 3 - 2 * vnni, vnni) for isa in CPU_ISAS[1:] for vnni in (True, False))]


def kinds_used(nodes, feed, weights, expected, layout="row_major"):
    """Checks that `y` is exactly as expected on each machine, and gives the kinds of each one's steps."""
    model, feed = laid_out(nodes, feed, "y", weights, layout, 21)
    used = {}
    for isa, threads, vnni in MACHINES:
        (got,), used[isa, vnni] = run_cpu(model, feed, isa, threads, vnni=bool(vnni))
        assert got.dtype == expected.dtype
        np.testing.assert_array_equal(got, expected, f"{isa}, vnni={vnni}")
    return used


def exact_sums(x, w, pads, strides=(1, 1), dilations=(1, 1), depthwise=False):
    """A 2-D convolution in int64."""
    x = np.pad(x.astype(np.int64), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    extent = [(size - 1) * dilation + 1 for size, dilation in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, extent, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    if depthwise:
        return np.einsum("bcyxij,cij->bcyx", windows, w[:, 0].astype(np.int64))
    return np.tensordot(windows.astype(np.float64), w, [(1, 4, 5), (1, 2, 3)]).transpose(0, 3, 1, 2).astype(np.int64)


def quantise(reals, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(reals) + zero, limits.min, limits.max).astype(zero.dtype)


def check_winograd(x, w, zero, pads, layout="row_major"):
    expected = exact_sums(x.astype(np.int64) - zero, w, pads).astype(np.int32)
    nodes = [node("ConvInteger", "x w zero", "y", pads=pads)]
    used = kinds_used(nodes, {"x": x, "zero": np.uint8(zero)}, {"w": w}, expected, layout)
    return {used[isa, False][-1] for isa in X86}


@pytest.mark.parametrize(
    ("image", "columns", "pads", "layout"),
    [
        ((1, 64, 28, 28), 64, [1, 1, 1, 1], "channels_last"),
        ((2, 34, 19, 22), 93, [0, 2, 3, 1], "gaps"),
        ((1, 96, 6, 71), 32, [0, 0, 0, 0], "row_major"),
        ((9, 128, 2, 2), 128, [1, 1, 1, 1], "row_major"),
        ((1, 128, 6, 6), 160, [1, 1, 1, 1], "row_major"),
    ],
)
def test_winograd_is_exact(image, columns, pads, layout):
    x, w = integers(np.uint8, *image), integers(np.int8, columns, image[1], 3, 3)
    assert check_winograd(x, w, 131, pads, layout) <= {"int8 winograd"}


@pytest.mark.parametrize("zero", [0, 255])
@pytest.mark.parametrize(("channels", "side"), [(114, 16), (116, 16), (1826, 8), (1828, 8)])
def test_winograd_at_the_ends_of_its_range(zero, channels, side):
    """255 * 128 * 9 times 114 is just below 2^25, the limit for large tiles, and times 1826 just below that for small
    ones. Random extremes also reach the limits of the transformed values."""
    kind = "int8 winograd" if channels <= 1826 else "int8"
    x = integers(np.uint8, 2, channels, side, side, high=1) * np.uint8(255)
    x[0, :, : side // 2] = 255 - zero
    x[1] = x[1, :1]
    w = np.where(integers(np.uint8, 64, 1, 3, 3, high=1), 127, -128).repeat(channels, 1).astype(np.int8)
    w[0], w[1] = -128, 127
    assert check_winograd(x, w, zero, [1] * 4) <= {kind}


@pytest.mark.parametrize(("left", "right"), [(np.uint8, np.int8), (np.int8, np.int8), (np.uint8, np.uint8)])
@pytest.mark.parametrize(
    ("image", "kernel", "pads", "strides", "dilations"),
    [
        ((2, 70, 9, 8), (3, 3), [1, 1, 1, 1], (1, 1), (1, 1)),
        ((1, 16, 61, 300), (3, 3), [0, 0, 1, 1], (2, 2), (1, 1)),
        ((1, 104, 7, 75), (5, 5), [2, 2, 2, 2], (1, 1), (1, 1)),
        ((1, 3, 12, 11), (9, 2), [10, 3, 9, 4], (2, 3), (1, 2)),
        ((1, 33, 10, 5), (3, 1), [4, 0, 3, 0], (1, 1), (3, 1)),
        ((1, 20, 9, 9), (2, 4), [0, 1, 0, 0], (4, 1), (1, 1)),
    ],
)
def test_depthwise_is_exact(left, right, image, kernel, pads, strides, dilations):
    x, w, zero = integers(left, *image), integers(right, image[1], 1, *kernel), integers(left, seed=3)
    w_zero = integers(right, image[1]) if right is np.uint8 else np.zeros(image[1], right)
    centred = x.astype(np.int64) - zero, w.astype(np.int64) - w_zero.reshape(-1, 1, 1, 1)
    expected = exact_sums(*centred, pads, strides, dilations, depthwise=True).astype(np.int32)
    window = {"group": image[1], "pads": pads, "strides": strides, "dilations": dilations}
    nodes = [node("ConvInteger", "x w zero w_zero", "y", **window)]
    used = kinds_used(nodes, {"x": x}, {"w": w, "zero": zero, "w_zero": w_zero}, expected, "gaps")
    assert all(kinds == ["int8 depthwise"] for kinds in used.values())


@pytest.mark.parametrize("zero", [0, 77])
@pytest.mark.parametrize(("channels", "kernel", "stride"), [(576, 1, 1), (64, 3, 2), (2048, 2, 2)])
@pytest.mark.parametrize("share", [0, 0.03])
def test_words_of_zeros_are_skipped_exactly(zero, channels, kernel, stride, share):
    x, w = integers(np.uint8, 1, channels, 7, 9), integers(np.int8, 123, channels, kernel, kernel)
    x *= np.random.default_rng(0).random(x.shape) < share
    x[0, -1, -1] = 128  # this word is -0.0 as a float
    window = {"pads": [kernel // 2] * 4, "strides": [stride] * 2}
    expected = exact_sums(x.astype(np.int64) - zero, w, **window).astype(np.int32)
    kinds_used([node("ConvInteger", "x w zero", "y", **window)], {"x": x}, {"w": w, "zero": np.uint8(zero)}, expected)


@pytest.mark.parametrize("rows", [7, 8, 13, 205, 401])
@pytest.mark.parametrize("residual", [False, True])
def test_layers_after_a_relu(rows, residual):
    """Only some blocks of rows are sparse, and the second layer's zeros are not where the first one's are."""
    feed = {"x": integers(np.uint8, rows, 256), "r": integers(np.uint8, rows, 320, seed=1)}
    feed["x"][rows // 2 :] *= np.random.default_rng(0).random((rows - rows // 2, 256)) < 0.02
    weights = {"w": integers(np.int8, 256, 320), "v": integers(np.int8, 320, 150), "zero": np.uint8(0)}
    weights |= {"by": powers_of_two(320, -12, -10, 1), "bias": np.float32(-60), "scale": np.float32(0.25)}
    nodes = [node("DequantizeLinear", "r scale zero", "other"), node("MatMulInteger", "x w", "sums")]
    nodes += [node("Cast", "sums", "reals", to=1), node("Mul", "reals by", "p"), node("Add", "p bias", "a")]
    nodes.append(node("Add", "a other", "b") if residual else node("Identity", "a", "b"))
    nodes += [node("QuantizeLinear", "b scale zero", "q"), node("MatMulInteger", "q v", "y")]
    reals = feed["x"].astype(float) @ weights["w"] * weights["by"] - 60 + residual * (feed["r"] / 4)
    kinds_used(nodes, feed, weights, np.int32(quantise(reals * 4, weights["zero"]).astype(float) @ weights["v"]))


def test_depthwise_in_one_dimension():
    x, w = integers(np.uint8, 2, 21, 150), integers(np.int8, 21, 1, 31)
    expected = exact_sums(x[:, :, None].astype(np.int64) - 7, w[:, :, None], [0, 15, 0, 15], depthwise=True)
    nodes = [node("ConvInteger", "x w zero", "y", group=21, pads=[15, 15])]
    kinds_used(nodes, {"x": x}, {"w": w, "zero": np.uint8(7)}, expected[:, :, 0].astype(np.int32))


def powers_of_two(count, low, high, seed):
    return np.exp2(integers(np.int8, count, low=low, high=high, seed=seed), dtype=np.float32)


ACTIVATIONS = {
    None: lambda x: x,
    "Relu": lambda x: np.maximum(x, 0),
    "Clip": lambda x: np.clip(x, -1.25, 6),
    "LeakyRelu": lambda x: np.where(x < 0, x / 4, x),
}


def layer_with_residual(filters, activation, residual, dtype, ends_in_bytes=True):
    """A layer whose scales differ by channel. They are powers of 2, so float32 arithmetic is exact."""
    columns, depthwise, pads = filters[0], filters[1] == 1, [filters[2] // 2] * 4
    feed = {"x": integers(np.uint8, 1, columns if depthwise else filters[1], 18, 15)}
    feed["r"] = integers(dtype, 1, columns, 18, 15, seed=1)
    weights = {"w": integers(np.int8, *filters), "zero": np.uint8(120), "low": np.float32(-1.25), "high": np.float32(6)}
    weights |= {"scale": powers_of_two(columns, -14, -12, 1)[:, None, None], "rs": powers_of_two(columns, -6, -4, 2)}
    weights |= {"bias": np.rint(random(columns, 1, 1) * 16) / 16, "ys": powers_of_two(columns, -5, -2, 3)}
    weights |= {"rz": np.full(columns, 37, dtype), "yz": np.full(columns, 50, dtype)}
    nodes = [
        node("DequantizeLinear", "r rs rz", "other", axis=1),
        node("ConvInteger", "x w zero", "sums", pads=pads, group=columns if depthwise else 1),
        node("Cast", "sums", "reals", to=1),
        node("Mul", "reals scale", "scaled"),
        node("Add", "scaled bias", "v0"),
    ]
    sums = exact_sums(feed["x"].astype(np.int64) - 120, weights["w"], pads, depthwise=depthwise)
    value = sums * weights["scale"] + weights["bias"]
    for i, op in enumerate(op for op in {"before": ["Add", activation], "after": [activation, "Add"]}[residual] if op):
        more, slope = {"Add": " other", "Clip": " low high"}.get(op, ""), {"alpha": 0.25} if op == "LeakyRelu" else {}
        nodes.append(node(op, f"v{i}{more}", f"v{i + 1}", **slope))
        value = value + (feed["r"] - 37.0) * weights["rs"][:, None, None] if op == "Add" else ACTIVATIONS[op](value)
    if not ends_in_bytes:
        return [*nodes, node("Identity", nodes[-1].output, "y")], feed, weights, value.astype(np.float32)
    nodes.append(node("QuantizeLinear", [*nodes[-1].output, "ys", "yz"], "y", axis=1))
    return nodes, feed, weights, quantise(value / weights["ys"][:, None, None], dtype(50))


@pytest.mark.parametrize("filters", [(83, 5, 1, 1), (60, 32, 3, 3), (40, 1, 3, 3)])
@pytest.mark.parametrize(("activation", "residual"), list(itertools.product(ACTIVATIONS, ["before", "after"]))[1:])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_scales_for_each_channel_and_a_residual_are_fused(filters, activation, residual, dtype):
    used = kinds_used(*layer_with_residual(filters, activation, residual, dtype))
    assert all([kind[:4] for kind in kinds if kind != "border"] == ["int8"] for kinds in used.values()), used


@pytest.mark.parametrize("residual", ["before", "after"])
def test_a_residual_of_bytes_and_a_result_of_floats(residual):
    kinds_used(*layer_with_residual((83, 5, 1, 1), "Relu", residual, np.uint8, ends_in_bytes=False))


@pytest.mark.parametrize("changed", ["rz", "yz", "axis"])
def test_quantisers_that_cannot_be_fused(changed):
    nodes, feed, weights, _ = layer_with_residual((15, 5, 1, 1), "Relu", "before", np.uint8)
    if changed == "axis":
        nodes[-1].attribute[0].i = 3
    else:
        weights[changed][7] = 1
    used = kinds_used(nodes, feed, weights, run_onnxruntime(make_model(nodes, feed, "y", weights), feed)[0])
    assert all("elementwise" in kinds for kinds in used.values())


@pytest.mark.parametrize("scale", [1e-29, 1e-9, 1e29])
def test_results_far_outside_a_byte_saturate(scale):
    feed = {"x": integers(np.uint8, 7, 9)}
    weights = {"w": integers(np.int8, 9, 70), "by": np.float32(2**30), "ys": np.float32(scale), "yz": np.int8(-3)}
    feed["x"][0] = 0
    nodes = [node("MatMulInteger", "x w", "sums"), node("Cast", "sums", "reals", to=1), node("Mul", "reals by", "p")]
    nodes.append(node("QuantizeLinear", "p ys yz", "y"))
    kinds_used(nodes, feed, weights, quantise(feed["x"].astype(float) @ weights["w"] * 2**30 / scale, weights["yz"]))


SELECTIONS = [
    (node("MaxPool", "a", "s", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), ["pool"]),
    (node("MaxPool", "a", "s", kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1), ["pool"]),
    (node("Concat", "a a", "s", axis=1), []),
    (node("Transpose", "a", "s", perm=[0, 2, 3, 1]), []),
    (node("Flatten", "a", "s"), []),
]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(("xs", "ys", "yz"), [(0.037, 0.037, 9), (0.037, 0.051, 9), (0.037, 0.037, 8), (-0.5, -0.5, 9)])
@pytest.mark.parametrize(("selection", "kinds"), SELECTIONS, ids=[each.op_type for each, _ in SELECTIONS])
def test_selected_elements_stay_bytes(dtype, xs, ys, yz, selection, kinds):
    feed = {"x": integers(dtype, 2, 19, 9, 8)}
    weights = {"xs": np.float32(xs), "xz": dtype(9), "ys": np.float32(ys), "yz": dtype(yz)}
    floats = {"a": (feed["x"].astype(np.float32) - 9) * weights["xs"]}
    expected = quantise(run_onnxruntime(make_model([selection], floats, "s"), floats)[0] / weights["ys"], weights["yz"])
    nodes = [node("DequantizeLinear", "x xs xz", "a"), selection, node("QuantizeLinear", "s ys yz", "y")]
    used = kinds_used(nodes, feed, weights, expected, "channels_last")
    assert all((each == kinds) == ((ys, yz) == (0.037, 9)) for each in used.values()), used


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("ys", [0.037, -0.037, 1e-35, 1e35])
@pytest.mark.parametrize("op", ["Concat", "MaxPool", "Reshape"])
def test_selected_elements_change_their_type_and_scale(shape, ys, op):
    feed = {"x": integers(np.uint8, 2, 19, 4, 4), "z": integers(np.int8, 2, 3, 4, 4)}
    weights = {"xs": np.full(shape, 0.037, np.float32), "xz": np.full(shape, 9, np.uint8), "zs": np.float32(0.02)}
    weights |= {"ys": np.full(shape, ys, np.float32), "flat": np.array([-1])}
    a, b = (feed["x"].astype(np.float32) - 9) * np.float32(0.037), feed["z"] * weights["zs"]
    selection, selected = {
        "Concat": (node(op, "a b", "s", axis=1), np.concatenate([a, b], 1)),
        "MaxPool": (node(op, "a", "s", kernel_shape=[4, 4]), a.max((2, 3), keepdims=True)),
        "Reshape": (node(op, "a flat", "s"), a.ravel()),
    }[op]
    nodes = [node("DequantizeLinear", "x xs xz", "a"), node("DequantizeLinear", "z zs", "b"), selection]
    nodes.append(node("QuantizeLinear", "s ys", "y", output_dtype=TensorProto.INT8, axis=0))
    kinds_used(nodes, feed, weights, quantise(selected / weights["ys"], np.int8(0)), "channels_last")


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_first_layer_reads_an_image_in_planes(channels):
    feed, w = {"image": random(2, channels, 37, 150)}, integers(np.int8, 70, channels, 7, 7)
    weights = {"scale": np.float32(1 / 32), "zero": np.uint8(114), "w": w}
    nodes = [node("QuantizeLinear", "image scale zero", "x")]
    nodes.append(node("ConvInteger", "x w zero", "y", pads=[3] * 4, strides=[2, 2]))
    x = quantise(feed["image"] * 32, weights["zero"]).astype(np.int64) - 114
    kinds_used(nodes, feed, weights, exact_sums(x, w, [3] * 4, (2, 2)).astype(np.int32))


def image_of_bytes(dtype, channels):
    """A DequantizeLinear with a scale for each channel, its feed and weights, and its result `a`."""
    feed = {"x": integers(dtype, 2, channels, 9, 8)}
    weights = {"xs": powers_of_two(channels, -6, -3, 1), "xz": np.full(channels, 9, dtype)}
    weights |= {"ys": powers_of_two(channels, -5, -2, 2), "yz": np.full(channels, 50, dtype)}
    floats = (feed["x"] - 9.0) * weights["xs"][:, None, None]
    return [node("DequantizeLinear", "x xs xz", "a", axis=1)], feed, weights, floats


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("channels", [19, 150])
def test_batch_normalisation_of_bytes(dtype, channels):
    nodes, feed, weights, a = image_of_bytes(dtype, channels)
    gain, shift = integers(np.int8, channels, low=1, high=7) / 4 - 1.125, np.rint(random(channels) * 16) / 16
    weights |= {"gain": np.float32(gain), "shift": shift, "mean": shift[::-1].copy(), "var": np.full_like(shift, 4)}
    nodes += [node("BatchNormalization", "a gain shift mean var", "n", epsilon=0.0), node("Relu", "n", "r")]
    nodes.append(node("QuantizeLinear", "r ys yz", "y", axis=1))
    normal = (a.transpose(0, 2, 3, 1) - weights["mean"]) / 2 * gain + shift
    expected = quantise(np.maximum(normal, 0) / weights["ys"], dtype(50)).transpose(0, 3, 1, 2)
    assert all(kinds == ["int8 rescale"] for kinds in kinds_used(nodes, feed, weights, expected, "gaps").values())


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("images", [1, 2])
def test_a_gate_on_bytes(dtype, images):
    nodes, feed, weights, a = image_of_bytes(dtype, 83)
    feed["gate"] = np.rint(random(images, 83, 1, 1) * 16) / 16
    feed["gate"][0, :4, 0, 0] = np.nan, np.inf, -np.inf, 1e30
    nodes += [node("Mul", "gate a", "m"), node("QuantizeLinear", "m ys yz", "y", axis=1)]
    with np.errstate(invalid="ignore"):
        reals = np.nan_to_num(a * feed["gate"] / weights["ys"][:, None, None], nan=-np.inf)
    used = kinds_used(nodes, feed, weights, quantise(reals, dtype(50)), "channels_last")
    assert all(kinds == ["int8 rescale"] for kinds in used.values())


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("op", ["GlobalAveragePool", "ReduceMean"])
def test_the_global_average_of_bytes(dtype, op):
    nodes, feed, weights, a = image_of_bytes(dtype, 83)
    feed["x"], expected = feed["x"][:, :, 1:].copy(), a[:, :, 1:].mean((2, 3), keepdims=op != "ReduceMean")
    nodes.append(node(op, "a axes", "y", keepdims=0) if op == "ReduceMean" else node(op, "a", "y"))
    used = kinds_used(nodes, feed, weights | {"axes": np.array([2, 3])}, np.float32(expected), "gaps")
    assert all(kinds == ["int8 average"] for kinds in used.values())


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("ends_in_bytes", [False, True])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "pads": [1] * 4},
        {"kernel_shape": [3, 2], "pads": [1, 0, 2, 1], "count_include_pad": 1},
    ],
)
def test_average_pooling_of_bytes(dtype, ends_in_bytes, window):
    nodes, feed, weights, a = image_of_bytes(dtype, 35)
    pool, floats = node("AveragePool", "a", "p", **window), {"a": np.float32(a)}
    (expected,) = run_onnxruntime(make_model([pool], floats, "p"), floats)
    nodes += [pool, node("QuantizeLinear", "p ys yz", "y", axis=1) if ends_in_bytes else node("Identity", "p", "y")]
    if ends_in_bytes:
        expected = quantise(expected / weights["ys"][:, None, None], dtype(50))
    assert all(kinds == ["pool"] for kinds in kinds_used(nodes, feed, weights, expected, "gaps").values())


@pytest.mark.parametrize("op", ["HardSwish", "Swish", "Tanh"])
@pytest.mark.parametrize("columns", [16, 24, 40, 117])
def test_smooth_activations_are_in_the_epilogue(op, columns):
    feed = {"x": integers(np.uint8, 23, 9)}
    weights = {"w": integers(np.int8, 9, columns), "by": np.float32(1e-4), "yz": np.full(columns, 20, np.uint8)}
    weights["ys"] = np.linspace(0.011, 0.03, columns, dtype=np.float32)
    nodes = [node("MatMulInteger", "x w", "sums"), node("Cast", "sums", "reals", to=1), node("Mul", "reals by", "p")]
    nodes += [node("Sigmoid", "p", "s"), node("Mul", "p s", "a")] if op == "Swish" else [node(op, "p", "a")]
    model = make_model([*nodes, node("QuantizeLinear", "a ys yz", "y", axis=1)], feed, "y", weights)
    p = feed["x"].astype(float) @ weights["w"] * weights["by"]
    exact = {"HardSwish": p * np.clip(p / 6 + 0.5, 0, 1), "Swish": p / (1 + np.exp(-p)), "Tanh": np.tanh(p)}[op]
    for isa in CPU_ISAS:
        (got,), kinds = run_cpu(model, feed, isa)
        assert kinds == ["int8"]
        assert np.abs(got - np.clip(exact / weights["ys"] + 20, 0, 255)).max() < 0.501


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("side", [2, 4])
def test_fusing_an_average_changes_no_tie(dtype, side):
    """With the same scale on both sides, many means are ties, which the rounding of each product decides."""
    feed, weights = {"x": integers(dtype, 2, 35, 16, 16)}, {"scale": np.float32(0.037), "zero": dtype(9)}
    pool = node("AveragePool", "a", "p", kernel_shape=[side] * 2, strides=[side] * 2)
    floats = {"a": (feed["x"].astype(np.float32) - 9) * weights["scale"]}
    (means,), _ = run_cpu(*laid_out([pool], floats, "p", {}, "channels_last", 21))
    nodes = [node("DequantizeLinear", "x scale zero", "a"), pool, node("QuantizeLinear", "p scale zero", "y")]
    used = kinds_used(nodes, feed, weights, quantise(means / weights["scale"], weights["zero"]), "channels_last")
    assert all(kinds == ["pool"] for kinds in used.values())
