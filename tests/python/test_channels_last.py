"""Channels-last exports, whose convolutions lie between Transposes."""

import numpy as np
import onnx
import pytest
from cpu_support import ints, run_cpu
from support import assert_close, make_model, node, random, run_cli, run_onnxruntime

pytestmark = pytest.mark.usefixtures("in_own_folder")

FIRST, LAST = [0, 3, 1, 2], [0, 2, 3, 1]
SIZE = 8  # of every axis but the batch, so that a mixed-up axis changes values and not shapes


def convolution(x, y, weights="w", back=LAST, **attributes):
    return [
        node("Transpose", x, f"{y}_in", perm=FIRST),
        node("Conv", f"{y}_in {weights}", f"{y}_out", **attributes),
        node("Transpose", f"{y}_out", y, perm=back),
    ]


def constants():
    shapes = {"w": (SIZE, SIZE, 1, 1), "v": (SIZE, SIZE, 1, 1), "k": (SIZE, SIZE, 3, 3), "wide": (SIZE, 2 * SIZE, 1, 1)}
    shapes |= {"bias": (SIZE,), "scale": (1, 1, 1, SIZE), "by_row": (SIZE, 1, 1), "plane": (SIZE, SIZE)}
    shapes |= {"deep": (1, 1, 1, 1, SIZE)}
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    pads = {"pads": ints(0, 0, 1, 0, 0, 2, 1, 0), "pixels": ints(1, -2), "column": ints(1, 3)}
    pads |= {"to_first": ints(-1, SIZE, 1, 1), "to_last": ints(-1, 1, 1, SIZE), "copied": ints(0, 1, 1, -1)}
    return weights | pads | {"low": np.float32(0), "high": np.float32(0.5)}


def run(nodes, outputs="y"):
    """Holds the answer against ONNX Runtime's. Returns the steps, and the number of Transposes that are left."""
    feed = {"x": random(2, SIZE, SIZE, SIZE)}
    read = {name for each in nodes for name in each.input}
    model = make_model(nodes, feed, outputs, {name: array for name, array in constants().items() if name in read}, 21)
    got, kinds = run_cpu(model, feed)
    assert_close(got, run_onnxruntime(model, feed), 1e-5)
    onnx.save(model, "model.onnx")
    return kinds, run_cli("explain", "model.onnx", "--dump", "sink_transposes").stdout.count("Transpose(")


def test_a_residual_block_is_fused_as_if_it_were_channels_first():
    nodes = [
        *convolution("x", "a"),
        node("Mul", "scale a", "scaled"),
        node("Add", "scaled bias", "shifted"),
        node("Clip", "shifted low high", "b"),
        *convolution("b", "c", "v"),
        node("Add", "c b", "sum"),
        node("Relu", "sum", "d"),
        node("Pad", "d pads", "padded"),
        *convolution("padded", "y", "k"),
    ]
    kinds, transposes = run(nodes)
    assert (kinds, transposes) == (["pointwise", "pointwise", "border", "conv"], 2)


@pytest.mark.parametrize(
    "middle",
    [
        [node("Add", "a by_row", "b")],
        [node("Pad", "a pads", "b", mode="reflect")],
        [node("Concat", "a a", "b", axis=-3)],
        [node("ReduceMean", "a pixels", "mean"), *convolution("mean", "gate", "v"), node("Mul", "a gate", "b")],
        [node("Transpose", "a", "turned", perm=[0, 2, 1, 3]), node("Transpose", "turned", "b", perm=[0, 2, 1, 3])],
    ],
    ids=lambda nodes: nodes[0].op_type,
)
def test_transposes_cancel_across(middle):
    assert run([*convolution("x", "a"), *middle, *convolution("b", "y")])[1] == 2


def test_a_gate_may_be_reshaped_in_place_of_transposed():
    nodes = [
        *convolution("x", "a"),
        node("ReduceMean", "a pixels", "mean"),
        node("Reshape", "mean to_first", "squeezed"),
        node("Conv", "squeezed v", "excited"),
        node("Reshape", "excited to_last", "turned"),
        node("HardSigmoid", "turned", "gate"),
        node("Mul", "a gate", "b"),
        *convolution("b", "y"),
    ]
    kinds, transposes = run(nodes)
    assert transposes == 3, "the first, the last, and one of the single pixel that the mean gives"
    assert "gate pointwise" in kinds


def test_channels_are_joined_and_pixels_averaged():
    nodes = [*convolution("x", "a"), *convolution("x", "b", "v"), node("Concat", "a b", "both", axis=3)]
    nodes += [*convolution("both", "c", "wide"), node("ReduceMean", "c pixels", "y", keepdims=0)]
    assert run(nodes)[1] == 1


@pytest.mark.parametrize(
    "tail",
    [
        [node("Add", "a plane", "y")],
        [node("Add", "a deep", "y")],
        [node("Add", "a x", "y")],
        [node("Add", "a a_out", "y")],
        [*convolution("x", "b", "v", back=[0, 3, 2, 1]), node("Sub", "a b", "y")],
        [*convolution("x", "b", "v", back=[0, 3, 2, 1]), node("Concat", "a b", "y", axis=1)],
        [node("ReduceMean", "a column", "y", keepdims=0)],
        [node("Softmax", "a", "y")],
        [node("Reshape", "a_out to_last", "rows"), node("Add", "rows bias", "y")],
        [node("Reshape", "a_out copied", "y")],
        [node("Transpose", "a", "y")],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_near_misses(tail):
    run([*convolution("x", "a"), *tail], "y a")
