"""Quantised operators against ONNX Runtime and exact integers, alone and as its quantisers leave them in a model."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
from single_op import MICROSOFT, check, check_refused, f32, i32, i64, integers, run_everywhere, scales, single_model
from small_models import convolutional_model, operators_of, transformer_model
from support import (
    CPU_ISAS,
    assert_close,
    make_model,
    node,
    open_session,
    random,
    relative_error,
    run_ferrule,
    run_onnxruntime,
)

BYTES = [np.uint8, np.int8]
PAIRS = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]


def operand(dtype, *shape, parameters=(), seed=0):
    """Levels, scale and zero point."""
    middle = 128 * (dtype == np.uint8)
    zero_point = integers(dtype, *parameters, low=middle - 20, high=middle + 20, seed=seed)
    return [integers(dtype, *shape, seed=seed), scales(*parameters, seed=seed), zero_point]


def result(dtype, scale):
    return [np.float32(scale), dtype(100 * (dtype == np.uint8) - 3 * (dtype == np.int8))]


@pytest.mark.parametrize("dtype", [*BYTES, np.int16, np.uint16])
@pytest.mark.parametrize(
    ("parameters", "attributes"),
    [((), {}), ((1,), {}), ((10,), {"axis": 1}), ((7,), {"axis": -1}), ((3, 3, 7), {"block_size": 4})],
)
def test_quantise_and_dequantise(dtype, parameters, attributes):
    scale, zero_point = scales(*parameters), integers(dtype, *parameters, low=0, high=100)
    check("QuantizeLinear", [2 * random(3, 10, 7), scale, zero_point], opset=21, **attributes)
    check("DequantizeLinear", [integers(dtype, 3, 10, 7), scale, zero_point], opset=21, tolerance=0, **attributes)


def test_quantise_breaks_ties_as_float32_division_does():
    scale = np.float32(0.1)
    ties = (np.arange(-130, 130, dtype=np.float32) + 0.5) * scale
    x = np.concatenate([ties, np.nextafter(ties, f32(99)), np.nextafter(ties, f32(-99)), f32(np.inf, -np.inf, 1e30)])
    check("QuantizeLinear", [x, scale, np.int8(1)])
    check("QuantizeLinear", [x, scale], domain=MICROSOFT)


def test_dequantise_int32_and_float16():
    check("DequantizeLinear", [integers(np.int32, 40), scales(40)], axis=0, tolerance=0)
    check("DequantizeLinear", [integers(np.int8, 40), np.float16(0.013), np.int8(3)], tolerance=0)


@pytest.mark.parametrize("x", [random(9, 11), np.abs(random(9)), -np.abs(random(9)), np.zeros(5, np.float32)])
def test_dynamic_quantise(x):
    check("DynamicQuantizeLinear", [x], outputs=3, tolerance=0)


@pytest.mark.parametrize(("left", "right"), list(itertools.product(BYTES, repeat=2)))
def test_matmul_integer_is_exact(left, right):
    cases = [
        ((5, 70), (70, 19), (), ()),
        ((2, 5, 70), (70, 19), (), (19,)),
        ((2, 5, 9), (2, 9, 4), (2, 5, 1), (2, 1, 4)),
    ]
    for a_shape, b_shape, a_parameters, b_parameters in [*cases, ((9,), (9, 4), (), (4,)), ((5, 9), (9, 4), (5,), ())]:
        a, _, a_zero = operand(left, *a_shape, parameters=a_parameters)
        b, _, b_zero = operand(right, *b_shape, parameters=b_parameters, seed=1)
        by_row = a_zero[:, None] if a_zero.ndim == 1 else a_zero
        check("MatMulInteger", [a, b, a_zero, b_zero], [(a.astype(np.int32) - by_row) @ (b.astype(np.int32) - b_zero)])


@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize("per_channel", [False, True])
def test_qlinear_products(left, right, per_channel):
    b = operand(right, 70, 19, parameters=(19,) * per_channel, seed=1)
    check("QLinearMatMul", [*operand(left, 2, 33, 70), *b, *result(left, 0.4)], opset=20)
    geometry = {"group": 2, "pads": [1, 2, 0, 1], "strides": [2, 1]}
    x, (w, w_scale, _) = operand(left, 2, 6, 9, 9), operand(right, 8, 3, 3, 3, parameters=(8,) * per_channel)
    w_zero = np.full(w_scale.shape, 120 * (right == np.uint8), right)
    rest = [w, w_scale, w_zero, *result(left, 0.3), integers(np.int32, 8, low=-5000, high=5000)]
    check("QLinearConv", [*x, *rest], **geometry)
    check("QLinearConv", [x[0].transpose(0, 2, 3, 1), *x[1:], *rest], domain=MICROSOFT, channels_last=1, **geometry)


def test_conv_integer_pads_with_the_zero_point():
    x, w, w_zero = integers(np.uint8, 1, 3, 7), integers(np.int8, 4, 3, 3), integers(np.int8, 4)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x.astype(np.int32) - 77, [(0, 0), (0, 0), (2, 1)]), 3, 2)
    expected = np.einsum("ncpk,fck->nfp", windows, w.astype(np.int32) - w_zero[:, None, None])
    check("ConvInteger", [x, w, np.uint8(77), w_zero], [expected], pads=[2, 1])


@pytest.mark.parametrize("right", BYTES)
@pytest.mark.parametrize("parameters", [(), (12,)])
def test_products_to_float(right, parameters):
    (a, a_scale, a_zero), (b, b_scale, b_zero) = (
        operand(np.uint8, 2, 5, 40),
        operand(right, 40, 12, parameters=parameters),
    )
    check("DynamicQuantizeMatMul", [random(2, 5, 40), b, b_scale, b_zero, random(12)], domain=MICROSOFT)
    check("MatMulIntegerToFloat", [a, b, a_scale, b_scale, a_zero, b_zero, random(12)], domain=MICROSOFT)
    gemm = [a[0], a_scale, a_zero, b.T, b_scale, b_zero, integers(np.int32, 12, low=-999, high=999)]
    check("QGemm", gemm, domain=MICROSOFT, transB=1, alpha=0.5)
    check("QGemm", [*gemm, *result(np.uint8, 0.3)], domain=MICROSOFT, transB=1)
    attention = [a, b, random(12), a_scale / 30, b_scale, i32(5, 3), a_zero, b_zero, random(2, 2, 2, 3, 2)]
    check("QAttention", attention, domain=MICROSOFT, num_heads=2, unidirectional=1, outputs=2)


def test_dynamic_lstm_is_the_lstm_of_its_weights():
    x, bias = random(5, 2, 6), random(2, 32)
    w, r = (operand(np.int8, 2, rows, 16, parameters=(2, 16)) for rows in (6, 4))
    real = [
        ((levels - zero[:, None].astype(np.float32)) * scale[:, None]).swapaxes(1, 2) for levels, scale, zero in (w, r)
    ]
    keywords = {"direction": "bidirectional", "hidden_size": 4, "outputs": 3}
    expected = run_onnxruntime(*single_model("LSTM", [x, *real, bias], **keywords))
    check(
        "DynamicQuantizeLSTM",
        [x, w[0], r[0], bias, *[None] * 4, *w[1:], *r[1:]],
        expected,
        domain=MICROSOFT,
        **keywords,
    )


def test_a_large_dynamic_lstm_is_more_accurate_than_in_onnxruntime():
    w, r = (operand(np.int8, 1, 128, 512, parameters=(1, 512)) for _ in range(2))
    w, r = ((levels, scale / 20, zero * 0) for levels, scale, zero in (w, r))
    x, real = random(20, 1, 128), [(levels * scale[:, None]).swapaxes(1, 2) for levels, scale, _ in (w, r)]
    [exact] = run_onnxruntime(*single_model("LSTM", [x, *real], hidden_size=128))
    inputs = [x, w[0], r[0], *[None] * 5, *w[1:], *r[1:]]
    [theirs] = run_onnxruntime(*single_model("DynamicQuantizeLSTM", inputs, True, domain=MICROSOFT, hidden_size=128))
    for [got] in run_everywhere("DynamicQuantizeLSTM", inputs, domain=MICROSOFT, hidden_size=128):
        assert np.linalg.norm(got - exact) < np.linalg.norm(theirs - exact) / 20


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_global_average_of_planes_of_bytes(dtype):
    x, scale, zero = integers(dtype, 2, 9, 47, 45), scales(9), np.full(9, 7, dtype)
    nodes = [node("DequantizeLinear", "x scale zero", "real"), node("GlobalAveragePool", "real", "y")]
    session = open_session(make_model(nodes, {"x": x}, "y", {"scale": scale, "zero": zero}))
    assert [step["kind"] for step in session.trace({"x": x})] == ["int8 average"]
    assert_close(session.run(None, {"x": x}), [((x - 7.0).mean((2, 3)) * scale)[..., None, None].astype("f")], 1e-6)


def run_on_bytes(nodes, feed, weights):
    """Yields the result and the kinds of its steps, for each instruction set."""
    model = make_model(nodes, feed, "y", weights)
    for isa in CPU_ISAS:
        session = open_session(model, cpu_isa=isa, threads=2)
        yield session.run(None, feed)[0], [step["kind"] for step in session.trace(feed)]


def every_level(dtype):
    return np.arange(256).astype(dtype)


def rounded_to(dtype, real, scale, zero):
    return np.clip(np.rint(real / scale) + float(zero), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@pytest.mark.parametrize("op", ["Add", "Mul"])
@pytest.mark.parametrize("types", [(np.uint8, np.uint8, np.uint8), (np.int8, np.uint8, np.int8)])
@pytest.mark.parametrize(
    "steps", [(0.02, 0.03, 0.04), (0.0173, 0.0291, 0.0419), (0.25, 0.5, 1.5), (0.1, 0.3, 0.002), (1, 1, 1e-5)]
)
def test_arithmetic_on_every_pair_of_bytes_is_the_formula(op, types, steps):
    a, b = (np.resize(each, 65536 + 37) for each in np.meshgrid(every_level(types[0]), every_level(types[1])))
    steps, zeros = f32(*steps), [dtype(zero) for dtype, zero in zip(types, (100, 131, 17), strict=True)]
    weights = {f"s{i}": step for i, step in enumerate(steps)} | {f"z{i}": zero for i, zero in enumerate(zeros)}
    nodes = [node("DequantizeLinear", "a s0 z0", "u"), node("DequantizeLinear", "b s1 z1", "v")]
    nodes += [node(op, "u v", "w"), node("QuantizeLinear", "w s2 z2", "y")]
    u, v = ((x.astype(np.float32) - np.float32(zeros[i])) * steps[i] for i, x in enumerate((a, b)))
    for got, kinds in run_on_bytes(nodes, {"a": a, "b": b}, weights):
        assert np.array_equal(got, rounded_to(types[2], u + v if op == "Add" else u * v, steps[2], zeros[2]))
        assert (kinds == ["int8 arithmetic"]) == (steps[2] > 1e-3)  # the last has results too large for that step


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_function_of_bytes_is_a_table(dtype):
    x = np.resize(every_level(dtype), (3, 67, 83))
    weights = {"s": np.float32(0.03), "z": dtype(90), "c": np.float32(0.7), "t": np.float32(0.004), "u": np.uint8(9)}
    nodes = [node("DequantizeLinear", "x s z", "a"), node("Mul", "a c", "b"), node("Sigmoid", "b", "d")]
    real = 1 / (1 + np.exp(-(x - 90.0) * 0.03 * 0.7))
    for got, kinds in run_on_bytes([*nodes, node("QuantizeLinear", "d t u", "y")], {"x": x}, weights):
        assert kinds == ["int8 table"]
        assert np.array_equal(got, rounded_to(np.uint8, real, 0.004, 9))


def check_levels(op, inputs, **attributes):
    """ONNX Runtime orders these operators' float arithmetic in its own ways, so a near tie may round the other way."""
    (expected,) = run_onnxruntime(*single_model(op, inputs, True, domain=MICROSOFT, **attributes))
    for (got,) in run_everywhere(op, inputs, domain=MICROSOFT, **attributes):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        differences = np.abs(got.astype(int) - expected)
        assert differences.max() <= 1
        assert differences.mean() < 0.01


@pytest.mark.parametrize("dtype", BYTES)
def test_qlinear_family(dtype):
    x, other, y = operand(dtype, 2, 5, 6, 7), operand(dtype, 2, 5, 6, 7, seed=1), result(dtype, 0.031)
    for op in ("QLinearAdd", "QLinearMul"):
        check_levels(op, [*x, *other, *y])
        check_levels(op, [*x, *operand(dtype, 6, 1, seed=2), *y])
    check_levels("QLinearSigmoid", [*x, *result(dtype, 0.007)])
    check_levels("QLinearLeakyRelu", [*x, *y], alpha=0.2)
    check_levels("QLinearConcat", [*y, *x, *other], axis=-2)
    check_levels("QLinearWhere", [random(2, 5, 6, 7) > 0, *x, *other, *y])
    for last in (0, 1):
        check_levels("QLinearAveragePool", [*x, *y], kernel_shape=[3, 2], pads=[1, 0, 1, 1], channels_last=last)
        check_levels("QLinearGlobalAveragePool", [*x, *y], channels_last=last)
    check_levels("NhwcMaxPool", x[:1], kernel_shape=[2, 3], strides=[2, 1])


@pytest.mark.parametrize("version", [12, 13])
def test_qlinear_softmax(version):
    model, feed = single_model(
        "QLinearSoftmax", [*operand(np.uint8, 8, 3, 4), np.float32(1 / 256), np.uint8(0)], domain=MICROSOFT, axis=1
    )
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", version))
    (expected,) = run_onnxruntime(model, feed)
    for backend in ("reference", "cpu"):
        assert np.abs(run_ferrule(model, feed, backends=[backend])[0].astype(int) - expected).max() <= 1


def unpack(packed, bits):
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (packed[..., None] >> shifts & (2**bits - 1)).reshape(*packed.shape[:-1], -1).astype(np.float64)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("k", "n", "block"), [(64, 70, 32), (41, 5, 16)])
def test_matmul_nbits(bits, k, n, block):
    blocks = -(-k // block)
    a, b, scale, bias = random(2, 3, k), integers(np.uint8, n, blocks, block * bits // 8), scales(n, blocks), random(n)
    packed = integers(np.uint8, n, -(-blocks * bits // 8))
    keywords = {"domain": MICROSOFT, "K": k, "N": n, "bits": bits, "block_size": block}
    zero_points = [(None, np.full((n, blocks), 2 ** (bits - 1))), (packed, unpack(packed, bits)[:, :blocks])]
    for given, zero in [*zero_points, (random(n, blocks),) * 2]:
        w = ((unpack(b, bits) - zero[..., None]) * scale[..., None]).reshape(n, -1)[:, :k]
        check("MatMulNBits", [a, b, scale, given, None, bias], [a @ w.T + bias], **keywords)
    if bits == 4:
        check("MatMulNBits", [a, b, scale.ravel(), packed.ravel()], **keywords)
        check("MatMulNBits", [a.astype(np.float16), b, scale.astype(np.float16)], tolerance=1e-3, **keywords)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_block_quantized_bytes(bits):
    table, scale, indices = integers(np.uint8, 6, 48 * bits // 8), scales(6, 3), i64([5, 0], [-2, 0])
    for zero_points in (None, integers(np.uint8, 6, -(-3 * bits // 8))):
        check("GatherBlockQuantized", [table, indices, scale, zero_points], domain=MICROSOFT, bits=bits, block_size=16)


def test_gather_block_quantized_int4():
    levels, zero, scale = (
        integers(np.int8, 20, 5, low=-8, high=7),
        integers(np.int8, 2, 5, low=-8, high=7),
        scales(2, 5),
    )
    real = (levels - zero.repeat(16, 0)[:20]) * scale.repeat(16, 0)[:20]
    inputs = [levels.astype(ml_dtypes.int4), i32(4, 1), scale, zero.astype(ml_dtypes.int4)]
    check(
        "GatherBlockQuantized",
        inputs,
        [real[:, [4, 1]]],
        domain=MICROSOFT,
        block_size=16,
        gather_axis=1,
        quantize_axis=0,
    )


def test_bad_parameters_are_named():
    check_refused("QuantizeLinear", [random(2, 3), scales(2)], r"scale has shape \[2\]")
    check_refused(
        "MatMulInteger", [integers(np.uint8, 2, 3), integers(np.int8, 3, 4), None, integers(np.int8, 3)], "column"
    )
    nbits = [random(1, 32), integers(np.uint8, 2, 2, 8), scales(4)]
    keywords = {"domain": MICROSOFT, "K": 32, "N": 2, "block_size": 16}
    check_refused("MatMulNBits", nbits, "bits", bits=3, **keywords)
    check_refused("MatMulNBits", [*nbits[:2], scales(3)], r"needs \[2, 2\]", **keywords)
    check_refused("MatMulNBits", [*nbits, None, np.full(32, 2, np.int32)], "g_idx", **keywords)


def assert_as_accurate_as_onnxruntime(original, quantised, feed, operators):
    assert operators <= operators_of(quantised)
    exact, theirs = (run_onnxruntime(model, feed)[0] for model in (original, quantised))
    loss = relative_error(theirs, exact)
    for backend in ("reference", "cpu"):
        (ours,) = run_ferrule(quantised, feed, backends=[backend])
        assert relative_error(ours, exact) <= 1.2 * loss
        assert relative_error(ours, theirs) <= loss / 2


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("form", "activations", "operators"),
    [
        ("QDQ", "QInt8", {"QuantizeLinear", "Conv"}),
        ("QOperator", "QUInt8", {"QLinearConv", "QLinearAdd", "QLinearConcat", "QGemm"}),
    ],
)
def test_statically_quantised_model(form, activations, operators, per_channel, tmp_path):
    from onnxruntime import quantization

    class Samples(quantization.CalibrationDataReader):
        feeds = iter([convolutional_model(seed)[1] for seed in range(3)])

        def get_next(self):
            return next(self.feeds, None)

    (model, feed), path = convolutional_model(), tmp_path / "quantised.onnx"
    types = {"activation_type": quantization.QuantType[activations], "weight_type": quantization.QuantType.QInt8}
    quantization.quantize_static(
        convolutional_model()[0], path, Samples(), quantization.QuantFormat[form], per_channel=per_channel, **types
    )
    assert_as_accurate_as_onnxruntime(model, onnx.load(path), feed, operators)


@pytest.mark.parametrize(
    ("build", "weights", "op"),
    [(transformer_model, "QInt8", "MatMulInteger"), (convolutional_model, "QUInt8", "ConvInteger")],
)
def test_dynamically_quantised_model(build, weights, op, tmp_path):
    from onnxruntime import quantization

    (model, feed), path = build(), tmp_path / "quantised.onnx"
    quantization.quantize_dynamic(build()[0], path, weight_type=quantization.QuantType[weights])
    assert_as_accurate_as_onnxruntime(model, onnx.load(path), feed, {op, "DynamicQuantizeLinear"})


@pytest.mark.parametrize(
    ("form", "operators"), [("QOperator", {"MatMulNBits", "GatherBlockQuantized"}), ("QDQ", {"DequantizeLinear"})]
)
@pytest.mark.parametrize("symmetric", [False, True])
def test_model_with_four_bit_weights(form, operators, symmetric):
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model, feed = transformer_model()
    quantiser = MatMulNBitsQuantizer(
        transformer_model()[0],
        block_size=16,
        is_symmetric=symmetric,
        quant_format=QuantFormat[form],
        op_types_to_quantize=("MatMul", "Gather") if form == "QOperator" else ("MatMul",),
    )
    quantiser.process()
    assert_as_accurate_as_onnxruntime(model, quantiser.model.model, feed, operators)
