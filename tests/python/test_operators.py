"""The general operators on `reference`: old opsets, every element type, edge values and bad input."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import assert_close, make_graph, make_model, node, random, run_ferrule, run_onnxruntime

import ferrule

INT64_MIN, INT64_MAX = np.iinfo(np.int64).min, np.iinfo(np.int64).max
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def strings(*values):
    return np.array(values, object)


def one_node(op, inputs, opset=21, outputs=1, **attributes):
    """A model and its feed. An input of None is left out."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    feed = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    results = [f"y{index}" for index in range(outputs)]
    return make_model([node(op, names, results, **attributes)], feed, results, opset=opset), feed


def evaluate(op, *inputs, **keywords):
    results = run_ferrule(*one_node(op, inputs, **keywords), backends=["reference"])
    return results[0] if len(results) == 1 else results


def assert_as_onnxruntime(op, *inputs, **keywords):
    model, feed = one_node(op, inputs, **keywords)
    got, expected = run_ferrule(model, feed, backends=["reference"]), run_onnxruntime(model, feed)
    assert [each.dtype for each in got] == [each.dtype for each in expected]
    assert_close(got, expected)


def test_every_version_of_every_inference_operator_is_covered():
    by_the_runtime = {"If", "Loop", "Scan", "SequenceMap", "Constant"}
    rows = [row for row in ferrule.operators(backends=["reference"]) if row["domain"] == ""]
    missing = []
    for name in {schema.name for schema in onnx.defs.get_all_schemas() if schema.domain == ""} - by_the_runtime:
        served = [(row["min_opset"] or 1, row["max_opset"] or 1000) for row in rows if row["op"] == name]
        for opset in range(6, onnx.defs.onnx_opset_version() + 1):
            if onnx.defs.has(name, opset) and not any(first <= opset <= last for first, last in served):
                missing.append((name, opset))
    assert {name for name, _ in missing} == {"ImageDecoder"}, missing


X = random(2, 3, 4)
IMAGE = random(2, 8, 4, 6)
REDUCTIONS = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]

OLD_VERSIONS = [
    ("Clip", 7, [X], {"min": -0.5, "max": 0.25}),
    ("Clip", 7, [X], {"max": 0.25}),
    ("Clip", 11, [X, None, np.float32(0.25)], {}),
    ("Concat", 7, [X, X[:, :1], X[:, :0]], {"axis": 1}),
    ("DepthToSpace", 7, [IMAGE], {"blocksize": 2}),
    ("DepthToSpace", 11, [IMAGE], {"blocksize": 2, "mode": "CRD"}),
    ("SpaceToDepth", 7, [IMAGE], {"blocksize": 2}),
    ("Dropout", 7, [X], {"ratio": 0.9}),
    ("Dropout", 10, [X], {"ratio": 0.9}),
    ("Flatten", 7, [X], {"axis": 3}),
    ("Gather", 7, [X, ints(2, 0).astype(np.int32)], {"axis": 1}),
    ("GatherND", 11, [X, ints([1, -1], [0, 2])], {}),
    ("Max", 8, [X, X[0], X[:, :1]], {}),
    ("Mean", 8, [X, X[0], X[:, :1]], {}),
    ("Sum", 7, [X, 2 * X, X], {}),
    ("OneHot", 9, [ints([0, 2], [1, 5]), ints(3), floats(-1, 2)], {"axis": 1}),
    ("Pad", 7, [X], {"pads": [0, 1, 2, 1, 0, 3], "value": 1.5}),
    ("Pad", 7, [X], {"pads": [0, 2, -1, 0, 1, 2], "mode": "reflect"}),
    ("Pad", 11, [X, ints(1, -1, 2, 0, 3, -2)], {"mode": "edge"}),
    ("Pad", 11, [X[:, :0], ints(0, 1, 0, 0, 1, 0), np.float32(7)], {}),
    ("PRelu", 7, [X, random(3, 1)], {}),
    ("Reshape", 7, [X, ints(0, -1)], {}),
    ("Scatter", 9, [X[0], ints([2, 0]), floats([5, 6])], {}),
    ("ScatterND", 11, [X, ints([1, 2]), random(1, 4)], {}),
    ("Selu", 7, [X], {}),
    ("Slice", 9, [X], {"starts": [1, -3], "ends": [1000, -1], "axes": [1, 2]}),
    ("Slice", 9, [X], {"starts": [1], "ends": [2]}),
    ("Slice", 10, [X, ints(-1), ints(INT64_MIN), ints(2), ints(-3)], {}),
    ("Split", 7, [X], {"axis": 2, "outputs": 2}),
    ("Split", 11, [X], {"axis": -1, "split": [1, 0, 3], "outputs": 3}),
    ("Squeeze", 7, [X[:1, :, :1]], {}),
    ("Squeeze", 11, [X[:1, :, :1]], {"axes": [-1]}),
    ("Tile", 7, [X, ints(2, 1, 3)], {}),
    ("TopK", 9, [X], {"k": 2, "axis": 1, "outputs": 2}),
    ("TopK", 10, [X, ints(3)], {"outputs": 2}),
    ("Unsqueeze", 7, [X], {"axes": [4, 0]}),
    ("Unsqueeze", 11, [X], {"axes": [-1, 1]}),
    ("ArgMax", 7, [X], {"axis": 1, "keepdims": 0}),
    ("ArgMin", 11, [X], {"axis": -1}),
    *[(f"Reduce{kind}", 7, [abs(X)], {"axes": [0, 2], "keepdims": 0}) for kind in REDUCTIONS],
    *[(f"Reduce{kind}", 11, [abs(X)], {}) for kind in REDUCTIONS],
]


@pytest.mark.parametrize(("op", "opset", "inputs", "attributes"), OLD_VERSIONS)
def test_old_versions_agree_with_onnxruntime(op, opset, inputs, attributes):
    assert_as_onnxruntime(op, *inputs, opset=opset, **attributes)


def test_opset_6_broadcasts_from_its_axis():
    square = random(3, 3, 3)
    row = random(3)
    assert_close(evaluate("Add", square, row, opset=6, broadcast=1, axis=0), square + row[:, None, None])
    assert_close(evaluate("Mul", square, row, opset=6, broadcast=1, axis=1), square * row[:, None])
    assert_close(evaluate("Less", square, row, opset=6, broadcast=1), square < row)
    assert_close(evaluate("PRelu", square, row, opset=6), np.where(square < 0, square * row[:, None], square))


def edge_values(dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min + 1, 0, 1, 2, 7, limits.max - 1, limits.max]
    return np.array([*values, -1, -7] if limits.min else values, dtype)


def truncated_quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


EXACT = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": truncated_quotient,
    "Mod": lambda a, b: a % b if b else 0,
    "Max": max,
    "Min": min,
    "Less": lambda a, b: a < b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "BitwiseXor": lambda a, b: a ^ b,
}


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_is_exact_and_wraps(dtype):
    values = edge_values(dtype)
    for op, meaning in EXACT.items():
        got = evaluate(op, values[:, None], values)
        expected = np.array([[meaning(a, b) % 2**64 for b in values.tolist()] for a in values.tolist()], np.uint64)
        np.testing.assert_array_equal(got, expected.astype(got.dtype), op)
    assert_close(evaluate("ReduceMax", values, keepdims=0), values.max())
    assert_close(evaluate("ReduceMin", values[:0], keepdims=0), np.iinfo(dtype).max)
    assert_close(evaluate("ReduceSum", values, keepdims=0), values.sum(dtype=dtype))
    assert_close(evaluate("CumSum", values, np.int64(0)), values.cumsum(dtype=dtype))
    assert_close(evaluate("ArgMax", values, keepdims=0), values.argmax())
    assert_close(evaluate("TopK", values, ints(3), outputs=2)[0], np.sort(values)[::-1][:3])
    assert_close(evaluate("Clip", values, values[3], values[6]), values.clip(values[3], values[6]))
    assert_close(evaluate("Abs", values), abs(values))


def test_integers_past_the_precision_of_double():
    assert evaluate("Pow", ints(3, -1, 2), ints(39, -5, -1)).tolist() == [3**39, -1, 0]
    assert evaluate("Cast", ints(2**60 + 2**36 + 1), to=TensorProto.FLOAT).tolist() == [2**60 + 2**37]
    assert evaluate("Range", *ints(INT64_MIN, INT64_MAX, INT64_MAX)).tolist() == [INT64_MIN, -1, INT64_MAX - 1]
    shifted = evaluate("BitShift", np.uint64([1, 1, 1]), np.uint64([63, 64, 2**63]), direction="LEFT")
    assert shifted.tolist() == [2**63, 0, 0]


def test_float16_is_rounded_once():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves + np.append(halves[1:], 65536)) / 2
    x = np.concatenate([ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e300, -1e-300]])
    with np.errstate(over="ignore"):
        assert evaluate("Cast", x, to=TensorProto.FLOAT16).tobytes() == x.astype(np.float16).tobytes()


def test_nan_is_kept():
    x = floats(1, np.nan, -2)
    assert_close(evaluate("Relu", x), floats(1, np.nan, 0))
    assert_close(evaluate("Clip", x, np.float32(-1), np.float32(0)), floats(0, np.nan, -1))
    assert_close(evaluate("Max", floats(0, 0, np.nan), x), floats(1, np.nan, np.nan))
    assert np.isnan(evaluate("ReduceMin", x))
    assert evaluate("ArgMin", x) == np.argmin(x)
    assert_close(
        evaluate("ReduceLogSumExp", floats([-np.inf, -np.inf], [1e4, 1e4]), ints(1)),
        floats([-np.inf], [1e4 + np.log(2)]),
    )


def test_gelu_has_both_forms():
    assert evaluate("Gelu", floats(-1)) == pytest.approx(-0.158655, abs=1e-6)
    assert evaluate("Gelu", floats(-1), approximate="tanh") == pytest.approx(-0.158808, abs=1e-6)


@pytest.mark.parametrize(
    "dtype",
    [np.bool_, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4, np.uint64, np.complex128, str],
)
def test_movement_serves_every_element_type(dtype):
    x = (np.arange(24) % 7).reshape(2, 3, 4).astype(dtype)
    x = x.astype(object) if dtype is str else x
    mask = random(3, 1) > 0
    for got, expected in [
        (evaluate("Transpose", x, perm=[2, 0, 1]), x.transpose(2, 0, 1)),
        (evaluate("Slice", x, ints(-1), ints(-9), ints(2), ints(-2)), x[:, :, ::-2]),
        (evaluate("Concat", x, x, axis=1), np.concatenate([x, x], 1)),
        (evaluate("Expand", x[:, :1], ints(3, 1)), x[:, [0, 0, 0]]),
        (evaluate("Gather", x, ints(3, -4), axis=2), x[:, :, [3, 0]]),
        (evaluate("Tile", x, ints(1, 2, 2)), np.tile(x, (1, 2, 2))),
        (evaluate("Pad", x, ints(0, 0, 1, 0, 0, 0), mode="edge"), x[:, :, [0, 0, 1, 2, 3]]),
        (evaluate("Where", mask, x, x[::-1]), np.where(mask, x, x[::-1])),
        (evaluate("Compress", x, np.array([False, True]), axis=1), x[:, 1:2]),
    ]:
        assert (got.dtype, got.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize("seed", range(25))
def test_random_shapes_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 3, 5], rng.integers(1, 5))
    shape[rng.integers(len(shape))] = rng.choice([1, 37, 300])
    x, rank = random(*shape, seed=seed), len(shape)

    order = rng.permutation(rank)
    assert_close(evaluate("Transpose", x, perm=order.tolist()), x.transpose(order), 0)
    other = random(*np.where(rng.random(rank) < 0.5, 1, shape)[rng.integers(rank) :])
    assert_close(evaluate("Sub", other, x), other - x, 0)
    axes = order[: rng.integers(1, rank + 1)]
    assert_close(evaluate("ReduceSum", x, axes), x.sum(tuple(axes), np.float64, keepdims=True))

    starts, ends, steps = (
        rng.integers(-shape, shape),
        rng.integers(-shape - 2, shape + 3),
        rng.choice([-2, -1, 1, 3], rank),
    )
    assert_close(evaluate("Slice", x, starts, ends, None, steps), x[tuple(map(slice, starts, ends, steps))], 0)
    pads = rng.integers(0, 6, (2, rank))
    for mode in ["constant", "reflect", "edge", "wrap"]:
        assert_close(evaluate("Pad", x, pads.ravel(), mode=mode), np.pad(x, pads.T, mode), 0)

    ties, axis = x.round(), int(order[0])
    k = rng.integers(shape[axis] + 1)
    best = np.argsort(-ties, axis, kind="stable").take(range(k), axis)
    assert_close(evaluate("TopK", ties, ints(k), axis=axis, outputs=2), [np.take_along_axis(ties, best, axis), best])
    expected = np.unique(ties, return_index=True, return_inverse=True, return_counts=True, axis=axis)
    assert_close(evaluate("Unique", ties, axis=axis, outputs=4), list(expected))
    assert_close(evaluate("NonZero", ties), np.array(ties.nonzero()))


def test_strings_agree_with_onnxruntime():
    assert_as_onnxruntime("Cast", floats(1.5, 1e-9, 314.15926, np.nan, -np.inf), to=TensorProto.STRING)
    assert_as_onnxruntime("Cast", ints(INT64_MIN, 7), to=TensorProto.STRING)
    assert_as_onnxruntime("Cast", strings("1e-5", "+INF", "nan", "-3"), to=TensorProto.FLOAT)
    assert_as_onnxruntime("Cast", strings("9007199254740993", "100.5"), to=TensorProto.INT64)
    texts = strings("", " a  b c ", "a,,b,", ",", "é ü")
    for attributes in [{}, {"maxsplit": 1}, {"delimiter": ","}, {"delimiter": ",", "maxsplit": 1}]:
        assert_as_onnxruntime("StringSplit", texts, outputs=2, **attributes)
    texts = strings("", "a", "ab", "abc", "abc\n", "ÀÉ", "12", "a" * 40 + "!")
    for pattern in ["a|abc", "a.*?", r"\p{Lu}+", r"(?i)ABC$", r"\d{2}|", "(a+)+", "[[:alpha:]]{2}", ".."]:
        assert_as_onnxruntime("RegexFullMatch", texts, pattern=pattern)


def test_string_normalizer_knows_unicode():
    words = strings("Привет", "ÉTÉ", "Straße")
    got = evaluate("StringNormalizer", words, stopwords=["été"], case_change_action="LOWER")
    assert got.tolist() == ["привет", "straße"]


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_tf_idf_agrees_with_onnxruntime(mode):
    assert_as_onnxruntime(
        "TfIdfVectorizer",
        np.random.default_rng(0).choice(strings("a", "b", "c"), (3, 20)),
        mode=mode,
        pool_strings=["a", "c", "a", "b", "c", "c", "b", "a", "c"],
        ngram_counts=[0, 2, 6],
        ngram_indexes=[4, 0, 2, 1, 3],
        weights=[0.5, 1.5, 2.5, 3.5, 4.5],
        min_gram_length=1,
        max_gram_length=3,
        max_skip_count=2,
    )


def test_random_operators_have_their_distributions():
    count = 20000
    normal = evaluate("RandomNormal", shape=[count], mean=3.0, scale=2.0, seed=1.0)
    assert (normal.mean(), normal.std()) == pytest.approx((3, 2), abs=0.05)
    uniform = evaluate("RandomUniformLike", np.zeros(count), low=-1.0, high=3.0, seed=5.0)
    assert_close(uniform, np.random.RandomState(5).uniform(-1, 3, count))
    assert evaluate("Bernoulli", np.full(count, 0.3), seed=1.0).mean() == pytest.approx(0.3, abs=0.02)
    drawn = evaluate("Multinomial", floats([0, -np.inf, np.log(3)]), sample_size=count, seed=1.0)
    assert np.bincount(drawn[0]) / count == pytest.approx([0.25, 0, 0.75], abs=0.02)


def test_unseeded_draws_are_neither_folded_nor_merged():
    model = make_model([node("RandomUniform", "", name, shape=[8]) for name in "ab"], {}, "a b")
    session = ferrule.InferenceSession(model)
    assert len({draw.tobytes() for _ in range(3) for draw in session.run(None, {})}) == 6


def test_sequence_map_reads_captured_values():
    body = make_graph([node("Sum", "item extra x weight", "total")], {"item": None, "extra": None}, "total")
    nodes = [
        node("SplitToSequence", "x", "rows", keepdims=0),
        node("SequenceMap", "rows weight", "totals", body=body),
        node("ConcatFromSequence", "totals", "y", axis=0, new_axis=1),
    ]
    x, weight = random(3, 4), random(4)
    (got,) = run_ferrule(make_model(nodes, {"x": x}, "y", {"weight": weight}), {"x": x})
    assert_close(got, x[:, None] + x + 2 * weight)


BAD_INPUT = [
    ("Add", [X, random(5)], {}, r"\[2, 3, 4\].*\[5\]"),
    ("Add", [X, ints(1)], {}, "int64, but must be float32"),
    ("Sqrt", [strings("a")], {}, "cannot be string"),
    ("Reshape", [X, ints(5, -1)], {}, r"cannot be reshaped to \[5, -1\]"),
    ("Reshape", [X, ints(-1, -1)], {}, "cannot be reshaped"),
    ("Reshape", [X, ints(2**62, 4)], {}, "limit"),
    ("Unsqueeze", [X, ints(1, -4)], {}, "named twice"),
    ("Unsqueeze", [X, np.arange(10)], {}, "limit"),
    ("Squeeze", [X, ints(1)], {}, "cannot be squeezed"),
    ("Transpose", [X], {"perm": [0, 1, 3]}, "axis 3 is out of range"),
    ("Concat", [X, X[:1]], {"axis": 1}, "cannot be joined"),
    ("Split", [X, ints(INT64_MAX, INT64_MAX, 4)], {"outputs": 3}, "do not add up"),
    ("Slice", [X, ints(0), ints(1), ints(0), ints(0)], {}, "step cannot be 0"),
    ("Gather", [X, ints(2)], {}, "index 2 is out of range"),
    ("GatherElements", [X, np.full((1, 1, 1), -3)], {}, "index -3 is out of range"),
    ("GatherND", [X, ints([0, 0, 0, 0])], {}, "do not fit"),
    ("ScatterND", [X, ints([0, 3]), random(1, 4)], {}, "index 3 is out of range"),
    ("ScatterElements", [X[0], ints([0]), floats([1, 2])], {}, "updates must have shape"),
    ("TensorScatter", [X, X[:, :2], ints(0, 2)], {"opset": 24}, "overruns"),
    ("Pad", [X, ints(0, 0, -3, 0, 0, -2)], {}, "cannot be padded"),
    ("Pad", [X[:0], ints(1, 0, 0, 0, 0, 0)], {"mode": "edge"}, "cannot be padded"),
    ("Tile", [X, ints(1, 1, INT64_MAX)], {}, "cannot be repeated"),
    ("Range", list(floats(0, 1, 0)), {}, "step cannot be 0"),
    ("Range", list(floats(0, np.inf, 1)), {}, "limit"),
    ("TopK", [X, ints(5)], {"outputs": 2}, "k is 5"),
    ("ArgMax", [X[:0]], {}, "is empty"),
    ("ReverseSequence", [X, ints(1, 2, 3)], {}, "length of 3"),
    ("Cast", [strings("ten")], {"to": TensorProto.FLOAT}, "'ten' is not a number"),
    ("Cast", [X], {"to": 99}, "'to' is 99"),
    ("ConstantOfShape", [ints(1)], {"value": helper.make_tensor("", TensorProto.FLOAT, [0], [])}, "one element"),
    ("RegexFullMatch", [strings("a")], {"pattern": "(a"}, "parenthesis"),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "message"), BAD_INPUT)
def test_bad_input_names_the_node_and_the_cause(op, inputs, attributes, message):
    with pytest.raises(ferrule.Error, match=rf"\({op}\).*{message}"):
        evaluate(op, *inputs, **attributes)
