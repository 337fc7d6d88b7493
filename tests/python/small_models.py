"""Two small networks, spelled as exporters spell them, for ONNX Runtime's optimisers and quantisers to work on."""

import numpy as np
from support import make_model, node, random


def operators_of(model):
    return {each.op_type for each in model.graph.node}


def convolutional_model(seed=0):
    """The model and a feed."""
    nodes = [
        node("Conv", "x w1 b1", "c1", pads=[1, 1, 1, 1]),
        node("Relu", "c1", "r1"),
        node("MaxPool", "r1", "p1", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", "p1 w2 b2", "c2", pads=[1, 1, 1, 1], group=16),
        node("LeakyRelu", "c2", "r2", alpha=0.1),
        node("Add", "r2 p1", "sum"),
        node("Sigmoid", "sum", "gate"),
        node("Mul", "sum gate", "gated"),
        node("Concat", "gated p1", "joined", axis=1),
        node("AveragePool", "joined", "p2", kernel_shape=[3, 3]),
        node("GlobalAveragePool", "p2", "p3"),
        node("Flatten", "p3", "flat"),
        node("Gemm", "flat w3 b3", "y", transB=1),
    ]
    weights = {"w1": random(16, 3, 3, 3) / 5, "w2": random(16, 1, 3, 3) / 3, "w3": random(50, 32) / 5}
    weights |= {"b1": random(16) / 4, "b2": random(16, seed=1) / 4, "b3": random(50) / 4}
    feed = {"x": random(4, 3, 12, 12, seed=seed)}
    return make_model(nodes, feed, {"y": (np.float32, [4, 50])}, weights, opset=17), feed


def transformer_model():
    """One layer of a BERT encoder, and a feed."""
    nodes, weights = [], {}

    def add(op, inputs, **attributes):
        name = f"{op}{len(nodes)}"
        nodes.append(node(op, inputs, [name], name=name, **attributes))
        return name

    def constant(array):
        name = f"weight{len(weights)}"
        weights[name] = array
        return name

    def learned(*shape, scale=0.2):
        return constant(scale * random(*shape, seed=len(weights)))

    def dense(x, inputs, outputs):
        return add("Add", [add("MatMul", [x, learned(inputs, outputs)]), learned(outputs)])

    def norm(x):
        return add("LayerNormalization", [x, learned(32, scale=1), learned(32)], axis=-1, epsilon=1e-5)

    def heads(x, order):
        return add("Transpose", [add("Reshape", [dense(x, 32, 32), constant(np.array([0, 0, 4, 8]))])], perm=order)

    def scalar(value):
        return constant(np.float32(value))

    x = norm(add("Add", [add("Gather", [learned(40, 32), "tokens"]), learned(1, 12, 32)]))
    mask = add("Unsqueeze", [add("Unsqueeze", ["mask", constant(np.array([1]))]), constant(np.array([2]))])
    penalties = add("Mul", [add("Sub", [scalar(1), add("Cast", [mask], to=1)]), scalar(-10000)])
    scores = add("Div", [add("MatMul", [heads(x, [0, 2, 1, 3]), heads(x, [0, 2, 3, 1])]), scalar(8**0.5)])
    mixed = add("MatMul", [add("Softmax", [add("Add", [scores, penalties])], axis=3), heads(x, [0, 2, 1, 3])])
    joined = add("Reshape", [add("Transpose", [mixed], perm=[0, 2, 1, 3]), constant(np.array([0, 0, 32]))])
    x = norm(add("Add", [dense(joined, 32, 32), x]))
    wide = dense(x, 32, 64)
    gate = add("Add", [add("Erf", [add("Div", [wide, scalar(2**0.5)])]), scalar(1)])
    y = norm(add("Add", [dense(add("Mul", [add("Mul", [wide, gate]), scalar(0.5)]), 64, 32), x]))
    feed = {"tokens": np.arange(24).reshape(2, 12) * 7 % 40, "mask": (np.arange(12) < [[12], [7]]).astype(np.int64)}
    return make_model(nodes, feed, {y: (np.float32, [2, 12, 32])}, weights, opset=17), feed
