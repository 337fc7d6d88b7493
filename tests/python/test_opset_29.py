"""What opsets 27 to 29 added, beyond what ONNX's own cases try."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_dequantize_packed import GGUF_BLOCK_SIZES, GGUF_FORMATS
from onnx_cases import with_constant_inputs
from support import assert_close, make_model, node, open_session, random, run_ferrule, run_whole
from test_operators import evaluate, floats, ints, one_node

import ferrule


def results(op, *inputs, **attributes):
    """Yields the output on `reference` and on `cpu`, with the later inputs fed and constant."""
    model, feed = one_node(op, inputs, opset=29, **attributes)
    for form, values in (model, list(feed.values())), with_constant_inputs(model, list(feed.values())):
        for backends in ["reference"], ["cpu", "reference"]:
            yield run_ferrule(form, dict(zip(feed, values, strict=False)), backends=backends)[0]


def by_onnx(op, *inputs, **attributes):
    model, feed = one_node(op, inputs, opset=29, **attributes)
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feed)[0]


def assert_as_onnx(op, *inputs, tolerance=1e-5, **attributes):
    expected = by_onnx(op, *inputs, **attributes)
    for got in results(op, *inputs, **attributes):
        assert got.dtype == expected.dtype
        assert_close(got, expected, tolerance)


def random_bytes(*shape, below=256):
    return np.random.default_rng(shape).integers(0, below, shape).astype(np.uint8)


@pytest.mark.parametrize(("op", "function"), [("Expm1", np.expm1), ("Log1p", np.log1p)])
def test_expm1_and_log1p_are_accurate_element_by_element(op, function):
    sizes = np.geomspace(1e-37, 1e38, 600)
    x = np.concatenate([sizes, -sizes, np.linspace(-1, 88.7, 300), [0, -0.0, np.inf, -np.inf, np.nan]]).astype("f")
    with np.errstate(all="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    for got in results(op, x):
        np.testing.assert_allclose(got, expected, 2e-6)
        np.testing.assert_array_equal(np.signbit(got[x == 0]), [False, True])


@pytest.mark.parametrize(
    ("op", "attributes"), [("GeGLU", {}), ("GeGLU", {"approximate": "tanh"}), ("SwiGLU", {"alpha": 1.7})]
)
def test_gated_activations_run_on_cpu(op, attributes):
    inputs = [3 * random(4, 33), random(4, 33, seed=1)]
    got = run_whole("cpu", *one_node(op, inputs, opset=29, **attributes))
    assert_close(got, [by_onnx(op, *inputs, **attributes)])


def test_log_cum_sum_exp_neither_overflows_nor_loses_infinities():
    x = np.array([[-np.inf, -np.inf, 1e4, 1e4, -1e4], [0, np.inf, np.inf, -np.inf, 1], [1, np.inf, np.nan, 0, np.inf]])
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(x, 1)
    np.testing.assert_allclose(evaluate("LogCumSumExp", x, opset=29, axis=-1), expected, 1e-15)
    np.testing.assert_allclose(evaluate("LogCumSumExp", x.T, opset=29), expected.T, 1e-15)


def test_reduce_log_sum_exp_keeps_a_tiny_term():
    got = evaluate("ReduceLogSumExp", np.array([-50.0, 0, -50]), keepdims=0)
    np.testing.assert_allclose(got, 2 * np.exp(-50.0), 1e-14)


# ---- Gemm and GroupedMatMul ----


@pytest.mark.parametrize("lead", [(), (4,), (2, 4), (2, 0, 4), (2, 3, 1)])
@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_gemm_of_any_rank(lead, trans_a, trans_b):
    a, b = random(*lead, 5), random(5, 3)
    a = a.swapaxes(-1, -2).copy() if trans_a and lead else a
    b = b.T.copy() if trans_b else b
    for c, factors in [(None, {}), (random(3), {}), (random(*lead, 1), {"alpha": 0.5, "beta": -2.0})]:
        assert_as_onnx("Gemm", a, b, c, transA=trans_a, transB=trans_b, **factors)


def test_gemm_of_other_types():
    a, b, c = ints(2**40, 3, -5).reshape(1, 1, 3), ints(2**20, 7, 1, 2, 3, 4).reshape(3, 2), ints(1, -1)
    for got in results("Gemm", a, b, c):
        assert_close(got, a @ b + c)
    assert_as_onnx("Gemm", a % 100, b, c, alpha=0.5, beta=2.0)
    # The product alone is too large for float16.
    a, b = np.full((1, 1, 4), 200, np.float16), np.full((4, 1), 200, np.float16)
    for got in results("Gemm", a, b, alpha=0.25):
        assert (got.dtype, got.tolist()) == (np.float16, [[[40000]]])


def test_gemm_with_beta_zero_does_not_read_its_term():
    assert_as_onnx("Gemm", random(2, 2, 3), random(3, 2), floats(np.nan, np.inf), beta=0.0)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(
    "shapes", [[(2, 3), (3,)], [(2, 3), (1, 3, 4)], [(2, 3), (3, 4), (5, 2, 4)], [(2, 3), (3, 1), (4,)]]
)
def test_gemm_refuses_shapes_that_only_matmul_and_add_would_take(shapes, constant):
    inputs = [random(*shape) for shape in shapes]
    model, feed = one_node("Gemm", inputs, opset=29)
    if constant:
        model, feed = with_constant_inputs(model, inputs)[0], {"x0": inputs[0]}
    with pytest.raises((ferrule.InvalidArgumentError, ferrule.InvalidModelError), match="Gemm"):
        run_ferrule(model, feed)


def test_a_linear_layer_of_opset_29_is_one_step_on_cpu():
    nodes = [node("Gemm", "x w b", "h", transB=1), node("Relu", "h", "y")]
    x, weights = random(2, 7, 64), {"w": random(48, 64), "b": random(48)}
    session = open_session(make_model(nodes, {"x": x}, "y", weights, opset=29), backends=["cpu"])
    assert_close(session.run(None, {"x": x}), [np.maximum(x @ weights["w"].T + weights["b"], 0)])
    assert len(session.trace({"x": x})) == 1


@pytest.mark.parametrize("trans_b", [0, 1])
def test_grouped_matmul(trans_b):
    x, w, bias, groups = random(9, 70), random(5, 70, 37), random(5, 37), random_bytes(9, 3, below=4).astype(np.int32)
    expected = np.einsum("mk,mskn->msn", x.astype(np.float64), w[groups]) + bias[groups]
    for got in results("GroupedMatMul", x, w.swapaxes(1, 2).copy() if trans_b else w, groups, bias, transB=trans_b):
        assert_close(got, expected)


@pytest.mark.parametrize("index", [-1, 2])
def test_grouped_matmul_refuses_a_group_that_it_lacks(index):
    with pytest.raises(ferrule.InvalidArgumentError, match=f"index {index} is not one of 2 groups"):
        evaluate("GroupedMatMul", random(1, 3), random(2, 3, 4), ints(index)[None], opset=29)


# ---- Packing ----

PACKINGS = [{"bits": bits} for bits in range(1, 9)]
PACKINGS += [{"radix": radix, "group_size": size} for radix, size in [(3, 5), (5, 1), (2, 62), (3, 39), (256, 7)]]


@pytest.mark.parametrize("packing", PACKINGS, ids=str)
@pytest.mark.parametrize("word", [TensorProto.UINT8, TensorProto.UINT32])
def test_pack_and_unpack(packing, word):
    codes = random_bytes(2, 131, 3, below=packing.get("radix") or 2 ** packing["bits"])
    packed = by_onnx("Pack", codes, axis=1, output_type=word, **packing)
    assert_close(evaluate("Pack", codes, opset=29, axis=1, output_type=word, **packing), packed)
    assert_close(evaluate("Unpack", packed, np.int64(131), opset=29, axis=-2, **packing), codes)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Pack", [np.uint8([8])], {"bits": 3}, "the code 8 is not below 8"),
        ("Pack", [np.uint8([1])], {}, "either 'bits', or both"),
        ("Pack", [np.uint8([1])], {"bits": 3, "radix": 3, "group_size": 1}, "either 'bits', or both"),
        ("Pack", [np.uint8([1])], {"radix": 1, "group_size": 1}, "'radix' is 1"),
        ("Pack", [np.uint8([1])], {"radix": 2, "group_size": 63}, "'group_size' is 63"),
        ("Pack", [np.uint8([1])], {"radix": 2, "group_size": 0}, "'group_size' is 0"),
        ("Unpack", [np.uint8([243]), np.int64(5)], {"radix": 3, "group_size": 5}, "243 is not below 243"),
        ("Unpack", [np.uint8([0]), np.int64(3)], {"bits": 3}, "3 codes take 2 words, but axis 0 has 1"),
        ("Unpack", [np.uint8([0]), np.int64(-1)], {"bits": 3}, "the count cannot be -1"),
        ("DequantizePacked", [random_bytes(17)], {"format": "gguf:q4_0", "shape": [32]}, r"\[17\], but needs \[18\]"),
        ("DequantizePacked", [random_bytes(18)], {"format": "gguf:q4_0", "shape": [2, 16]}, "a multiple of 32"),
        ("DequantizePacked", [random_bytes(18)], {"format": "gguf:q4_0", "shape": [-1, 32]}, "negative size"),
    ],
)
def test_bad_packings(op, inputs, attributes, message):
    with pytest.raises(ferrule.Error, match=message):
        evaluate(op, *inputs, opset=29, **attributes)


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_dequantize_packed_gives_the_very_numbers_of_onnx(name):
    elements, size = GGUF_BLOCK_SIZES[GGUF_FORMATS[name]]
    x = random_bytes(48 * size)
    for dtype in TensorProto.FLOAT, TensorProto.FLOAT16:
        attributes = {"format": name, "shape": [16, 3 * elements], "output_dtype": dtype}
        got = evaluate("DequantizePacked", x, opset=29, **attributes)
        np.testing.assert_array_equal(got, by_onnx("DequantizePacked", x, **attributes), strict=True)


def test_packed_weights_become_the_weights_of_a_product_on_cpu():
    blocks = random_bytes(128, 18)
    blocks[:, :2] = random(128, 1, dtype=np.float16).view(np.uint8)
    attributes = {"format": "gguf:q4_0", "shape": [64, 64]}
    nodes = [node("DequantizePacked", "blocks", "w", **attributes), node("Gemm", "x w", "y", transB=1)]
    x = random(3, 64)
    got = run_whole("cpu", make_model(nodes, {"x": x}, "y", {"blocks": blocks.ravel()}, opset=29), {"x": x})
    assert_close(got, [x @ by_onnx("DequantizePacked", blocks.ravel(), **attributes).T])


# ---- New versions ----


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8, np.uint8, np.int64])
def test_scatter_mean(dtype):
    data, updates = (50 * random(4, 3)).astype(int).astype(dtype), (50 * random(6, 3)).astype(int).astype(dtype)
    indices = random_bytes(6, 3, below=3).astype(np.int32) - 1
    assert_as_onnx("ScatterElements", data, indices, updates, reduction="mean")
    assert_as_onnx("ScatterND", data, indices[:, :1], updates, reduction="mean")


@pytest.mark.parametrize("extreme", [np.uint64(2**64 - 1), np.int64(-(2**63)), np.finfo(np.float64).max])
def test_scatter_mean_does_not_overflow(extreme):
    got = evaluate(
        "ScatterElements", np.full(1, extreme), ints(0, 0, 0), np.full(3, extreme), opset=29, reduction="mean"
    )
    assert got.tolist() == [extreme]


def test_tuples_of_int32():
    data, tuples = random(3, 4, 5), np.int32([[2, -1], [0, 1]])
    assert_as_onnx("GatherND", data, tuples)
    assert_as_onnx("ScatterND", data, tuples, random(2, 5))


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_modes(mode):
    assert_as_onnx("SpaceToDepth", random(2, 5, 6, 9), blocksize=3, mode=mode)


def test_hamming_window_has_the_coefficients_of_its_opset():
    assert_close(evaluate("HammingWindow", np.int64(9), opset=29, periodic=0), np.hamming(9))
    assert_close(evaluate("HammingWindow", np.int64(9), opset=28, periodic=0)[0], 4 / 46)


def test_one_operator_may_be_newer_than_the_default_opset():
    assert_close(ferrule.Operator("Log1p")(floats(1, 3)), np.log([2, 4]))


ROW_CASES = {
    "LogCumSumExp along rows": ([node("LogCumSumExp", "x", "y", axis=1)], True),
    "LogCumSumExp across rows": ([node("LogCumSumExp", "x", "y")], False),
    "Gemm": ([node("Gemm", "x w", "y")], True),
    "Gemm across rows": ([node("Gemm", "x x", "y", transA=1)], False),
    "GroupedMatMul": ([node("ArgMax", "x", "g", axis=1), node("GroupedMatMul", "x experts g", "y")], True),
}


@pytest.mark.parametrize("case", ROW_CASES)
def test_a_batch_is_split_only_where_rows_stay_apart(case):
    nodes, splits = ROW_CASES[case]
    weights = {"w": random(4, 3), "experts": random(4, 4, 3)}
    model, feed = make_model(nodes, {"x": (np.float32, ["N", 4])}, "y", weights, opset=29), {"x": random(7, 4)}
    session = open_session(model, batch_split=2, threads=2)
    assert_close(session.run(None, feed), ReferenceEvaluator(model).run(None, feed))
    assert (session.report()["batch_split"]["split_runs"] > 0) == splits


# ---- Errata: what onnx 1.22 to 1.24 settled about older operators ----

ERRATA = {
    "Einsum sorts capitals first": ("Einsum", [random(2, 3), random(3, 4)], {"equation": "ab,bZ"}),
    "DynamicQuantizeLinear of zeros": ("DynamicQuantizeLinear", [np.zeros(3, np.float32)], {"outputs": 3}),
    "NonZero of a scalar": ("NonZero", [np.float32(2)], {}),
    "OneHot out of range": ("OneHot", [ints(-4, -3, 2, 3), np.int64(3), floats(-np.inf, 1)], {}),
    "Pad crops first": ("Pad", [random(5), ints(-2, 2)], {"mode": "wrap"}),
    "Pad crops more than there is": ("Pad", [random(2), ints(-3, 4)], {}),
    "Shape clamps its end": ("Shape", [random(2, 3)], {"end": -5}),
    "ReduceMax of no booleans": ("ReduceMax", [np.zeros((2, 0), bool), ints(1)], {}),
    "Gather of no indices": ("Gather", [random(2, 3), ints()], {"axis": 1}),
    "TensorScatter wraps one axis": (
        "TensorScatter",
        [random(4, 3, 2), random(4, 2, 2), ints(0, 1, 2, 5)],
        {"mode": "circular"},
    ),
    "Unique along an axis, unsorted": ("Unique", [floats(3, 1, 3, 2)[None]], {"axis": 1, "sorted": 0, "outputs": 4}),
    "ScatterND of whole tensors": ("ScatterND", [random(3), np.zeros((2, 0), int), random(2, 3)], {"reduction": "add"}),
    "Resize to one element": (
        "Resize",
        [random(1, 4), None, floats(1, 0.3)],
        {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"},
    ),
    "MaxPool pads for its dilation": (
        "MaxPool",
        [random(1, 1, 7, 6)],
        {"kernel_shape": [2, 3], "dilations": [2, 2], "auto_pad": "SAME_UPPER"},
    ),
    "RMSNormalization has the scale's type": ("RMSNormalization", [random(2, 4, dtype=np.float16), random(4)], {}),
    "BitShift by too much": ("BitShift", [np.int8([-5, 5, -5, -5]), np.int8([8, 8, -1, 1])], {"direction": "RIGHT"}),
}


@pytest.mark.parametrize("case", ERRATA)
def test_errata(case):
    op, inputs, attributes = ERRATA[case]
    model, feed = one_node(op, inputs, opset=29, **attributes)
    expected = ReferenceEvaluator(model).run(None, feed)
    for backends in ["reference"], ["cpu", "reference"]:
        got = run_ferrule(model, feed, backends=backends)
        assert [each.dtype for each in got] == [each.dtype for each in expected]
        assert_close(got, expected)
