"""Operators that are spelled out, and near-misses of them, on `cpu`."""

import ast

import numpy as np
import pytest
from cpu_support import check, ints
from support import make_model, node, open_session, random

OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Div: "Div", ast.Pow: "Pow"}


def spell(formula, constant_shape=()):
    """The nodes and constants of a Python expression, whose result is "y". Calls are operators."""
    nodes, weights = [], {}

    def emit(tree):
        name = ast.unparse(tree)
        match tree:
            case ast.Constant() | ast.UnaryOp():
                weights[name] = np.full(constant_shape, ast.literal_eval(tree), np.float32)
            case ast.BinOp() | ast.Call():
                is_call = isinstance(tree, ast.Call)
                inputs = [emit(each) for each in (tree.args if is_call else [tree.left, tree.right])]
                attributes = {each.arg: ast.literal_eval(each.value) for each in tree.keywords} if is_call else {}
                if all(each.output[0] != name for each in nodes):
                    nodes.append(
                        node(tree.func.id if is_call else OPERATORS[type(tree.op)], inputs, [name], **attributes)
                    )
        return name

    emit(ast.parse(formula, mode="eval").body)
    nodes[-1].output[0] = "y"
    return nodes, weights


def check_activation(formula, kinds, constant_shape=()):
    """Only an activation that is one node can be absorbed into the product before it."""
    nodes, weights = spell(formula, constant_shape)
    nodes.insert(0, node("MatMul", "a w", "x"))
    check(
        nodes, {"a": random(5, 9)}, weights | {"w": random(9, 21)}, kinds=kinds, layouts=["row_major"], tolerance=2e-6
    )


@pytest.mark.parametrize(
    "formula",
    [
        "x * (Erf(x / 1.4142135) + 1) * 0.5",
        "(0.5 * x) * (1 + Erf(0.70710678 * x))",
        "x * ((1 + Erf(x / 1.4142135)) / 2)",
        "0.5 * x * (1 + Tanh(0.7978846 * (x + 0.044715 * x ** 3)))",
        "x * 0.5 * (1 + Tanh(0.79788456 * x * (1 + 0.044715 * x * x)))",
        "x * Sigmoid(x)",
        "Sigmoid(1.702 * x) * x",
        "x * HardSigmoid(x, alpha=0.1666667)",
        "x * Clip(x + 3, 0, 6) / 6",
        "x * (Clip(3 + x, 0, 6) / 6)",
    ],
)
def test_activations_are_recognised(formula):
    check_activation(formula, ["dense"])


@pytest.mark.parametrize(
    "formula",
    [
        "x * (Erf(x / 1.4143) + 1) * 0.5",
        "x * (Erf(x / 1.4142135) + 1.001) * 0.5",
        "x * (1 - Erf(x / 1.4142135)) * 0.5",
        "x * (Erf(1.4142135 / x) + 1) * 0.5",
        "0.5 * x * (1 + Tanh(0.7978846 * (x + 0.0447 * x ** 3)))",
        "0.5 * x * (1 + Tanh(0.7978846 * (x + 0.044715 * x ** 2)))",
        "x * Sigmoid(x + 0.01)",
        "x * HardSigmoid(x)",
        "x * Clip(x + 3, 0, 5) / 6",
        "x * Clip(x + 3, 1, 6) / 6",
    ],
)
def test_near_misses_are_left_as_written(formula):
    check_activation(formula, ["dense", "elementwise"])


def test_constants_still_raise_the_rank():
    check_activation("x * Sigmoid(x * 2)", ["dense"], (1, 1, 1))


def test_an_inner_value_is_still_an_output():
    nodes, weights = spell("x * (Erf(x / 1.4142135) + 1) * 0.5")
    nodes[1].output[0] = nodes[2].input[0] = "inner"
    check(nodes, {"x": random(3, 7)}, weights, "y inner")


def layer_norm(axis, variance_axis=None, square="{} ** 2", keep=1):
    centred = f"(x - ReduceMean(x, axes=[{axis}], keepdims={keep}))"
    variance_axis = axis if variance_axis is None else variance_axis
    return f"{centred} / Sqrt(ReduceMean({square.format(centred, centred)}, axes=[{variance_axis}]) + 0.001)"


@pytest.mark.parametrize(
    ("formula", "kinds"),
    [
        (f"{layer_norm(-1)} * row + row", ["layer_norm"]),
        (f"row * ({layer_norm(-1, square='{} * {}')})", ["layer_norm"]),
        (f"{layer_norm(1)} * channel + channel", ["layer_norm", "elementwise"]),
        (f"{layer_norm(-1)} * channel", ["layer_norm", "elementwise"]),
        (layer_norm(-2), ["layer_norm"]),
        (layer_norm(3), ["layer_norm"]),
        (layer_norm(0), ["layer_norm"]),
        ("row * (x * (1 / Sqrt(ReduceMean(x ** 2, axes=[-1]) + 0.1)))", ["rms_norm"]),
        ("Reciprocal(Sqrt(0.1 + ReduceMean(x * x, axes=[-1]))) * x", ["rms_norm"]),
        ("x * (ReduceMean(x * x, axes=[-1]) + 0.1) ** -0.5", ["rms_norm"]),
        (layer_norm(-2, -1), ["reduce", "elementwise", "rms_norm"]),
        (layer_norm(-1, keep=0), ["reduce", "elementwise", "rms_norm"]),
        (layer_norm(-1, square="{} ** 4"), ["reduce", "elementwise", "reduce", "elementwise", "elementwise"]),
        ("x * Sqrt(ReduceMean(x * x, axes=[-1]) + 0.1)", ["elementwise", "reduce", "elementwise", "elementwise"]),
    ],
)
def test_normalisation(formula, kinds):
    nodes, weights = spell(formula)
    weights |= {"row": random(6), "channel": random(6, 1, 1)}
    check(nodes, {"x": random(6, 6, 6, 6)}, weights, kinds=kinds, opset=17)


@pytest.mark.parametrize(
    ("pads", "value", "mode", "folds"),
    [
        ((0, 0, 0, 1, 0, 0, 2, 1), 0, "constant", True),
        ((0, 0, 0, 1, 0, 0, 2, 1), 1, "constant", False),
        ((0, 0, 0, 1, 0, 0, 2, 1), 0, "edge", False),
        ((1, 0, 0, 1, 0, 0, 2, 1), 0, "constant", False),
        ((0, 0, -1, 1, 0, 0, 2, 1), 0, "constant", False),
    ],
)
def test_padding_before_a_convolution(pads, value, mode, folds):
    nodes = [
        node("Pad", "x pads value", "p", mode=mode, name="padding"),
        node("Conv", "p w", "y", pads=[1, 0, 0, 2], strides=[2, 1]),
    ]
    feed, weights = (
        {"x": random(1, 4, 7, 6)},
        {"pads": ints(*pads), "value": np.float32(value), "w": random(5, 4, 3, 3)},
    )
    check(nodes, feed, weights)
    steps = open_session(make_model(nodes, feed, "y", weights)).trace(feed)
    assert folds == all(step["name"] != "padding" for step in steps)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 7), (2, 3, 4, 7)]),
        ("abc,cde->abde", [(2, 5, 7), (7, 3, 4)]),
        ("abcd,cde->abe", [(2, 5, 3, 4), (3, 4, 9)]),
        ("...qd, ...kd -> ...qk", [(2, 3, 5, 7), (3, 4, 7)]),
        ("q...d,dk->k...q", [(5, 2, 3, 7), (7, 4)]),
        ("ij,jk", [(3, 1), (5, 4)]),
        ("ij,jk", [(3, 5), (1, 4)]),
        ("i,j->ji", [(3,), (4,)]),
        ("bi,bi->b", [(3, 19), (1, 19)]),
        ("i,i", [(9,), (9,)]),
        ("iij,kl->jl", [(3, 3, 4), (5, 2)]),
        ("bn,anm,bm->ba", [(2, 5), (3, 5, 4), (2, 4)]),
        ("ijk->ki", [(3, 4, 5)]),
        ("...ii->...i", [(2, 4, 4)]),
    ],
)
def test_einsum(equation, shapes):
    operands = {f"x{i}": random(*shape, seed=i) for i, shape in enumerate(shapes)}
    expected = [np.asarray(np.einsum(equation, *(array.astype(np.float64) for array in operands.values())))]
    nodes = [node("Einsum", list(operands), "y", equation=equation)]
    for constant in [None, *operands] if len(operands) > 1 else [None]:
        feed = {name: array for name, array in operands.items() if name != constant}
        check(
            nodes,
            feed,
            {constant: operands[constant]} if constant else {},
            expected=expected,
            layouts=["row_major", "scrambled"],
        )
