"""Products of 8-bit values, and of floats by low-bit weights, on `cpu`'s own kernels."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from cpu_support import laid_out, run_cpu
from lowbit_layers import packed
from onnx.helper import np_dtype_to_tensor_dtype
from onnx.reference import ReferenceEvaluator
from single_op import MICROSOFT, integers, scales
from support import CPU_ISAS, assert_close, make_model, node, open_session, random, run_ferrule, run_onnxruntime

import ferrule

BYTES = [np.uint8, np.int8]
SIGNS = list(itertools.product(BYTES, repeat=2))
MACHINES = [*((isa, 1, True) for isa in CPU_ISAS), *((isa, 3, False) for isa in CPU_ISAS[1:])]


def check(nodes, feed, weights, expected, kind, tolerance=1e-5, layout="row_major"):
    """`y` is as expected under each instruction set, and comes from a step of this kind."""
    model, feed = laid_out(nodes, feed, "y", weights, layout, 21)
    for isa, threads, vnni in MACHINES:
        (got,), kinds = run_cpu(model, feed, isa, threads, vnni=vnni)
        assert kind in kinds, kinds
        assert got.dtype == expected.dtype
        assert_close(got, expected, tolerance)


def centred(levels, zero=0):
    """`zero` is one value, or one for each index of the first axis."""
    return levels.astype(np.int64) - np.reshape(zero, (-1,) + (1,) * (levels.ndim - 1))


def convolve(x, w, **window):
    """Exact sums of small integers, from ONNX Runtime's float Conv."""
    feed = {"x": x.astype(np.float32), "w": w.astype(np.float32)}
    return run_onnxruntime(make_model([node("Conv", "x w", "y", **window)], feed, "y"), feed)[0].astype(np.int32)


def quantise(reals, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.rint(reals) + zero, limits.min, limits.max).astype(zero.dtype)


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [((), 1, 1), ((1,), 7, 17), ((2, 3), 64, 80), ((5,), 130, 33), ((9,), 2, 130), ((275,), 67, 70), ((139,), 68, 71)],
)
def test_matmul_integer(left, right, rows, depth, columns):
    a, b, a_zero = integers(left, *rows, depth), integers(right, depth, columns), integers(left)
    check([node("MatMulInteger", "a b", "y")], {"a": a}, {"b": b}, a.astype(np.int32) @ b.astype(np.int32), "int8")
    for b_zero, layout in ((integers(right, seed=1), "scrambled"), (integers(right, columns), "row_major")):
        expected = (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)
        nodes = [node("MatMulInteger", "a b a_zero b_zero", "y")]
        check(nodes, {"a": a, "a_zero": a_zero}, {"b": b, "b_zero": b_zero}, expected, "int8", layout=layout)


@pytest.mark.parametrize("level", [-128, -65, -64, 64, 65, 127])
def test_extreme_levels_do_not_saturate(level):
    a, b = np.full((7, 4096), 255, np.uint8), np.full((4096, 70), level, np.int8)
    expected = np.full((7, 70), 4096 * 255 * level, np.int32)
    check([node("MatMulInteger", "a b", "y")], {"a": a}, {"b": b}, expected, "int8")


@pytest.mark.parametrize("rows", [1, 3, 139])
@pytest.mark.parametrize("last_pair", [64, 65])
def test_weights_of_reduced_range(rows, last_pair):
    a, b = integers(np.uint8, rows, 66), integers(np.int8, 66, 71, low=-64, high=64)
    a[:, -2:], b[-2:, -1] = 255, last_pair
    check([node("MatMulInteger", "a b", "y")], {"a": a}, {"b": b}, a.astype(np.int32) @ b.astype(np.int32), "int8")


@pytest.mark.parametrize("rows", [1, 2, 7, 139])
@pytest.mark.parametrize("level", [-33, -32, 32, 33])
@pytest.mark.parametrize("depth", [64, 68])
def test_weights_that_are_added_in_fours(rows, level, depth):
    """Four products of 255 and 32 just fit in 16 bits. A few columns have such weights, and the rest smaller ones."""
    a, b = integers(np.uint8, rows, depth), integers(np.int8, depth, 71, low=-32, high=32)
    a[:, 8:16], b[8:16, ::23] = 255, level
    check([node("MatMulInteger", "a b", "y")], {"a": a}, {"b": b}, a.astype(np.int32) @ b.astype(np.int32), "int8")


CONVOLUTIONS = [
    ((2, 3, 9, 8), (5, 3, 3, 3), {"pads": [1, 2, 0, 1]}, "int8"),
    ((1, 16, 13, 12), (70, 16, 1, 1), {}, "int8"),
    ((2, 6, 9, 8), (66, 6, 3, 2), {"pads": [1, 0, 1, 1]}, "int8"),
    ((1, 3, 6, 8), (66, 3, 2, 4), {}, "int8"),
    ((1, 5, 7, 7), (17, 5, 1, 1), {"strides": [2, 2]}, "int8"),
    ((1, 3, 4, 3), (4, 3, 2, 3), {}, "int8"),
    ((2, 6, 11), (34, 3, 3), {"group": 2, "dilations": [2], "pads": [3, 1]}, "int8"),
    ((1, 12, 4, 5, 6), (6, 4, 2, 1, 3), {"group": 3, "strides": [1, 2, 2], "auto_pad": "SAME_UPPER"}, "int8"),
    ((1, 19, 8, 8), (19, 1, 3, 3), {"group": 19, "pads": [1] * 4}, "int8 depthwise"),
    ((1, 3, 8, 8), (6, 1, 3, 3), {"group": 3, "pads": [1] * 4}, "conv"),
]


def bell_shaped(spread, *shape):
    """As trained weights are. A pair passes 128 one time in 400 at a spread of 30, and one in 14 at 50."""
    return np.clip(np.random.default_rng(0).normal(0, 1, shape) * spread, -128, 127).astype(np.int8)


@pytest.mark.parametrize("rows", [1, 3, 7, 139])
@pytest.mark.parametrize("spread", [30, 40, np.linspace(20, 70, 301)], ids=["few", "many", "too many in some panels"])
def test_outlying_weights_do_not_saturate(rows, spread):
    a, b = integers(np.uint8, rows, 260, low=250, high=255), bell_shaped(spread, 260, 301)
    check([node("MatMulInteger", "a b", "y")], {"a": a}, {"b": b}, a.astype(np.int32) @ b.astype(np.int32), "int8")


@pytest.mark.parametrize(("channels", "group"), [(7, 1), (24, 1), (24, 2)])
def test_outlying_filter_weights_do_not_saturate(channels, group):
    x, w = integers(np.uint8, 1, channels, 6, 7, low=250, high=255), bell_shaped(36, 70, channels // group, 3, 3)
    nodes = [node("ConvInteger", "x w", "y", group=group)]
    check(nodes, {"x": x}, {"w": w}, convolve(x, w, group=group), "int8")


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize(("image", "filters", "window", "kind"), CONVOLUTIONS)
def test_integer_and_qlinear_conv(left, right, image, filters, window, kind):
    x, w, count = integers(left, *image), integers(right, *filters), filters[0]
    zeros = {"x_zero": integers(left, seed=2), "w_zero": integers(right, count)}
    sums = convolve(centred(x, zeros["x_zero"]), centred(w, zeros["w_zero"]), **window)
    nodes = [node("ConvInteger", "x w x_zero w_zero", "y", **window)]
    check(nodes, {"x": x}, {"w": w, **zeros}, sums, kind, layout="scrambled")
    check([node("ConvInteger", "x w", "y", **window)], {"x": x}, {"w": w}, convolve(x, w, **window), kind)

    rest = {"x_scale": scales(), "w_scale": scales(count), "y_scale": np.float32(0.3), "y_zero": left(9)}
    bias, along = integers(np.int32, count, low=-9999, high=9999), (-1,) + (1,) * (len(image) - 2)
    factor = rest["x_scale"] * rest["w_scale"] / rest["y_scale"]
    expected = quantise((sums + bias.reshape(along)).astype(np.float32) * factor.reshape(along), rest["y_zero"])
    nodes = [node("QLinearConv", "x x_scale x_zero w w_scale w_zero y_scale y_zero bias", "y", **window)]
    check(nodes, {"x": x}, {"w": w, "bias": bias, **zeros, **rest}, expected, kind)


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize(
    ("rows", "whole", "columns"), [((), (), ()), ((3,), (1,), (1,)), ((2, 7), (), (37,)), ((4,), (1,), (37,))]
)
def test_qlinear_matmul(left, right, rows, whole, columns):
    a, b = integers(left, *rows, 45), integers(right, 45, 37)
    given = {"a_scale": scales(*whole), "a_zero": integers(left, *whole), "b": b, "b_scale": scales(*columns, seed=1)}
    given |= {
        "b_zero": integers(right, *columns),
        "y_scale": scales(*whole, around=2),
        "y_zero": np.full(whole, 5, left),
    }
    sums = (a.astype(np.int32) - given["a_zero"]) @ (b.astype(np.int32) - given["b_zero"])
    factor = given["a_scale"] * given["b_scale"] / given["y_scale"]
    expected = quantise(sums.astype(np.float32) * factor, given["y_zero"])
    check([node("QLinearMatMul", ["a", *given], "y")], {"a": a}, given, expected, "int8")


@pytest.mark.parametrize(("left", "right"), SIGNS)
@pytest.mark.parametrize("ending", ["reals", "levels", "Relu", "Clip", "LeakyRelu", "residual"])
@pytest.mark.parametrize("op", ["MatMul", "Gemm", "Conv"])
def test_dequantised_product(left, right, ending, op):
    """The scales are powers of 2, so ONNX Runtime's float arithmetic is exact."""
    x_shape, w_shape, axis, attributes, y_shape = {
        "MatMul": ((2, 7, 21), (21, 35), 1, {}, (2, 7, 35)),
        "Gemm": ((7, 21), (35, 21), 0, {"transB": 1}, (7, 35)),
        "Conv": ((1, 5, 6, 7), (35, 5, 3, 3), 0, {"pads": [1] * 4}, (1, 35, 6, 7)),
    }[op]
    feed = {"x": integers(left, *x_shape)}
    weights = {"xs": np.float32(1 / 32), "xz": left(3), "w": integers(right, *w_shape), "wz": integers(right, 35)}
    weights |= {"ws": np.exp2(integers(np.int8, 35, low=-9, high=-7), dtype=np.float32), "ys": np.float32(1 / 8)}
    weights |= {
        "yz": right(100),
        "bias": integers(np.int32, 35, low=-30, high=30),
        "low": np.float32(-1.3),
        "high": np.float32(6),
    }
    nodes = [node("DequantizeLinear", "x xs xz", "xr"), node("DequantizeLinear", "w ws wz", "wr", axis=axis)]
    nodes.append(node("DequantizeLinear", "bias ys", "b"))
    nodes.append(node(op, "xr wr" if op == "MatMul" else "xr wr b", "y" if ending == "reals" else "p", **attributes))
    if ending == "residual":
        feed["r"] = np.rint(random(*y_shape) * 16) / 16
        nodes += [node("Add", "p r", "s"), node("Relu", "s", "q")]
    elif ending[0].isupper():
        slope = {"alpha": 0.25} if ending == "LeakyRelu" else {}
        nodes.append(node(ending, "p low high" if ending == "Clip" else "p", "q", **slope))
    if ending != "reals":
        nodes.append(node("QuantizeLinear", [nodes[-1].output[0], "ys", "yz"], "y"))
    check(nodes, feed, weights, run_onnxruntime(make_model(nodes, feed, "y", weights), feed)[0], "int8", 0)


@pytest.mark.parametrize("dtype", BYTES)
@pytest.mark.parametrize("precision", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_only_a_quantiser_that_divides_in_float32_is_fused(dtype, precision):
    feed = {"x": integers(np.uint8, 40, 21)}
    weights = {"xs": np.float32(1 / 32), "xz": np.uint8(120), "w": integers(np.int8, 21, 35), "ws": np.float32(1 / 256)}
    weights |= {"ys": np.float32(1 / 16), "yz": dtype(60)}
    nodes = [
        node("DequantizeLinear", "x xs xz", "xr"),
        node("DequantizeLinear", "w ws", "wr"),
        node("MatMul", "xr wr", "p"),
        node("QuantizeLinear", "p ys yz", "y", precision=np_dtype_to_tensor_dtype(np.dtype(precision))),
    ]
    quotients = centred(feed["x"], 120) @ weights["w"] / 32 / 256 * 16
    expected = quantise(quotients.astype(precision).astype(np.float64), weights["yz"])
    is_fused = precision is np.float32
    assert np.array_equal(expected, quantise(quotients, weights["yz"])) == is_fused
    session = open_session(make_model(nodes, feed, "y", weights, opset=23), require_full=True)
    assert_close(session.run(None, feed), [expected], 0)
    assert [step["kind"] for step in session.trace(feed)] == ["int8"] + ([] if is_fused else ["elementwise"])


def residual_block(op, own, other, last):
    """A product up to its dequantised result `a`, and a dequantised input `b`. The scales are powers of 2."""
    x_shape, w_shape, axis, y_shape = {
        "MatMul": ((2, 70, 21), (21, 83), 1, (2, 70, 83)),
        "Conv": ((1, 5, 13, 11), (83, 5, 1, 1), 0, (1, 83, 13, 11)),
    }[op]
    feed = {"x": integers(np.uint8, *x_shape), "r": integers(other, *y_shape)}
    weights = {"xs": np.float32(1 / 32), "xz": np.uint8(120), "w": integers(np.int8, *w_shape)}
    weights |= {"ws": np.full(83, 1 / 256, np.float32), "ps": np.float32(1 / 32), "pz": own(101), "pz2": own(97)}
    weights |= {"rs": np.float32(1 / 64), "rz": other(7), "ys": np.float32(1 / 16), "yz": last(33)}
    weights |= {"low": np.float32(-1.3), "high": np.float32(2)}
    nodes = [
        node("DequantizeLinear", "r rs rz", "b"),
        node("DequantizeLinear", "x xs xz", "xr"),
        node("DequantizeLinear", "w ws", "wr", axis=axis),
        node(op, "xr wr", "p"),
        node("QuantizeLinear", "p ps pz", "levels"),
        node("DequantizeLinear", "levels ps pz2", "a"),
    ]
    return nodes, feed, weights


def check_exactly(nodes, feed, weights, outputs, kinds=None):
    expected = ReferenceEvaluator(make_model(nodes, feed, outputs, weights)).run(None, feed)
    for layout in "row_major", "gaps":
        model, stored = laid_out(nodes, feed, outputs, weights, layout, 21)
        for isa, threads, vnni in MACHINES:
            got, used = run_cpu(model, stored, isa, threads, vnni=vnni)
            assert kinds is None or used == kinds
            assert_close(got, expected, 0)


@pytest.mark.parametrize(("own", "other", "last"), list(itertools.product(BYTES, repeat=3)))
@pytest.mark.parametrize(("op", "operands"), [("MatMul", "a b"), ("Conv", "b a")])
@pytest.mark.parametrize("clamp", [None, "Relu", "Clip"])
def test_a_quantised_residual_is_added_in_the_product(own, other, last, op, operands, clamp):
    nodes, feed, weights = residual_block(op, own, other, last)
    nodes.append(node("Add", operands, "s"))
    if clamp:
        nodes.append(node(clamp, "s low high" if clamp == "Clip" else "s", "t"))
    nodes.append(node("QuantizeLinear", "t ys yz" if clamp else "s ys yz", "y"))
    check_exactly(nodes, feed, weights, "y", ["int8"])


@pytest.mark.parametrize("case", ["levels", "a", "b", "s", "broadcast", "twice", "Sub", "Abs", "later"])
def test_near_misses_of_a_quantised_residual(case):
    nodes, feed, weights = residual_block("Conv", np.int8, np.int8, np.uint8)
    if case == "broadcast":
        feed["r"] = feed["r"][:, :, :1].copy()
    if case == "later":
        nodes += [node("Neg", "b", "n"), node("QuantizeLinear", "n rs rz", "nq")]
        nodes.append(node("DequantizeLinear", "nq rs rz", "c"))
    nodes.append(node("Sub" if case == "Sub" else "Add", {"twice": "a a", "later": "a c"}.get(case, "a b"), "s"))
    nodes += [node("Abs" if case == "Abs" else "Relu", "s", "t"), node("QuantizeLinear", "t ys yz", "y")]
    check_exactly(nodes, feed, weights, f"y {case}" if case in ("levels", "a", "b", "s") else "y")


@pytest.mark.parametrize("columns", [(), (70,)])
def test_dynamic_quantisation(columns):
    nodes = [
        node("DynamicQuantizeLinear", "x", "levels scale zero"),
        node("MatMulInteger", "levels w zero", "sums"),
        node("Cast", "sums", "reals", to=1),
        node("Mul", "scale w_scale", "factor"),
        node("Mul", "reals factor", "scaled"),
        node("Add", "bias scaled", "shifted"),
        node("Tanh", "shifted", "y"),
    ]
    feed = {"x": random(2, 9, 43)}
    weights = {"w": integers(np.int8, 43, 70), "w_scale": scales(*columns, around=0.002), "bias": random(70)}
    check(nodes, feed, weights, run_onnxruntime(make_model(nodes, feed, "y", weights), feed)[0], "int8")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("zeros", [None, "packed", "floats"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "block"),
    [(1, 96, 80, 32), (2, 70, 17, 16), (3, 5, 1, 16), (4, 700, 33, 512), (266, 300, 70, 128), (300, 48, 20, 16)],
)
def test_matmul_nbits(bits, zeros, rows, depth, columns, block):
    blocks, top = -(-depth // block), 2**bits - 1
    levels, zero = (integers(np.uint8, columns, blocks, *last, high=top) for last in ([block], []))
    zero = {None: np.full_like(zero, 2 ** (bits - 1)), "packed": zero, "floats": zero + np.float32(0.25)}[zeros]
    weights = {"b": packed(levels, bits), "scales": random(columns, blocks) / top, "bias": random(columns)}
    if zeros:
        weights["zeros"] = packed(zero, bits) if zeros == "packed" else zero
    matrix = (levels - zero[..., None].astype(np.float64)) * weights["scales"][..., None]
    feed = {"a": random(rows, depth), "residual": random(rows, columns, seed=1)}
    expected = np.maximum(feed["a"] @ matrix.reshape(columns, -1)[:, :depth].T + weights["bias"], 0) + feed["residual"]
    layout = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    nodes = [
        node("MatMulNBits", ["a", "b", "scales", "zeros" * bool(zeros), "", "bias"], "p", domain=MICROSOFT, **layout),
        node("Relu", "p", "q"),
        node("Add", "q residual", "y"),
    ]
    check(nodes, feed, weights, expected.astype(np.float32), "low-bit dense")


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("rows", [1, 3, 50])
def test_a_weight_at_its_zero_point_is_exactly_zero(isa, rows):
    zero = integers(np.uint8, 40, 1, high=15)
    levels = np.repeat(zero[..., None], 32, axis=-1)
    weights = {"b": packed(levels, 4), "scales": random(40, 1), "zeros": packed(zero, 4)}
    product = node("MatMulNBits", "a b scales zeros", "y", domain=MICROSOFT, K=32, N=40, bits=4, block_size=32)
    feed = {"a": random(rows, 32)}
    session = open_session(make_model([product], feed, "y", weights), backends=["cpu"], cpu_isa=isa)
    np.testing.assert_array_equal(session.run(None, feed)[0], np.zeros((rows, 40)))


@pytest.mark.parametrize("dtype", [*BYTES, ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("parameters", "attributes", "kind"),
    [
        ((), {}, "low-bit dense"),
        ((37,), {"axis": -1}, "low-bit dense"),
        ((5, 37), {"axis": 0, "block_size": 32}, "low-bit dense"),
        ((150,), {"axis": 0}, "dense"),
        ((7, 37), {"axis": 0, "block_size": 24}, "dense"),
        ((150, 3), {"axis": 1, "block_size": 16}, "dense"),
    ],
)
def test_dequantised_weights(dtype, has_zeros, parameters, attributes, kind):
    limits = ml_dtypes.iinfo(dtype)
    levels, zeros = (integers(np.int32, *shape, low=limits.min, high=limits.max) for shape in ((150, 37), parameters))
    weights = {"w": levels.astype(dtype), "scale": scales(*parameters)} | (
        {"zero": zeros.astype(dtype)} if has_zeros else {}
    )
    nodes = [node("DequantizeLinear", list(weights), "reals", **attributes), node("MatMul", "x reals", "y")]
    for rows in (1, 9):
        feed = {"x": random(rows, 150)}
        check(nodes, feed, weights, run_onnxruntime(make_model(nodes, feed, "y", weights), feed)[0], kind)


@pytest.mark.parametrize(("dtype", "bytes_each"), [(np.int8, 1), (ml_dtypes.int4, 0.5)])
def test_dequantised_weights_stay_small(dtype, bytes_each):
    weights = {"w": integers(np.int8, 512, 256, low=-8, high=7).astype(dtype), "scale": scales(256)}
    nodes, feed = [node("DequantizeLinear", "w scale", "reals"), node("MatMul", "x reals", "y")], {"x": random(2, 512)}
    session = open_session(make_model(nodes, feed, "y", weights))
    session.run(None, feed)
    assert bytes_each <= session.stats()["prepared_bytes"] / (512 * 256) < 1.2 * bytes_each


@pytest.mark.parametrize("name", ["x_scale", "x_zero", "w_scale", "w_zero", "y_scale", "y_zero", "bias"])
@pytest.mark.parametrize("length", [0, 3])
@pytest.mark.parametrize(("filters", "groups"), [((8, 8, 1, 1), 1), ((8, 1, 3, 3), 8), ((1, 8, 1, 1), 1)])
def test_parameters_of_the_wrong_length_are_refused(name, length, filters, groups):
    given = {"x_scale": scales(), "x_zero": np.uint8(1), "w": integers(np.int8, *filters), "w_scale": scales()}
    given |= {"w_zero": np.int8(1), "y_scale": scales(), "y_zero": np.uint8(1), "bias": integers(np.int32, filters[0])}
    given[name] = np.resize(given[name], length)
    nodes = [node("QLinearConv", ["x", *given], "y", group=groups)]
    with pytest.raises(ferrule.Error):
        run_ferrule(make_model(nodes, {"x": (np.uint8, None)}, "y", given), {"x": integers(np.uint8, 1, 8, 3, 3)})
