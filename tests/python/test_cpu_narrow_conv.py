"""Convolutions with few results in a group, which have vectors along the rows or along the channels."""

import numpy as np
import pytest
from cpu_support import check
from support import node, random


def random_conv(rng, groups, members, results, widths=(16, 37), rank=None):
    rank = rank or rng.integers(1, 4)
    kernel = rng.choice([1, 2, 3, 7 if rank < 3 else 3], rank)
    strides, dilations = rng.choice([1, 1, 2, 3], rank), rng.integers(1, 3, rank)
    outputs = np.array([2, rng.choice([1, 3, 20 // rank]), rng.choice([*widths, [1100, 90, widths[0]][rank - 1]])])[
        -rank:
    ]
    sizes = (outputs - 1) * strides + (kernel - 1) * dilations + 1
    attributes = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": rng.integers(4, size=2 * rank)}
    feed, weights = {"x": random(rng.integers(1, 3), groups * members, *sizes)}, {}
    (feed if rng.integers(4) == 0 else weights).update(w=random(groups * results, members, *kernel))
    weights["b"] = random(groups * results)
    return node("Conv", "x w b", "a", group=groups, **attributes), feed, weights


@pytest.mark.parametrize(("groups", "members"), [(1, 1), (3, 1), (1, 3), (2, 2)])
def test_few_channels_go_along_the_rows(groups, members):
    rng = np.random.default_rng([groups, members])
    for results in [1, 2, 3, 4]:
        conv, feed, weights = random_conv(rng, groups, members, results)
        check(
            [conv, node("Relu", "a", "y")],
            feed,
            weights,
            kinds=["row conv"],
            layouts=["row_major", "scrambled"],
            threads=2,
        )


def test_planes_stay_planes():
    rng = np.random.default_rng(0)
    for groups, members, results in [(20, 1, 1), (9, 1, 2), (1, 33, 3)]:
        conv, feed, weights = random_conv(rng, groups, members, results, [48])
        check([conv], feed, weights, "a", kinds=["row conv"], layouts=["row_major"], threads=2)


@pytest.mark.parametrize("channels", [13, 32, 70])
def test_many_channels_go_along_the_channels(channels):
    rng = np.random.default_rng(channels)
    for results in [1, 2, 3, 7]:
        conv, feed, weights = random_conv(rng, 1, channels, results)
        weights["scale"] = random(results, *[1] * (feed["x"].ndim - 2))
        nodes = [conv, node("Mul", "a scale", "c"), node("LeakyRelu", "c", "y")]
        kinds = ["dot conv"] if results <= 3 and "w" in weights else None
        check(nodes, feed, weights, kinds=kinds, layouts=[rng.choice(["channels_last", "gaps"])], threads=2)


def test_depthwise_volumes():
    rng = np.random.default_rng(1)
    for results in [1, 2]:
        conv, feed, weights = random_conv(rng, 19, 1, results, [7], rank=3)
        check([conv], feed, weights, "a", kinds=["row conv"], layouts=["channels_last"], threads=2)


def test_residual_after_dot_products():
    feed = {"x": random(2, 16, 5, 21), "skip": random(2, 3, 5, 21)}
    nodes = [node("Conv", "x w", "a", pads=[1] * 4), node("Add", "a skip", "y")]
    check(nodes, feed, {"w": random(3, 16, 3, 3)}, kinds=["dot conv"], layouts=["channels_last", "gaps"])
