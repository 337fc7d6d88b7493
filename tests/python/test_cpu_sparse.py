"""Skipping the zeros that a ReLU leaves in the input of a convolution or a dense layer."""

import numpy as np
import pytest
from cpu_support import run_cpu
from support import CPU_ISAS, assert_close, make_model, node, open_session, random

pytestmark = pytest.mark.parametrize("isa", CPU_ISAS)


def run_both(nodes, feed, weights, isa, **options):
    """The results of `cpu` and of `reference`, and whether a step may skip zeros."""
    model = make_model(nodes, feed, "y", weights)
    (got,), kinds = run_cpu(model, feed, isa, winograd=False, **options)
    (expected,) = open_session(model, backends=["reference"]).run(None, feed)
    return got, expected, any(kind.startswith("sparse") for kind in kinds)


def test_random_shapes_epilogues_and_densities(isa):
    rng = np.random.default_rng(1)
    for case in range(24):
        inputs, outputs = int(rng.choice([32, 43, 64, 100, 150])), 16 * int(rng.choice([4, 7, 8, 11, 12, 13, 17, 20]))
        taps = int(rng.choice([1, 1, 3]))
        window = {"strides": [1 + case % 2] * 2, "pads": [taps // 2] * 4}
        x = random(1 + case % 3, inputs, 9, 10 + 8 * (case % 4 == 0)) + rng.choice([-3, -1, 0, 0, 0, 2]).astype("f")
        size = [(side - 1) // window["strides"][0] + 1 for side in x.shape[2:]]
        feed = {"x": x, "stored": random(len(x), *size, outputs)}
        activation = rng.choice(["Relu", "Sigmoid"])
        nodes = [
            node("Transpose", "stored", "r", perm=[0, 3, 1, 2]),
            node("Relu", "x", "a"),
            node("Conv", "a w b" if case % 5 else "a w", "c", **window),
            *[
                [node("Add", "c r", "y")],
                [node("Add", "c r", "s"), node(activation, "s", "y")],
                [node(activation, "c", "s"), node("Add", "s r", "y")],
            ][rng.integers(3)],
        ]
        weights = {"w": random(outputs, inputs, taps, taps) / 8, "b": random(outputs)}
        got, expected, skips = run_both(nodes, feed, weights, isa, threads=1 + case % 3)
        assert_close([got], [expected])
        assert skips == isa.startswith("avx")


@pytest.mark.parametrize("weight", [np.inf, np.nan])
def test_zero_times_a_weight_that_is_not_finite_is_nan(isa, weight):
    weights = {"w": random(128, 64, 1, 1)}
    weights["w"][127, 63] = weight
    nodes = [node("Relu", "x", "a"), node("Conv", "a w", "y")]
    got, expected, skips = run_both(nodes, {"x": random(1, 64, 6, 6)}, weights, isa)
    assert not skips
    assert np.isnan(expected).any()
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4)


def test_special_inputs_are_not_taken_for_zeros(isa):
    x = np.zeros((1, 70, 6, 6), np.float32)
    x[0, [0, 31, 63, 69], [0, 1, 2, 5], [0, 1, 2, 5]] = [np.nan, np.inf, 1e-40, 1e30]
    nodes = [node("Relu", "x", "a"), node("Conv", "a w", "y")]
    got, expected, _ = run_both(nodes, {"x": x}, {"w": np.abs(random(128, 70, 1, 1)) + 1}, isa)
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("weight", [1, np.inf])
def test_dense_layer(isa, transposed, weight):
    x, weights = random(51, 200) - 1, {"w": random(200, 144) / 8, "b": random(144)}
    x[7, 3], weights["w"][199, 143] = np.nan, weight
    nodes = [node("Relu", "x", "a"), node("Gemm", "a w b", "y", transA=transposed)]
    got, expected, _ = run_both(nodes, {"x": x.T.copy() if transposed else x}, weights, isa, threads=2)
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
