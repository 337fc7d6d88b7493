"""Folded constants give the answer of the graph as it is written, and ordinary layers keep their fusions.

Products of small whole numbers are exact, so NumPy's float32, one node at a time, says what the graph gives.
"""

import numpy as np
import pytest
from cpu_support import run_cpu
from support import CPU_ISAS, make_model, node, random

CHANNELS = 20
BIG = 1.5 * 2**23  # adding it rounds to whole numbers
OPERATIONS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
PRODUCTS = ["dense", "batched", "gemm", "conv", "depthwise", "transposed", "computed filters"]


def whole(*shape, seed=0):
    return np.rint(3 * random(*shape, seed=seed))


def product(kind, x_unit=2.0**-6, w_unit=1.0, bias=None):
    """A node that makes `v0`, its feed and its weights, the exact result, and the shape of a value for each channel."""
    x, w = whole(12, CHANNELS), whole(CHANNELS, CHANNELS, seed=1)
    if kind == "depthwise":
        w = np.diag(np.diag(w))
    exact = (x.astype(np.float64) @ w * x_unit * w_unit).astype(np.float32)
    x, w = x * np.float32(x_unit), w * np.float32(w_unit)
    names, own = ("x w", {}) if bias is None else ("x w b", {"b": np.full(CHANNELS, bias, np.float32)})
    if kind in ("dense", "batched", "gemm"):
        first, shape = node("Gemm" if kind == "gemm" else "MatMul", names, "v0"), (CHANNELS,)
    else:
        groups = CHANNELS if kind == "depthwise" else 1
        first = node("ConvTranspose" if kind == "transposed" else "Conv", names, "v0", group=groups)
        x, exact = (each.T.reshape(1, CHANNELS, 3, 4) for each in (x, exact))
        w = (np.diag(w)[:, None] if groups > 1 else w if kind == "transposed" else w.T)[..., None, None]
        shape = (CHANNELS, 1, 1)
    if kind in ("batched", "computed filters"):
        return first, {"x": x, "w": w}, own, exact, shape
    return first, {"x": x}, own | {"w": w}, exact, shape


def arithmetic(value, steps, shape=None, dtype=np.float32):
    """Nodes from `v0` on, their constants, and the result. A step is an operator, alone or with a constant."""
    nodes, constants = [], {}
    for i, step in enumerate(steps):
        if step == "Floor":
            nodes.append(node(step, f"v{i}", f"v{i + 1}"))
            value = np.floor(value)
            continue
        op, constant = step
        constant = np.asarray(constant, dtype)
        constants[f"c{i}"] = constant if shape is None else np.broadcast_to(constant, CHANNELS).reshape(shape)
        nodes.append(node(op, f"v{i} c{i}", f"v{i + 1}"))
        with np.errstate(all="ignore"):
            value = OPERATIONS[op](value, constants[f"c{i}"])
    return nodes, constants, value


def run_after_product(kind, steps, per_channel=True, isa=CPU_ISAS[-1], **settings):
    """Our result, the graph's, and the kinds of our steps."""
    first, feed, weights, exact, shape = product(kind, **settings)
    exact = exact + np.float32(settings.get("bias", 0))
    nodes, constants, expected = arithmetic(exact, steps, shape if per_channel else None)
    (got,), kinds = run_cpu(make_model([first, *nodes], feed, f"v{len(steps)}", weights | constants), feed, isa)
    return got, expected, kinds


def assert_within_rounding(got, expected, tolerance=2e-6):
    """Each output by itself, against the size of a typical one."""
    sizes = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance * np.median(sizes) if sizes.size else 0)


EXACT = {
    "rounding": [("Add", BIG), ("Sub", BIG)],
    "rounding to 2^-4": [("Sub", -BIG / 16), ("Add", -BIG / 16)],
    "rounding between scales": [("Mul", 4), ("Add", BIG), ("Div", 4), ("Sub", BIG / 4)],
    "rounding before a bias": [("Add", BIG), ("Sub", BIG), ("Add", 0.5)],
    "a large term": [("Add", BIG)],
    "overflow": [("Mul", 1e11)] * 4 + [("Div", 1e11)] * 4,
    "underflow": [("Div", 2.0**39)] * 4 + [("Mul", 2.0**39)] * 4,
    "infinite terms": [("Add", np.inf), ("Sub", np.inf)],
    "infinity times zero": [("Mul", np.inf), ("Mul", 0)],
    "division by zero": [("Add", 1), ("Div", 0)],
    "a whole quotient": [("Mul", 64), ("Div", 7), "Floor"],
    "a rounded quotient": [("Div", 6 / 64), ("Add", 0.5), "Floor"],
}


@pytest.mark.parametrize("case", EXACT)
@pytest.mark.parametrize("kind", PRODUCTS)
def test_arithmetic_that_depends_on_its_order(kind, case):
    for per_channel in (True, False):
        got, expected, _ = run_after_product(kind, EXACT[case], per_channel)
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("kind", PRODUCTS)
def test_small_terms_that_cancel(kind):
    np.testing.assert_array_equal(*run_after_product(kind, [("Add", 1), ("Sub", 1)], x_unit=2.0**-26)[:2])
    one_channel = np.where(np.arange(CHANNELS) == 7, 768, 0)
    steps = [("Add", one_channel), ("Sub", one_channel - 0.25)]
    np.testing.assert_array_equal(*run_after_product(kind, steps, x_unit=2.0**-18)[:2])


@pytest.mark.parametrize("kind", ["gemm", "conv", "depthwise", "transposed"])
def test_a_large_bias_is_added_after_the_sum(kind):
    np.testing.assert_array_equal(*run_after_product(kind, [("Sub", BIG)], bias=BIG)[:2])


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize(("exponent", "factor"), [(110, 1e9), (-120, 1e-9), (-140, 0.3)])
def test_a_scale_that_the_weights_cannot_take(kind, exponent, factor, isa):
    units = {"w_unit": 2.0**exponent, "x_unit": 2.0 ** -np.clip(exponent, -110, 110)}
    assert_within_rounding(*run_after_product(kind, [("Mul", factor)], isa=isa, **units)[:2])


@pytest.mark.parametrize(("exponent", "alpha"), [(100, 1e20), (-100, 1e-20), (0, np.inf)])
def test_an_alpha_that_the_weights_cannot_take(exponent, alpha):
    _, feed, weights, exact, _ = product("gemm", 2.0**-exponent, 2.0**exponent)
    (got,), _ = run_cpu(make_model([node("Gemm", "x w", "y", alpha=alpha)], feed, "y", weights), feed)
    with np.errstate(invalid="ignore"):
        assert_within_rounding(got, exact * np.float32(alpha))


@pytest.mark.parametrize("kind", PRODUCTS)
def test_random_arithmetic(kind):
    rng = np.random.default_rng(PRODUCTS.index(kind))
    opposite = {"Add": "Sub", "Sub": "Add", "Mul": "Div", "Div": "Mul"}
    for _ in range(60):
        steps = []
        for _ in range(rng.integers(1, 4)):
            size = 10.0 ** rng.choice([0, 0, 0, 3, 7, -7, 11, -11, 25, -25, 37, -37])
            steps.append((rng.choice(list(OPERATIONS)), size * rng.uniform(0.5, 2, CHANNELS) * rng.choice([-1, 1])))
        steps += [(opposite[op], constant) for op, constant in steps[::-1][: rng.integers(3)]]
        got, expected, _ = run_after_product(kind, steps)
        assert_within_rounding(got, expected, 1e-4)


def batch_norm(source, scale, bias, mean, variance):
    """The node, its constants, and the function in float64."""
    terms = {"gamma": scale, "beta": bias, "mean": mean, "variance": variance}
    terms = {name: np.broadcast_to(np.float32(value), CHANNELS) for name, value in terms.items()}
    scale, bias, mean, variance = (value.astype(np.float64)[:, None, None] for value in terms.values())
    layer = node("BatchNormalization", [source, *terms], "normal")
    return layer, terms, lambda x: (x - mean) / np.sqrt(variance + np.float32(1e-5)) * scale + bias


@pytest.mark.parametrize("isa", CPU_ISAS)
def test_batch_norm_of_a_large_mean(isa):
    x = 1e6 + random(1, CHANNELS, 3, 4)
    layer, terms, function = batch_norm("x", 1.1, 0.3, 1e6, 0.9)
    assert_within_rounding(run_cpu(make_model([layer], {"x": x}, "normal", terms), {"x": x}, isa)[0][0], function(x))


@pytest.mark.parametrize("kind", ["conv", "depthwise", "transposed"])
def test_an_ordinary_layer_is_one_step(kind):
    """As in trained networks, some channels have died: they have no variance, or a scale that is 0 or nearly so."""
    first, feed, weights, exact, shape = product(kind, bias=0.4)
    scale, mean, variance = random(CHANNELS), random(CHANNELS, seed=1), np.exp(random(CHANNELS, seed=2))
    scale[:3], mean[3], variance[3] = [0, 1e-20, 1e-41], 0.4, 0
    layer, terms, function = batch_norm("v0", scale, random(CHANNELS, seed=3), mean, variance)
    factor, term = np.tanh(random(*shape)), random(*shape, seed=1)
    nodes = [first, layer, node("Mul", "normal f", "scaled"), node("Add", "scaled t", "sum"), node("Relu", "sum", "y")]
    (got,), kinds = run_cpu(make_model(nodes, feed, "y", weights | terms | {"f": factor, "t": term}), feed)
    assert len(kinds) == 1
    expected = np.maximum(function(exact.astype(np.float64) + np.float32(0.4)) * factor + term, 0)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("kind", ["dense", "batched", "gemm", "conv"])
def test_ordinary_arithmetic_is_one_step(kind, isa):
    terms = [random(CHANNELS, seed=seed) for seed in range(3)]
    steps = [("Add", terms[0]), ("Mul", 1e-6 * terms[1]), ("Div", 3e-6), ("Sub", terms[2])]
    got, expected, kinds = run_after_product(kind, steps, isa=isa)
    assert len(kinds) == 1
    assert_within_rounding(got, expected)


@pytest.mark.parametrize(
    "detour",
    [[("Add", 192), ("Sub", 192)], [("Add", BIG), ("Sub", BIG)], [("Mul", 2.0**126), ("Div", 2.0**126)]],
    ids=["small", "large", "overflow"],
)
def test_a_detour_is_no_part_of_an_activation(detour):
    x = np.concatenate([4 * random(50), 1e-6 * random(50)])
    nodes, constants, value = arithmetic(x, detour)
    nodes += [node("Sigmoid", "v0", "gate"), node("Mul", "v2 gate", "y")]
    (got,), _ = run_cpu(make_model(nodes, {"v0": x}, "y", constants), {"v0": x})
    np.testing.assert_allclose(got, value / (1 + np.exp(-x.astype(np.float64))), rtol=1e-5)


def test_float16_is_rounded_between_two_constants():
    x = 5 * random(100, dtype=np.float16)
    nodes, constants, expected = arithmetic(x, [("Add", 1536), ("Sub", 1536)], dtype=np.float16)
    (got,), _ = run_cpu(make_model(nodes, {"v0": x}, "v2", constants), {"v0": x})
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("count", [41, 47, 55, 61, 41 * 4096])
def test_the_mean_of_equal_values_is_that_value(count, isa):
    x = np.ones((1, 3, count), np.float32)
    pool = node("AveragePool", "x", "y", kernel_shape=[min(count, 61)])
    for mean in (node("ReduceMean", "x last", "y"), node("GlobalAveragePool", "x", "y"), pool):
        (got,), _ = run_cpu(make_model([mean], {"x": x}, "y", {"last": np.array([-1])}), {"x": x}, isa)
        assert (got == 1).all(), mean.op_type


def quantised_product(x, w, x_scale, w_scale):
    nodes = [node("DequantizeLinear", f"{name} {name}_scale", f"{name}_real") for name in "xw"]
    weights = {"w": w, "x_scale": np.float32(x_scale), "w_scale": np.float32(w_scale)}
    return [*nodes, node("MatMul", "x_real w_real", "real")], {"x": x}, weights


def levels(real, scale):
    return np.clip(np.rint(real / np.float32(scale)), 0, 255).astype(np.uint8)


def test_quantisation_scales_whose_product_is_subnormal():
    x, w = np.full((4, 64), 255, np.uint8), np.full((64, 16), 127, np.int8)
    nodes, feed, weights = quantised_product(x, w, 1e-22, 1e-21)
    (got,), _ = run_cpu(make_model(nodes, feed, "real", weights), feed)
    np.testing.assert_allclose(got, 64 * 255e-22 * 127e-21, rtol=1e-5)


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("scale", [14, 82, 110])
def test_exact_ties_after_an_integer_product_go_to_even(scale, isa):
    x, w = np.arange(256, dtype=np.uint8)[:, None], np.full((1, 16), scale // 2, np.int8)
    nodes, feed, weights = quantised_product(x, w, 1, 1)
    nodes.append(node("QuantizeLinear", "real scale", "y"))
    (got,), kinds = run_cpu(make_model(nodes, feed, "y", weights | {"scale": np.float32(scale)}), feed, isa)
    assert kinds == ["int8"]
    np.testing.assert_array_equal(got, levels(x.astype(np.float32) @ w, scale))


@pytest.mark.parametrize("isa", CPU_ISAS)
@pytest.mark.parametrize("scales", [(0.1, 0.1, 0.2), (0.03, 0.01, 0.06), (0.0217, 0.0651, 0.0868)])
def test_a_fused_quantised_addition_rounds_as_the_graph(scales, isa):
    """Every pair of levels. With these scales many sums are all but ties."""
    x, other = np.arange(256, dtype=np.uint8)[:, None], np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    a, b, c = np.float32(scales)
    nodes, feed, weights = quantised_product(x, np.ones((1, 256), np.int8), 1, 1)
    nodes += [
        node("QuantizeLinear", "real x_scale", "own"),
        node("DequantizeLinear", "own a", "left"),
        node("DequantizeLinear", "other b", "right"),
        node("Add", "left right", "sum"),
        node("QuantizeLinear", "sum c", "y"),
    ]
    feed["other"] = other
    (got,), kinds = run_cpu(make_model(nodes, feed, "y", weights | {"a": a, "b": b, "c": c}), feed, isa)
    assert kinds == ["int8"]
    np.testing.assert_array_equal(got, levels(x * a + other * b, c))
