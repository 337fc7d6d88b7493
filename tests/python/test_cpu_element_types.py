"""Element-wise operators on `cpu` in every element type, against NumPy, with the values at the edges of each type."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
from cpu_support import LAYOUTS, laid_out, run_cpu
from onnx import helper
from support import CPU_ISAS, make_model, node

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float32, np.float64]
HALVES = [np.float16, ml_dtypes.bfloat16]
TYPES = [*INTEGERS, *FLOATS, *HALVES, np.bool_]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def samples(dtype, count=30):
    """The type's edge values, and `count` others of all sizes."""
    rng = np.random.default_rng(np.dtype(dtype).num)
    if dtype is np.bool_:
        return np.array([0, 1, 2, 128, 255, *rng.integers(0, 2, count)], np.uint8).view(bool)
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        near = [info.min, info.max, 0, 7, info.bits, 2**24, 2**30, -(2**30), 2**31, -(2**31), 2**53, 2**63]
        edges = sorted({x + step for x in near for step in (-2, -1, 0, 1, 2) if info.min <= x + step <= info.max})
        others = rng.integers(info.min, info.max, count, dtype) >> rng.integers(0, info.bits, count, dtype)
        return np.concatenate([np.array(edges, dtype), others])
    info = ml_dtypes.finfo(dtype)
    sizes = [
        0,
        np.inf,
        np.nan,
        info.max,
        info.tiny,
        info.smallest_subnormal,
        0.5,
        1,
        1.5,
        2,
        2.5,
        3,
        255.5,
        2**31,
        2**63,
    ]
    others = np.ldexp(rng.normal(size=count), rng.integers(-6, 66, count) // rng.choice([1, 8], count))
    return np.concatenate([np.array(sizes, float), -np.array(sizes, float), others]).astype(dtype)


def assert_same(got, expected, note, ulps=0):
    """Zeros must have the same sign, and booleans the same bytes."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), note
    if got.dtype == bool:
        got, expected = got.view(np.uint8), (expected.view(np.uint8) != 0).view(np.uint8)
    if got.dtype.kind in "iu":
        return np.testing.assert_array_equal(got, expected, str(note))
    if got.itemsize == 2:
        got, expected = got.astype(np.float32), expected.astype(np.float32)
    same = ((got == expected) & (np.signbit(got) == np.signbit(expected))) | (np.isnan(got) & np.isnan(expected))
    near = (got != expected) & (np.abs(got - expected) <= ulps * np.spacing(np.abs(expected) / 2) * 2)
    wrong = np.argwhere(~(same | near))
    assert not len(wrong), (note, wrong[:5].tolist(), got[~(same | near)][:5], expected[~(same | near)][:5])


def compare(cases, feed, weights=None, ulps=0):
    """Each case is an operator, its inputs, its attributes and its result. One model has them all."""
    nodes = [node(op, inputs, f"y{i}", **attributes) for i, (op, inputs, attributes, _) in enumerate(cases)]
    model = make_model(nodes, feed, [each.output[0] for each in nodes], weights, 29)
    for isa in CPU_ISAS:
        for got, (*note, expected) in zip(run_cpu(model, feed, isa)[0], cases, strict=True):
            assert_same(got, np.asarray(expected), (*note, isa), ulps)


def comparisons(a, b):
    functions = {"Equal": np.equal, "Less": np.less, "Greater": np.greater}
    functions |= {"LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal}
    return [(op, "a b", {}, function(a, b)) for op, function in functions.items()]


def arithmetic(a, b):
    return [
        ("Add", "a b", {}, a + b),
        ("Sub", "a b", {}, a - b),
        ("Mul", "a b", {}, a * b),
        ("Max", "a b", {}, np.where((a >= b) | (a != a), a, b)),
        ("Min", "a b", {}, np.where((a <= b) | (a != a), a, b)),
        ("Mod", "a b", {"fmod": 1}, np.fmod(a, b)),
        ("PRelu", "a b", {}, np.where(a < 0, a * b, a)),
        ("Neg", "a", {}, -a),
        ("Abs", "a", {}, np.abs(a)),
        ("Sign", "a", {}, np.where(a == 0, a, np.sign(a))),
        ("Relu", "a", {}, np.where(a < 0, np.zeros_like(a), a)),
    ]


def all_pairs(values):
    return [each.copy() for each in np.broadcast_arrays(values[:, None], values)]


@pytest.mark.parametrize("small", [False, True])  # a block of small 64-bit integers is divided another way
@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype, small):
    values, bits = samples(dtype), np.iinfo(dtype).bits
    a, b = all_pairs(values[np.abs(values.astype(float)) < 2**30] if small else values)
    powers = [
        pow(int(x), int(y), 2**64) if y >= 0 or abs(int(x)) == 1 else 0 for x, y in zip(a.flat, b.flat, strict=True)
    ]
    in_range = (b >= 0) & (b < bits)
    cases = [
        ("Div", "a b", {}, (a - np.fmod(a, b)) // b),
        ("Mod", "a b", {}, np.mod(a, b)),
        ("Pow", "a b", {}, np.array(powers, np.uint64).astype(dtype).reshape(a.shape)),
        ("Pow", "a five", {}, a * a * a * a * a),
        ("BitwiseAnd", "a b", {}, a & b),
        ("BitwiseOr", "a b", {}, a | b),
        ("BitwiseXor", "a b", {}, a ^ b),
        ("BitwiseNot", "a", {}, ~a),
        ("BitShift", "a b", {"direction": "LEFT"}, np.where(in_range, a << b, 0)),
        ("BitShift", "a b", {"direction": "RIGHT"}, np.where(in_range, a >> b, -(a < 0).astype(dtype))),
        ("BitShift", "a five", {"direction": "LEFT"}, a << 5),
        ("BitShift", "a five", {"direction": "RIGHT"}, a >> 5),
        ("Clip", "a five high", {}, np.clip(a, 5, np.iinfo(dtype).max - 1)),
        ("Clip", "a five", {}, np.maximum(a, 5)),
        ("Clip", ["a", "", "five"], {}, np.minimum(a, 5)),
    ]
    weights = {"five": dtype(5), "high": dtype(np.iinfo(dtype).max - 1)}
    compare(cases + arithmetic(a, b) + comparisons(a, b), {"a": a, "b": b}, weights)


@pytest.mark.parametrize("dtype", FLOATS + HALVES)
def test_exact_operators_on_floats(dtype):
    a, b = all_pairs(samples(dtype))
    low, high = np.array(-0.1, dtype), np.array(1 / 3, dtype)
    cases = [
        ("Div", "a b", {}, a / b),
        ("Mod", "a b", {}, np.mod(a, b)),
        ("Floor", "a", {}, np.floor(a)),
        ("Ceil", "a", {}, np.ceil(a)),
        ("Round", "a", {}, np.rint(a)),
        ("Sqrt", "a", {}, np.sqrt(a)),
        ("Reciprocal", "a", {}, np.ones_like(a) / a),
        ("IsNaN", "a", {}, np.isnan(a)),
        ("IsInf", "a", {}, np.isinf(a)),
        ("IsInf", "a", {"detect_negative": 0}, a == np.inf),
        ("IsInf", "a", {"detect_positive": 0}, a == -np.inf),
        ("IsInf", "a", {"detect_negative": 0, "detect_positive": 0}, np.zeros(a.shape, bool)),
        ("Clip", "a low high", {}, np.where(a < low, low, np.where(a > high, high, a))),
        ("Shrink", "a", {"bias": 0.25}, np.where(np.abs(a) > 0.5, a - np.sign(a) / 4, 0).astype(dtype)),
    ]
    compare(cases + arithmetic(a, b) + comparisons(a, b), {"a": a, "b": b}, {"low": low, "high": high})


@pytest.mark.parametrize("dtype", FLOATS)
def test_remainders_of_near_multiples(dtype):
    rng = np.random.default_rng(0)
    b = rng.normal(size=4000).astype(dtype)
    a = b * np.rint(2 ** rng.uniform(0, np.finfo(dtype).nmant - 1, b.size)).astype(dtype)
    compare([("Mod", "a b", {"fmod": 1}, np.fmod(a, b)), ("Mod", "a b", {}, np.mod(a, b))], {"a": a, "b": b})


def test_any_byte_but_zero_is_true():
    a, b = all_pairs(samples(np.bool_))
    x, y = a.view(np.uint8) != 0, b.view(np.uint8) != 0
    results = {"And": x & y, "Or": x | y, "Xor": x ^ y, "Equal": x == y}
    compare([(op, "a b", {}, result) for op, result in results.items()] + [("Not", "a", {}, ~x)], {"a": a, "b": b})


def rounded_once(x, dtype):
    """From long double, which holds every source exactly."""
    info = ml_dtypes.finfo(dtype)
    unit = np.ldexp(np.longdouble(1), np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant)
    return (np.rint(x / unit) * unit).astype(np.float64).astype(dtype)


def cast(x, to):
    if x.dtype == bool:
        x = (x.view(np.uint8) != 0).astype(np.uint8)
    if to is np.bool_:
        return x != 0
    is_whole = x.dtype.kind in "iu"
    if to not in INTEGERS:
        return rounded_once((x if is_whole else x.astype(np.float64)).astype(np.longdouble), to)
    if is_whole:
        return x.astype(to)
    highest = 2**64 - 1 if to is np.uint64 else 2**63 - 1  # the standard leaves this open; the low bits are kept
    whole = [0 if math.isnan(each) else int(min(max(each, -(2**63)), highest)) for each in x.astype(float).tolist()]
    return np.array([each % 2**64 for each in whole], np.uint64).astype(to)


@pytest.mark.parametrize("source", TYPES)
def test_casts_between_all_types(source):
    x = samples(source, 200)
    if source is np.float64:  # just over halfway between two 16-bit floats, by less than float32 can tell
        x = np.append(x, np.array([1 + 2.0**-11, 1 + 2.0**-8, 2.0**-25, 2.0**-134]) * (1 + 2.0**-40))
    if source in (np.int64, np.uint64):
        x = np.append(x, np.array([2**30 + 2**22 + 1, 2**60 + 2**36 + 1], source))
    small = x[np.abs(x.astype(float)) < 2**31]  # a block of these takes the vector instructions
    feed = {"x": x, "small": small, "few": small[:3]}
    compare(
        [("Cast", name, {"to": code(to)}, cast(feed[name], to)) for name in feed for to in TYPES if to is not source],
        feed,
    )


def exactly(function):
    return lambda x: np.array([function(each) for each in x.astype(float).tolist()])


def normal_tail(x):
    """Corrects erfc for the rounding of its argument, which it magnifies."""
    z = np.clip(x, -99, 99) / np.sqrt(np.longdouble(2))
    near = z.astype(np.float64)
    return exactly(math.erfc)(near) / 2 - (z - near) * np.exp(-z * z) / np.sqrt(np.pi)


def softplus(x):
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


FUNCTIONS = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Cosh": np.cosh,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sinh": np.sinh,
    "Softplus": softplus,
    "Tan": np.tan,
}
# In float32 these have looser bounds, which test_cpu_elementwise.py checks.
FLOAT64_FUNCTIONS = {
    "Cos": np.cos,
    "Erf": exactly(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sin": np.sin,
    "Tanh": np.tanh,
}


def whole_range(dtype, count):
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    unit = rng.uniform(-1, 1, count)
    any_size = np.ldexp(unit, rng.integers(info.minexp - info.nmant, info.maxexp, count))
    near_one = np.sign(unit) + np.ldexp(unit[::-1], -rng.integers(0, info.nmant, count))
    overflow = np.log(float(info.max))
    limits = [overflow + unit, unit * 20 - overflow - 20, np.arange(count) * 77 * np.pi / 2]
    parts = [samples(dtype), any_size, near_one, *limits, *(unit * scale for scale in (1, 8, overflow, 3e6))]
    return np.concatenate(parts).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_are_right_to_a_few_units_in_the_last_place(dtype):
    x = whole_range(dtype, 1000)
    functions = FUNCTIONS | (FLOAT64_FUNCTIONS if dtype is np.float64 else {})
    compare([(op, "x", {}, f(x.astype(np.longdouble)).astype(dtype)) for op, f in functions.items()], {"x": x}, ulps=5)


def test_activations_in_float64():
    x = np.linspace(-30, 30, 2401)
    long = x.astype(np.longdouble)
    results = {
        "Gelu": long * normal_tail(-long),
        "Mish": long * np.tanh(softplus(long)),
        "Swish": long / (1 + np.exp(-long)),
        "Softsign": long / (1 + np.abs(long)),
        "LeakyRelu": np.where(x < 0, long * np.float32(0.01), long),
    }
    compare([(op, "x", {}, y.astype(np.float64)) for op, y in results.items()], {"x": x}, ulps=8)
    nodes = [node("HardSwish", "x", "hard"), node("Gelu", "x", "soft", approximate="tanh")]
    (hard, soft), _ = run_cpu(make_model(nodes, {"x": x}, "hard soft"), {"x": x})
    np.testing.assert_allclose(hard, x * np.clip(x / 6 + 0.5, 0, 1), 1e-15, 1e-15)
    np.testing.assert_allclose(soft, x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))), 1e-15, 1e-14)


@pytest.mark.parametrize("dtype", FLOATS)
def test_powers(dtype):
    x = np.abs(whole_range(dtype, 300))
    y = np.random.default_rng(2).uniform(-1.1, 1.1, x.size) * np.log(np.finfo(dtype).max) / np.log(x)
    y, (a, b) = y.astype(dtype), all_pairs(samples(dtype))
    cases = [("Pow", "x y", {}, (x.astype(np.longdouble) ** y).astype(dtype)), ("Pow", "a b", {}, a**b)]
    compare(cases, {"x": x, "y": y, "a": a, "b": b}, ulps=2)


@pytest.mark.parametrize(("base", "exponent"), [("f4", "f4"), ("f8", "f8"), ("f4", "i8"), ("i8", "f4"), ("i4", "u1")])
def test_whole_powers_are_exact(base, exponent):
    a, b = np.arange(-10, 11)[:, None], np.arange(8)
    compare([("Pow", "a b", {}, (a**b).astype(base))], {"a": a.astype(base), "b": b.astype(exponent)})


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.float64])
def test_broadcasts_and_layouts(dtype):
    rng = np.random.default_rng(np.dtype(dtype).itemsize)
    nodes = [node("Less", "a b", "less"), node("Sub", "a c", "apart"), node("Where", "less apart b", "y")]
    for trial in range(40):
        shape = rng.choice([1, 2, 2, 3, 3, 5, 17], rng.integers(1, 6))
        shape[rng.integers(len(shape))] *= rng.choice([1, 13, 140, 3000 if shape.prod() < 30 else 1])
        shapes = [np.where(rng.random(len(shape)) < share, 1, shape) for share in (0.15, 0.5, 0.5)]
        a, b, c = (rng.integers(0, 99, each).astype(dtype) for each in shapes)
        layouts = {name: rng.choice([*LAYOUTS, "row_major", "row_major"]) for name in "abc"}
        model, stored = laid_out(nodes, {"a": a, "b": b, "c": c}, "y less", None, layouts, 21, trial)
        (y, less), _ = run_cpu(model, stored, CPU_ISAS[trial % len(CPU_ISAS)], 1 + trial % 2)
        assert_same(y, np.where(a < b, a - c, b), (shapes, layouts))
        assert_same(less, a < b, (shapes, layouts))


def test_a_chain_through_many_types_is_one_step():
    x = np.arange(-150, 150, dtype=np.int32)
    nodes, value, expected = [], "x", x
    for i, dtype in enumerate([np.float64, np.float16, np.int16, np.uint8, np.float32, np.int64]):
        nodes += [node("Cast", value, f"c{i}", to=code(dtype)), node("Add", [f"c{i}"] * 2, value := f"v{i}")]
        expected = expected.astype(dtype) * 2
    [got], kinds = run_cpu(make_model(nodes, {"x": x}, value), {"x": x})
    assert kinds == ["elementwise"]
    assert_same(got, expected, "chain")


@pytest.mark.parametrize("count", [9, 10, 30])
def test_many_inputs(count):
    rng = np.random.default_rng(count)
    feed = {f"x{i}": rng.integers(-99, 99, (7, 33) if i % 4 == 3 else 33).astype(float) for i in range(count)}
    stacked = np.array(np.broadcast_arrays(*feed.values()))
    results = {"Sum": stacked.sum(0), "Mean": stacked.mean(0), "Max": stacked.max(0), "Min": stacked.min(0)}
    compare([(op, list(feed), {}, result) for op, result in results.items()], feed)


@pytest.mark.parametrize(("real", "levels"), itertools.product(["f2", "f4"], ["u1", "i1", "u2", "i2"]))
def test_quantisers(real, levels):
    rng, info = np.random.default_rng(0), np.iinfo(levels)
    x = (rng.normal(size=(5, 3, 23)) * info.max / 8).astype(real)
    scale, zero = np.array([0.1, 0.25, 3], real), np.array([0, 3, 100], levels)
    q = rng.integers(info.min, info.max, x.shape).astype(levels)
    wide, shift = scale.astype("f4")[:, None], zero.astype("f4")[:, None]
    rounded = (x / wide).astype("f2").astype("f4")
    cases = [
        ("QuantizeLinear", "x s z", {}, np.clip(np.rint(x / wide) + shift, info.min, info.max).astype(levels)),
        ("DequantizeLinear", "q s z", {}, ((q - shift) * wide).astype(real)),
    ]
    if real == "f2":
        expected = np.clip(np.rint(rounded) + shift, info.min, info.max).astype(levels)
        cases.append(("QuantizeLinear", "x s z", {"precision": code("f2")}, expected))
    compare(cases, {"x": x, "q": q}, {"s": scale, "z": zero})


@pytest.mark.parametrize(("axis", "block"), [(0, 2), (1, 8), (-1, 32), (-1, 35), (-1, 100)])
def test_quantisers_by_block(axis, block):
    rng = np.random.default_rng(block)
    x, q = rng.normal(size=(5, 3, 70)).astype("f4"), rng.integers(-128, 128, (5, 3, 70), np.int8)
    index = np.arange(x.shape[axis]) // block
    shape = np.unique(index).size, *np.delete(x.shape, axis)
    scale = np.moveaxis(rng.uniform(0.01, 0.1, shape), 0, axis).astype("f4", "C")
    zero = np.moveaxis(rng.integers(-9, 9, shape), 0, axis).astype("i1", "C")
    s, z, attributes = scale.take(index, axis), zero.take(index, axis).astype("f4"), {"axis": axis, "block_size": block}
    cases = [
        ("QuantizeLinear", "x s z", attributes, np.clip(np.rint(x / s) + z, -128, 127).astype("i1")),
        ("DequantizeLinear", "q s z", attributes, (q - z) * s),
        ("DequantizeLinear", "q s", attributes, q * s),
    ]
    compare(cases, {"x": x, "q": q, "s": scale, "z": zero})


def test_dequantising_int32():
    x, scale, zero = samples(np.int32), np.float32(0.3), np.int32(2**30 - 1)
    shifted = (x.astype(float) - zero).astype("f4")
    cases = [
        ("DequantizeLinear", "x s", {}, x.astype("f4") * scale),
        ("DequantizeLinear", "x s z", {}, shifted * scale),
    ]
    compare(cases, {"x": x}, {"s": scale, "z": zero})


@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.parametrize("centre", [0, 1e9])
def test_batch_normalisation_in_float64(centre, is_constant):
    rng = np.random.default_rng(0)
    x, terms = centre + rng.normal(size=(2, 5, 13, 11)), rng.uniform(0.5, 2, (4, 5))
    terms[2] += centre
    scale, bias, mean, variance = terms[..., None, None]
    given = dict(zip("sbmv", terms, strict=True))
    feed, weights = ({"x": x}, given) if is_constant else ({"x": x} | given, None)
    [got], _ = run_cpu(make_model([node("BatchNormalization", "x s b m v", "y")], feed, "y", weights), feed)
    np.testing.assert_allclose(got, (x - mean) / np.sqrt(variance + np.float32(1e-5)) * scale + bias, 0, 1e-14)
