"""Softmax, normalisation and reductions on `cpu`."""

import itertools

import numpy as np
import pytest
from cpu_support import check, ints
from support import make_model, node, open_session, random

SHAPES = [(3, 1, 5), (2, 19, 3, 37), (1, 70, 9, 16)]


def normalised(x, axes, epsilon=1e-5, centred=True):
    x = x.astype(np.float64)
    x = x - x.mean(axes, keepdims=True) if centred else x
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax(op, opset):
    for shape in SHAPES:
        for axis in range(len(shape)):
            check([node(op, "x", "y", axis=axis)], {"x": 5 * random(*shape)}, kinds=["softmax"], opset=opset, threads=2)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
def test_softmax_of_special_values(op):
    x = random(1, 6, 21)
    x[0, 0], x[0, 1, 3:], x[0, 2, 20], x[0, 3, 0], x[0, 4] = -np.inf, -np.inf, np.nan, np.inf, -3e38
    with np.errstate(all="ignore"):
        shifted = x.astype(np.float64) - x.max(-1, keepdims=True)
        logarithm = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    check([node(op, "x", "y")], {"x": x}, expected=[np.exp(logarithm) if op == "Softmax" else logarithm])


@pytest.mark.parametrize("op", ["LayerNormalization", "RMSNormalization"])
def test_layer_norm(op):
    centred = op == "LayerNormalization"
    for shape, axis in itertools.product([*SHAPES, (130, 200)], [-1, 1]):
        x, scale, bias = random(*shape), random(*shape[axis:], seed=1), random(*shape[axis:], seed=2)
        y = normalised(x, tuple(range(axis % len(shape), len(shape))), 0.01, centred) * scale + bias * centred
        nodes = [node(op, "x scale bias" if centred else "x scale", "y", axis=axis, epsilon=0.01)]
        kinds = ["layer_norm" if centred else "rms_norm"]
        check(nodes, {"x": x}, {"scale": scale, "bias": bias}, expected=[y], kinds=kinds, opset=23, threads=2)


@pytest.mark.parametrize("shape", [(8,), (1,), (8, 1), (1, 1, 8), (2, 8, 8)])
def test_layer_norm_with_any_scale(shape):
    x, scale = random(2, 8, 8), random(*shape, seed=1)
    nodes = [node("Add", "x x", "sum"), node("LayerNormalization", "sum scale scale", "y")]
    check(nodes, {"x": x}, {"scale": scale}, "y sum", expected=[normalised(2 * x, -1) * scale + scale, 2 * x])


def test_layer_norm_with_a_large_mean():
    weights = {"scale": random(771), "bias": random(771, seed=1)}
    nodes = [node("LayerNormalization", "x scale bias", "y", epsilon=1e-12)]
    constant = np.repeat(np.float32([[1234], [1234.567]]), 771, 1)
    check(nodes, {"x": constant}, weights, expected=[np.stack([weights["bias"]] * 2)], tolerance=0)
    x = 1000 + random(3, 771)
    check(nodes, {"x": x}, weights, expected=[normalised(x, -1) * weights["scale"] + weights["bias"]], tolerance=1e-4)


@pytest.mark.parametrize("shape", [(2, 6, 5), (1, 3, 71, 67), (2, 102, 13, 11), (3, 6, 1, 1)])
def test_instance_and_group_norm(shape):
    x, channels = 100 + random(*shape), shape[1]
    weights = {"scale": random(channels, seed=1), "bias": random(channels, seed=2)}
    scale, bias = (array.reshape(-1, *[1] * (len(shape) - 2)) for array in weights.values())
    for op, groups in [("InstanceNormalization", channels), ("GroupNormalization", 3)]:
        y = normalised(x.reshape(shape[0], groups, -1), -1).reshape(shape) * scale + bias
        attributes = {"num_groups": groups} if op == "GroupNormalization" else {}
        nodes = [node(op, "x scale bias", "z", **attributes), node("Relu", "z", "y")]
        kinds = ["group_statistics", "elementwise"]
        check(nodes, {"x": x}, weights, expected=[np.maximum(y, 0)], kinds=kinds, tolerance=5e-5, threads=2)


@pytest.mark.parametrize("grouped", [(2, 4, -1), (1, 4, -1), (2, 5, -1)])
def test_group_norm_spelled_with_reshapes(grouped):
    nodes = [
        node("Reshape", "x grouped", "a"),
        node("InstanceNormalization", "a scale scale", "b"),
        node("Reshape", "b shape", "c"),
        node("Mul", "c gamma", "y"),
    ]
    weights = {
        "grouped": ints(*grouped),
        "scale": random(grouped[1]),
        "shape": ints(2, 12, 5, 7),
        "gamma": random(12, 1, 1),
    }
    passes = 1 if grouped == (2, 4, -1) else 2  # only then are the groups whole channels of one image
    check(nodes, {"x": random(2, 12, 5, 7)}, weights, kinds=["group_statistics"] + ["elementwise"] * passes)


@pytest.mark.parametrize("size", [1, 3, 5])
def test_lrn(size):
    check([node("LRN", "x", "y", size=size, alpha=0.5, beta=0.6, bias=2.0)], {"x": random(2, 19, 5, 6)}, kinds=["lrn"])


REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
    "ReduceL1": lambda x, *axes, **keep: np.abs(x).sum(*axes, **keep),
    "ReduceL2": lambda x, *axes, **keep: np.sqrt((x * x).sum(*axes, **keep)),
    "ReduceSumSquare": lambda x, *axes, **keep: (x * x).sum(*axes, **keep),
    "ReduceLogSum": lambda x, *axes, **keep: np.log(x.sum(*axes, **keep)),
    "ReduceLogSumExp": lambda x, *axes, **keep: np.log(np.exp(x).sum(*axes, **keep)),
}


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reductions(op):
    rng = np.random.default_rng(list(op.encode()))
    for shape in [*SHAPES, (2, 99, 5, 7), (1, 35, 900), (2, 3, 20000)]:
        axes = tuple(rng.choice(len(shape), rng.integers(1, len(shape) + 1), replace=False).tolist())
        x, keep = 1 + random(*shape) / 500, int(rng.integers(2))
        y = np.asarray(REDUCTIONS[op](x.astype(np.float64), axes, keepdims=bool(keep)))
        nodes = [node(op, "x axes", "y", keepdims=keep)]
        check(
            nodes,
            {"x": x},
            {"axes": ints(*axes)},
            expected=[y],
            threads=2,
            tolerance=1e-4 if op == "ReduceProd" else 1e-6,
        )


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin", "ReduceSum", "ReduceLogSumExp"])
def test_reductions_of_special_values(op):
    x = random(1, 5, 83)
    x[0, 0], x[0, 1, 3], x[0, 2, 82], x[0, 3, 0] = -np.inf, np.nan, np.nan, np.inf
    with np.errstate(all="ignore"):
        check([node(op, "x axes", "y")], {"x": x}, {"axes": ints(2)}, expected=[REDUCTIONS[op](x, 2, keepdims=True)])


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_places_of_extremes(op, last):
    x = np.round(random(3, 21, 50))
    x[0, 4, 7] = x[0, 9, 7] = x[0, 4, 49] = np.nan
    x[1, 2] = -np.inf
    find = np.argmax if op == "ArgMax" else np.argmin
    for axis in range(3):
        y = x.shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis)
        nodes = [node(op, "x", "y", axis=axis, keepdims=0, select_last_index=last)]
        check(nodes, {"x": x}, expected=[y], kinds=["reduce"])


def test_counting_a_mask_does_not_end_the_segment():
    feed = {"mask": np.array([[1, 1, 0], [1, 0, 0]])}
    model = make_model([node("ReduceSum", "mask axes", "y", keepdims=0)], feed, "y", {"axes": ints(1)})
    assert open_session(model, require_full=True).run(None, feed)[0].tolist() == [2, 1]
