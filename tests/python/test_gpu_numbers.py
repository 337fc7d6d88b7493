"""Rounding, range and special values in the generated kernels, in both of their dialects."""

import numpy as np
import pytest
from cuda_double import double_or_gpu
from gpu_support import any_shapes
from support import assert_close, node, open_session, random, require_backend

F32 = np.float32


@pytest.fixture(params=["opencl", "cuda"])
def run(request, monkeypatch):
    def run(nodes, feed, weights=None, **options):
        model = any_shapes(nodes, feed, weights)
        return open_session(model, backends=[request.param], require_full=True, **options).run(None, feed)[0]

    if request.param == "opencl":
        require_backend("opencl")
        yield run
    else:
        with double_or_gpu(monkeypatch):
            yield run


# ---- A product is rounded before it is added, as in the graph ----


def test_a_product_less_its_rounded_self_is_zero(run):
    x, w = random(100), random(100, seed=1)
    y = run([node("Mul", "x w", "p"), node("Sub", "p rounded", "y")], {"x": x, "w": w, "rounded": x * w})
    assert not y.any()


def test_softmax_of_a_scaled_row_that_is_wholly_masked(run):
    x = np.repeat(F32([[-3.4e38], [-1e30], [-1e9], [7]]), 8, axis=1)
    y = run([node("Mul", "x scale", "scaled"), node("Softmax", "scaled", "y")], {"x": x}, {"scale": F32(0.3)})
    np.testing.assert_array_equal(y, np.full(x.shape, 1 / 8))


def test_layer_norm_of_a_scaled_constant_row_is_the_bias(run):
    x = np.repeat(1e6 * random(6, 1), 16, axis=1)
    weights = {"scale": F32(0.3), "gain": random(16), "bias": random(16, seed=1)}
    y = run([node("Mul", "x scale", "s"), node("LayerNormalization", "s gain bias", "y")], {"x": x}, weights)
    np.testing.assert_array_equal(y, np.tile(weights["bias"], (6, 1)))


# ---- Constants stay where the graph has them ----


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(("size", "scale"), [(1e20, 1e-5), (1e-22, 1e5)])
def test_a_scale_that_keeps_a_product_in_range(run, rows, size, scale):
    a, b = random(rows, 20) * F32(size), random(20, 12) * F32(size)
    nodes = [node("Mul", "a scale", "left"), node("Mul", "scale b", "right"), node("MatMul", "left right", "y")]
    assert_close(run(nodes, {"a": a, "b": b}, {"scale": F32(scale)}), (a * scale).astype(np.float64) @ (b * scale))


def test_a_constant_that_is_added_and_taken_away(run):
    x, c = random(50), F32(2**23 * 1.5)
    y = run([node("Add", "x c", "sum"), node("Sub", "sum c", "y")], {"x": x}, {"c": c})
    np.testing.assert_array_equal(y, np.rint(x))


# ---- Special values ----


def test_a_real_range(run):
    y = run([node("Range", "start limit step", "y")], {"start": np.array(1, F32)}, {"limit": F32(3), "step": F32(0.5)})
    assert y.tolist() == [1, 1.5, 2, 2.5]


def test_log_softmax_keeps_a_tiny_log_probability(run):
    x = F32([[0, -20, -30], [5, 5, -np.inf], [-np.inf] * 3])
    expected = [-np.exp(-20) - np.exp(-30), -np.log(2), np.nan]
    np.testing.assert_allclose(run([node("LogSoftmax", "x", "y")], {"x": x})[:, 0], expected, rtol=1e-5)


def test_subnormal_numbers_are_kept_unless_they_may_be_flushed(run):
    feed = {"x": np.full(8, 1e-40, F32), "w": np.full(8, 2**40, F32)}
    np.testing.assert_array_equal(run([node("Mul", "x w", "y")], feed), feed["x"] * feed["w"])
    assert run([node("Mul", "x w", "y")], feed, flush_subnormals=True)[0] in (0, feed["x"][0] * feed["w"][0])


def test_relu_after_a_product_keeps_a_nan(run):
    x, w = random(9, 20), random(20, 12)
    x[4, 7] = np.nan
    y = run([node("MatMul", "x w", "p"), node("Relu", "p", "y")], {"x": x}, {"w": w})
    assert_close(y, np.maximum(x.astype(np.float64) @ w, 0))


def test_a_nan_in_an_image_reaches_just_the_outputs_that_read_it(run):
    x = random(1, 16, 8, 8)
    x[0, 3, 4, 4] = np.nan
    nodes = [node("Conv", "x w b", "c", pads=[1] * 4), node("Relu", "c", "y")]
    spoiled = np.zeros((1, 16, 8, 8), bool)
    spoiled[..., 3:6, 3:6] = True
    np.testing.assert_array_equal(np.isnan(run(nodes, {"x": x}, {"w": random(16, 16, 3, 3), "b": random(16)})), spoiled)
