"""RNN, GRU and LSTM on `cpu`, against ONNX Runtime."""

import numpy as np
import pytest
from cpu_support import check, ints
from support import make_model, node, open_session, random, run_onnxruntime

import ferrule

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]
LAYOUTS = ["row_major", "scrambled"]


def layer(op, steps, batch, hidden, direction="bidirectional", **attributes):
    """The node with all its inputs but peepholes, its feed and its weights."""
    count, width = 1 + (direction == "bidirectional"), GATES[op] * hidden
    weights = {
        "w": random(count, width, 9) / 3,
        "r": random(count, width, hidden) / hidden**0.5,
        "b": random(count, 2 * width),
    }
    states = {name: random(count, batch, hidden, seed=i) for i, name in enumerate(["h", "c"][: 1 + (op == "LSTM")])}
    feed = {"x": random(steps, batch, 9), "lengths": np.full(batch, steps, np.int32)} | states
    outputs = ["y", *(f"last_{name}" for name in states)]
    made = node(
        op, ["x", "w", "r", "b", "lengths", *states], outputs, hidden_size=hidden, direction=direction, **attributes
    )
    return made, feed, weights


def check_layer(made, feed, weights, **settings):
    outputs = " ".join(filter(None, made.output))
    check([made], feed, weights, outputs, kinds=["recurrent"], layouts=LAYOUTS, threads=2, **settings)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_cells(op, attributes, direction):
    for steps, batch, hidden in [(1, 1, 1), (6, 1, 83), (7, 1, 48), (4, 15, 37)]:
        made, feed, weights = layer(op, steps, batch, hidden, direction, **attributes)
        if batch > 1:
            feed["lengths"] = (np.arange(batch) % (steps + 1)).astype(np.int32)
        check_layer(made, feed, weights)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
def test_optional_inputs_and_outputs_left_out(op, attributes):
    made, feed, weights = layer(op, 5, 2, 20, **attributes)
    del made.input[3:], made.output[2:]
    made.output[0] = ""
    check_layer(made, {"x": feed["x"]}, weights)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
def test_batch_first(op, attributes):
    made, feed, weights = layer(op, 5, 3, 20, **attributes)
    y, *states = run_onnxruntime(make_model([made], feed, made.output, weights), feed)
    feed = {name: array.swapaxes(0, 1) if array.ndim > 1 else array for name, array in feed.items()}
    expected = [y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    check_layer(layer(op, 5, 3, 20, layout=1, **attributes)[0], feed, weights, expected=expected)


@pytest.mark.parametrize(
    "attributes",
    [
        {"clip": 0.5},
        {"input_forget": 1},
        {"activations": ["HardSigmoid", "Relu", "Sigmoid"], "activation_alpha": [0.3], "activation_beta": [0.4]},
    ],
)
def test_unusual_lstm_with_peepholes(attributes):
    made, feed, weights = layer("LSTM", 4, 2, 21, "forward", **attributes)
    made.input.append("p")
    check_layer(made, feed, weights | {"p": random(1, 63)})


def test_large_weights_are_shared_among_threads():
    check_layer(*layer("GRU", 2, 1, 450, "forward"))


def test_the_next_layer_reads_the_result_as_it_lies():
    made, feed, weights = layer("LSTM", 5, 3, 16)
    nodes = [made, node("Transpose", "y", "t", perm=[0, 2, 1, 3]), node("Reshape", "t shape", "z")]
    session = open_session(make_model(nodes, feed, "z", weights | {"shape": ints(5, 3, 32)}))
    assert session.trace(feed)[-1]["kind"] == "recurrent"


@pytest.mark.parametrize("length", [-1, 6])
def test_a_bad_length_is_refused(length):
    made, feed, weights = layer("GRU", 5, 1, 4, name="memory")
    with pytest.raises(ferrule.InvalidArgumentError, match=f"memory.*length of {length}"):
        open_session(make_model([made], feed, "y", weights)).run(None, feed | {"lengths": np.int32([length])})
