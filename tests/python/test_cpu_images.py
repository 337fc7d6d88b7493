"""Pooling, resizing and transposed convolution on `cpu`."""

import numpy as np
import pytest
from cpu_support import check, ints
from support import node, random


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_random_pools(op):
    rng = np.random.default_rng(len(op))
    for _ in range(20):
        rank = int(rng.choice([1, 2, 2, 3]))
        kernel, dilations = rng.integers(1, 5, rank), rng.choice([1, 1, 2], rank)
        sizes = (kernel - 1) * dilations + rng.choice([1, 2, 7, [3000, 70, 9][rank - 1]], rank)
        attributes = {
            "kernel_shape": kernel.tolist(),
            "dilations": dilations.tolist(),
            "strides": rng.integers(1, 4, rank).tolist(),
            "pads": rng.integers(np.tile((kernel + 1) // 2, 2)).tolist(),
            "ceil_mode": int(rng.integers(2)),
        }
        if op == "AveragePool":
            attributes["count_include_pad"] = int(rng.integers(2))
        x = random(rng.integers(1, 3), rng.choice([1, 3, 16, 83]), *sizes)
        check([node(op, "x", "y", **attributes)], {"x": x}, kinds=["pool"], threads=2, opset=22)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_max_pool_of_bytes(dtype):
    x = (random(2, 70, 9, 11) * 70).astype(int).astype(dtype)
    check([node("MaxPool", "x", "y", kernel_shape=[3, 2], strides=[2, 1], pads=[1] * 4)], {"x": x}, kinds=["pool"])


def test_max_pool_keeps_nan():
    x = random(1, 3, 6, 6)
    x[0, 0, 0, 0] = x[0, 1, 3, 3] = np.nan
    y = x.reshape(1, 3, 3, 2, 3, 2).max((3, 5))
    check([node("MaxPool", "x", "y", kernel_shape=[2, 2], strides=[2, 2])], {"x": x}, expected=[y])


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool"])
def test_global_pools(op):
    for shape in [(2, 130, 7, 7), (1, 24, 56, 57), (3, 1, 9), (2, 5, 1, 1)]:
        check([node(op, "x", "y")], {"x": random(*shape)}, kinds=["reduce"], threads=2)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric"])
def test_resize(mode, transform):
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    for shape, sizes in [((2, 19, 5, 7), (10, 21)), ((1, 3, 33, 9), (12, 151)), ((1, 40, 16, 17), (16, 5))]:
        nodes = [node("Resize", ["x", "", "", "sizes"], "y", **attributes)]
        check(nodes, {"x": random(*shape)}, {"sizes": ints(*shape[:2], *sizes)}, threads=2)


def test_resize_with_antialiasing_and_in_three_dimensions():
    nodes = [node("Resize", ["x", "", "scales"], "y", mode="linear", antialias=1)]
    check(nodes, {"x": random(1, 5, 30, 40)}, {"scales": np.float32([1, 1, 0.3, 0.25])}, kinds=["resize"] * 2)
    nodes = [node("Resize", ["x", "", "scales"], "y", mode="linear")]
    check(nodes, {"x": random(1, 5, 3, 4, 5)}, {"scales": np.float32([1, 1, 2, 2, 2])}, kinds=["resize"] * 3)


def test_whole_factors_of_nearest_are_a_copy():
    nodes = [
        node("Resize", ["x", "", "scales"], "y", nearest_mode="floor", coordinate_transformation_mode="asymmetric")
    ]
    weights = {"scales": np.float32([1, 1, 2, 3])}
    check(nodes, {"x": random(2, 19, 5, 7)}, weights, kinds=[], layouts=["channels_last", "gaps"])
    check(nodes, {"x": np.arange(60, dtype=np.uint8).reshape(1, 3, 4, 5)}, weights, kinds=[])


def test_random_transposed_convolutions():
    rng = np.random.default_rng(5)
    for _ in range(40):
        rank = int(rng.choice([1, 2, 2, 3]))
        kernel, strides = rng.integers(1, 5, rank), rng.integers(1, 4, rank)
        groups, inputs, outputs = [(1, 5, 1), (1, 8, 70), (3, 4, 5), (19, 1, 1), (1, 16, 16)][rng.integers(5)]
        attributes = {
            "group": groups,
            "strides": strides.tolist(),
            "dilations": rng.choice([1, 1, 2], rank).tolist(),
            "pads": rng.integers(np.tile((kernel + 1) // 2, 2)).tolist(),
            "output_padding": rng.integers(strides).tolist(),
        }
        x = random(rng.integers(1, 4), groups * inputs, *rng.choice([1, 4, [1500, 30, 7][rank - 1]], rank))
        weights = {"w": random(groups * inputs, outputs, *kernel), "b": random(groups * outputs)}
        weights["scale"] = random(groups * outputs, *[1] * rank)
        nodes = [node("ConvTranspose", "x w b", "a", **attributes), node("Mul", "a scale", "c"), node("Tanh", "c", "y")]
        check(nodes, {"x": x}, weights, kinds=["conv_transpose"], layouts=["row_major", "gaps"], threads=2)


@pytest.mark.parametrize("sizes", [(700,), (41, 23)])
def test_transposed_convolution_in_bands_with_a_residual(sizes):
    rank = len(sizes)
    nodes = [node("ConvTranspose", "x w", "a", strides=[2] * rank, pads=[2] * 2 * rank), node("Add", "a skip", "y")]
    feed = {"x": random(2, 3, *sizes), "skip": random(2, 70, *(2 * size for size in sizes))}
    check(nodes, feed, {"w": random(3, 70, *[6] * rank)}, kinds=["conv_transpose"], layouts=["channels_last", "gaps"])
