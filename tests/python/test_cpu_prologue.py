"""A batch normalisation or a gate before a pointwise convolution is part of its step."""

import numpy as np
import pytest
from cpu_support import check
from support import make_model, node, open_session, random

NORM = node("BatchNormalization", "x scale shift mean variance", "n")


def norm_weights(channels, mean=0):
    weights = {name: random(channels, seed=i) for i, name in enumerate(["scale", "shift", "mean"])}
    return weights | {"mean": weights["mean"] + mean, "variance": random(channels) ** 2 + 0.5}


def check_with_reference(nodes, feed, weights, outputs="y", **settings):
    expected = open_session(make_model(nodes, feed, outputs, weights), backends=["reference"]).run(None, feed)
    check(nodes, feed, weights, outputs, expected=expected, **settings)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "activation",
    [[node("Relu", "n", "a")], [node("Sigmoid", "n", "s"), node("Mul", "n s", "a")], [node("Identity", "n", "a")]],
)
@pytest.mark.parametrize(("shape", "filters", "mean"), [((2, 37, 11, 13), 21, 0), ((1, 96, 301), 112, 1e4)])
def test_norm_and_activation(shape, filters, mean, activation, threads):
    weights = norm_weights(shape[1], mean) | {"w": random(filters, shape[1], *[1] * (len(shape) - 2)) / 8}
    nodes = [NORM, *activation, node("Conv", "a w b", "c"), node("Tanh", "c", "y")]
    feed = {"x": random(*shape) + np.float32(mean)}
    check_with_reference(nodes, feed, weights | {"b": random(filters)}, kinds=["norm pointwise"], threads=threads)


@pytest.mark.parametrize("operands", ["x gate", "gate x"])
@pytest.mark.parametrize("gates", [1, 3])
def test_gate(operands, gates):
    feed = {"x": random(3, 70, 9, 10), "gate": random(gates, 70, 1, 1), "shared": random(1, 24, 1, 1)}
    feed["x"][1, 5, 2, 3], feed["x"][2, 69, 8, 9] = np.nan, np.inf
    nodes = [node("Mul", operands, "a"), node("Conv", "a w", "c"), node("Add", "c shared", "y")]
    weights, layouts = {"w": random(24, 70, 1, 1) / 8}, ["row_major", "gaps"]
    check_with_reference(nodes, feed, weights, kinds=["gate pointwise"], layouts=layouts, threads=2)


@pytest.mark.parametrize(
    ("before", "window", "outputs"),
    [
        ([NORM, node("Relu", "n", "a")], {}, "y a"),
        ([NORM, node("Relu", "n", "a")], {}, "y n"),
        ([NORM, node("Tanh", "n", "a")], {}, "y"),
        ([NORM, node("Relu", "n", "a")], {"pads": [1, 0, 0, 0]}, "y"),
        ([NORM, node("Relu", "n", "a")], {"strides": [1, 2]}, "y"),
        ([node("Mul", "x x", "a")], {}, "y"),
        ([node("Mul", "x by_column", "a")], {}, "y"),
        ([node("Mul", "x by_pixel", "a")], {}, "y"),
        ([node("Mul", "first gate", "a")], {}, "y"),
        ([node("Add", "x gate", "a")], {}, "y"),
    ],
)
def test_near_misses(before, window, outputs):
    shapes = {"x": (2, 12, 12, 12), "by_column": (12,), "by_pixel": (2, 1, 12, 12), "gate": (2, 12, 1, 1)}
    shapes["first"] = (1, 12, 12, 12)
    feed = {name: random(*shapes[name]) for each in before for name in each.input if name in shapes}
    weights = norm_weights(12) | {"w": random(20, 12, 1, 1)}
    nodes = [*before, node("Conv", "a w", "y", **window)]
    kinds = ["elementwise", *["border"] * ("pads" in window), "pointwise"]
    kinds = None if "strides" in window else kinds  # a pass moves the stride up the graph
    check_with_reference(nodes, feed, weights, outputs, layouts=["channels_last"], kinds=kinds)
