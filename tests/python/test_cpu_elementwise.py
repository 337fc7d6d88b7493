"""Element-wise operators on `cpu`, alone and fused into chains."""

import math

import numpy as np
import pytest
from cpu_support import LAYOUTS, check, ints, laid_out, run_cpu
from onnx import helper
from support import CPU_ISAS, assert_close, make_model, node, random, run_ferrule, run_onnxruntime

SPECIAL = [
    0,
    -0.0,
    np.inf,
    -np.inf,
    np.nan,
    1,
    -1,
    0.5,
    -0.5,
    1.5,
    2.5,
    1e-30,
    1e-40,
    30,
    -30,
    100,
    -200,
    1e4,
    1e9,
    -3e38,
]
VALUES = np.concatenate([SPECIAL, random(300) * 3, random(99) * 0.01]).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FUNCTIONS = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Cos": np.cos,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Log": np.log,
    "Log1p": np.log1p,
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Round": np.rint,
    "Selu": lambda x: 1.050701 * np.where(x > 0, x, 1.6732632 * np.expm1(x)),
    "Sigmoid": sigmoid,
    "Sign": np.sign,
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
    "ThresholdedRelu": lambda x: np.where(x > 1, x, 0),
    "IsInf": np.isinf,
    "IsNaN": np.isnan,
}


def check_each_element(nodes, function, weights=None, absolute=1e-37):
    with np.errstate(all="ignore"):
        expected = function(VALUES.astype(np.float64)).astype(np.float32)
    for isa in CPU_ISAS:
        [got], kinds = run_cpu(make_model(nodes, {"x": VALUES}, "y", weights, 29), {"x": VALUES}, isa)
        assert kinds == ["elementwise"]
        np.testing.assert_allclose(got, expected, rtol=3e-6, atol=absolute, err_msg=isa)


@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions(op):
    check_each_element([node(op, "x", "y")], FUNCTIONS[op], absolute=2e-7 if op in ("Sin", "Cos") else 1e-37)


erfc = np.vectorize(math.erfc)
SMOOTH = {
    "Tanh": (np.tanh, 4e-7, 0),
    "Sigmoid": (sigmoid, 1.2e-6, 0),
    "Erf": (np.vectorize(math.erf), 6e-7, 0),
    "Gelu": (lambda x: x * erfc(-x / 2**0.5) / 2, 3e-7, 2e-7),  # its tail has an absolute error
}


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("op", SMOOTH)
def test_activations_are_accurate_throughout(op, isa):
    function, relative, absolute = SMOOTH[op]
    small = np.geomspace(1e-30, 1, 2000)
    x = np.concatenate([np.linspace(-12, 12, 40001), small, -small, [np.inf, -np.inf, np.nan, 3e38, -3e38]])
    feed = {"x": x.astype(np.float32)}
    [got], _ = run_cpu(make_model([node(op, "x", "y")], feed, "y", None, 29), feed, isa)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, function(feed["x"].astype(np.float64)), relative, absolute)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.7, 5])
def test_powers(exponent):
    exponents = np.full(VALUES.shape, np.float32(exponent), np.float64)  # NumPy has short cuts for a scalar
    check_each_element([node("Pow", "x e", "y")], lambda x: np.power(x, exponents), {"e": np.float32(exponent)})


PAIRS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
    "Less": np.less,
    "Greater": np.greater,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "Equal": np.equal,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32, np.int64])
def test_pairs_are_exact(dtype):
    with np.errstate(all="ignore"):
        if np.issubdtype(dtype, np.integer):
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            a = np.array([low, low + 1, high, high - 1, 2**24 + 1, *range(-7, 8)], dtype)
        else:
            a = VALUES[:37].astype(dtype)
        feed = {"a": a[:, None], "b": a}
        expected = [function(*feed.values()) for function in PAIRS.values()]
    nodes = [node(op, "a b", op) for op in PAIRS]
    check(nodes, feed, outputs=" ".join(PAIRS), expected=expected, layouts=["row_major"], tolerance=0)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_signs_of_integers(dtype):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, *range(-20, 20)], dtype)
    check([node("Sign", "x", "y")], {"x": x}, expected=[np.sign(x)], layouts=["row_major"])


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_division(dtype):
    low = np.iinfo(dtype).min
    a, b = np.array([low, -7, 7, 0, 6, 2**30 + 1], dtype)[:, None], np.array([-2, -1, 0, 3], dtype)
    with np.errstate(all="ignore"):
        expected = [(a - np.fmod(a, b)) // b, np.mod(a, b), np.fmod(a, b)]
    nodes = [node("Div", "a b", "q"), node("Mod", "a b", "m"), node("Mod", "a b", "f", fmod=1)]
    check(nodes, {"a": a, "b": b}, outputs="q m f", expected=expected)


def test_inner_values_wrap_and_round():
    x = np.array([2**30, 2**29, 3], np.int32)
    check([node("Add", "x x", "s"), node("Less", "s x", "y")], {"x": x}, expected=[x + x < x], kinds=["elementwise"])
    x = np.array([2049, 1, 70000], np.float32)
    nodes = [node("Cast", "x", "half", to=10), node("Cast", "half", "wide", to=1), node("Sub", "wide x", "y")]
    check(nodes, {"x": x}, expected=[np.array([-1, 0, np.inf])], kinds=["elementwise"])


TYPES = [np.float32, np.float16, np.bool_, np.int8, np.uint8, np.int32, np.int64]


@pytest.mark.parametrize("source", TYPES)
def test_casts(source):
    x = np.abs(random(3, 5, 7) * 30).astype(source)
    if source in (np.int8, np.int32, np.int64):
        x = x * np.array([1, -1, 0, 1, -1, 1, 1 if source is np.int8 else 301], source)
    nodes = [node("Cast", "x", f"y{i}", to=helper.np_dtype_to_tensor_dtype(np.dtype(to))) for i, to in enumerate(TYPES)]
    outputs = " ".join(each.output[0] for each in nodes)
    check(nodes, {"x": x}, outputs=outputs, expected=[x.astype(to) for to in TYPES], tolerance=0)


def test_casts_out_of_range_agree_with_reference():
    nodes = [node("Cast", "x", f"y{to}", to=to) for to in (2, 3, 6, 7, 9, 10)]
    model = make_model(nodes, {"x": VALUES}, [each.output[0] for each in nodes])
    for isa in CPU_ISAS:
        assert_close(
            run_cpu(model, {"x": VALUES}, isa)[0], run_ferrule(model, {"x": VALUES}, backends=["reference"]), 0
        )


def test_masks():
    nodes = [
        node("LessOrEqual", "columns rows", "causal"),
        node("Cast", "mask", "kept", to=9),
        node("And", "causal kept", "both"),
        node("Not", "both", "hidden"),
        node("Xor", "hidden kept", "odd"),
        node("Or", "odd both", "either"),
        node("Where", "hidden lowest zero", "y"),
        node("Where", "either rows columns", "z"),
    ]
    mask = (random(2, 1, 1, 19) > 0).astype(np.int64)
    feed = {"columns": np.arange(19), "rows": np.arange(19)[:, None], "mask": mask}
    check(nodes, feed, {"lowest": np.float32(-np.inf), "zero": np.float32(0)}, "y z")


@pytest.mark.parametrize("shape", [(2, 3, 17, 9), (1, 24, 30, 30), (2, 130, 3, 5), (1, 5, 70, 67), (4, 7)])
def test_channel_arithmetic_is_one_step(shape):
    channels = shape[1]
    nodes = [
        node("BatchNormalization", "x scale bias mean variance", "normal"),
        node("PRelu", "normal slope", "bent"),
        node("Mul", "x slope", "other"),
        node("Mean", "bent other x", "y"),
    ]
    weights = {name: random(channels, seed=i) for i, name in enumerate(["scale", "bias", "mean"])}
    weights |= {"variance": 1 + random(channels) ** 2, "slope": random(channels, *[1] * (len(shape) - 2))}
    check(nodes, {"x": random(*shape)}, weights, kinds=["elementwise"], threads=2)


def test_a_reader_outside_the_chain_ends_it():
    nodes = [node("Exp", "x", "a"), node("Softmax", "a", "b"), node("Add", "a b", "y")]
    check(nodes, {"x": random(3, 5)}, kinds=["elementwise", "softmax", "elementwise"])


def test_a_small_value_is_not_computed_again_for_each_element():
    nodes = [node("Sigmoid", "gate", "a"), node("Mul", "a x", "y")]
    check(nodes, {"x": random(2, 9, 4, 4), "gate": random(2, 9, 1, 1)}, kinds=["elementwise"] * 2)


def test_bounds_that_are_not_constant():
    feed = {"x": random(5, 9), "low": np.array(-0.5, np.float32), "high": np.array(0.25, np.float32)}
    check([node("Clip", "x low high", "y")], feed)
    check(
        [node("Clip", "x low high", "y")], {"x": ints(-9, 0, 2**40)}, {"low": np.int64(-1), "high": np.int64(2**33 + 1)}
    )


def test_random_graphs():
    rng = np.random.default_rng(1)
    for trial in range(120):
        shape = rng.choice([1, 2, 3, 5, 16, 19, 33], rng.integers(1, 5))
        if shape.prod() < 500:
            shape[rng.integers(len(shape))] *= rng.choice([1, 11, 70])
        shapes = [shape] + [np.where(rng.random(len(shape)) < 0.3, 1, shape) for _ in range(rng.choice([1, 2, 12]))]
        feed = {f"x{i}": random(*each, seed=i) for i, each in enumerate(shapes)}
        names, nodes = [*feed, "c"], []
        for i in range(rng.choice([1, 4, 40])):
            op = rng.choice(
                ["Add", "Sub", "Mul", "Max", "Sum", "Tanh", "Sigmoid", "Relu", "Softmax"], p=[0.12] * 8 + [0.04]
            )
            count = {"Add": 2, "Sub": 2, "Mul": 2, "Max": 2, "Sum": 4}.get(op, 1)
            nodes.append(node(op, [names[-1] if i else "x0", *rng.choice(names, count - 1)], f"v{i}"))
            names.append(f"v{i}")
        outputs = sorted({names[-1], *(each.output[0] for each in nodes if rng.random() < 0.2)})
        weights = {"c": np.float32(0.75)}
        layouts = {name: rng.choice(LAYOUTS) for name in feed}
        model, stored = laid_out(nodes, feed, outputs, weights, layouts, 21, trial)
        got, _ = run_cpu(model, stored, CPU_ISAS[trial % len(CPU_ISAS)], 1 + trial % 2)
        assert_close(got, run_onnxruntime(model, stored), 1e-4)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_quantised_sum_is_one_step(dtype):
    nodes = [
        node("DequantizeLinear", "a scale zero", "u"),
        node("DequantizeLinear", "b scales zeros", "v", axis=1),
        node("Add", "u v", "sum"),
        node("Relu", "sum", "positive"),
        node("QuantizeLinear", "positive scale zero", "y"),
    ]
    feed = {name: (random(2, 19, 5, 7, seed=i) * 70).astype(int).astype(dtype) for i, name in enumerate("ab")}
    weights = {
        "scale": np.float32(0.3),
        "zero": dtype(100),
        "scales": 1 + random(19) / 4,
        "zeros": np.arange(19, dtype=dtype),
    }
    check(nodes, feed, weights, kinds=["elementwise"])
    check(nodes[:2], feed | {"scale": np.array(weights.pop("scale"))}, weights, "u v", tolerance=0)


def test_quantising_special_values_agrees_with_reference():
    nodes = [node("QuantizeLinear", "x scale zero", "q"), node("DequantizeLinear", "q scale zero", "y")]
    weights = {"scale": np.float32(1), "zero": np.int8(-3)}
    expected = run_ferrule(make_model(nodes, {"x": VALUES}, "q y", weights), {"x": VALUES}, backends=["reference"])
    check(nodes, {"x": VALUES}, weights, "q y", expected=expected, tolerance=0)


@pytest.mark.parametrize("x", [random(2, 19, 37, 41) + 1, np.abs(random(5)), np.zeros((3, 3), np.float32)])
def test_dynamic_quantisation(x):
    nodes = [node("DynamicQuantizeLinear", "x", "y scale zero")]
    check(nodes, {"x": x}, outputs="y scale zero", kinds=["extent", "elementwise"], threads=2, tolerance=0)


def test_old_selu_has_its_own_defaults():
    x = np.linspace(-4, 4, 37, dtype=np.float32)
    expected = 1.0507 * np.where(x > 0, x, 1.6732 * np.expm1(x.astype(np.float64)))
    check(
        [node("Selu", "x", "y")],
        {"x": x},
        expected=[expected.astype(np.float32)],
        layouts=["row_major"],
        opset=5,
        tolerance=1e-6,
    )
