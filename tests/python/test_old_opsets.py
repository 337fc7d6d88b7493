"""An old version's meaning is chosen at load. Backends and analyses must follow it, and keep their fast paths."""

import numpy as np
import pytest
from support import assert_close, make_model, node, open_session, random, require_backend, run_onnxruntime, run_whole

F32 = np.float32
HEADS = {name: random(2, 4, 9, 8, seed=i) for i, name in enumerate("qkv")}


def softmax(x, axes):
    raised = np.exp(x.astype(np.float64))
    return (raised / raised.sum(axes, keepdims=True)).astype(F32)


def attention(opset, **axis):
    nodes = [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q kt", "s"),
        node("Softmax", "s", "p", **axis),
        node("MatMul", "p v", "y"),
    ]
    return make_model(nodes, HEADS, "y", opset=opset)


@pytest.mark.parametrize("backend", ["reference", "cpu", "opencl"])
@pytest.mark.parametrize(
    ("opset", "axis", "axes"),
    [(11, {}, (1, 2, 3)), (11, {"axis": -2}, (2, 3)), (13, {}, (3,)), (13, {"axis": -2}, (2,))],
)
def test_softmax_of_an_input_whose_rank_is_not_declared(backend, opset, axis, axes):
    require_backend(backend)
    x = random(2, 3, 4, 5)
    model = make_model([node("Softmax", "x", "y", **axis)], {"x": (F32, None)}, "y", opset=opset)
    assert_close(run_whole(backend, model, {"x": x}), [softmax(x, axes)])


@pytest.mark.parametrize(
    ("opset", "axis", "is_fused"),
    [(11, {"axis": 3}, True), (11, {"axis": -1}, True), (13, {}, True), (11, {}, False), (11, {"axis": 2}, False)],
)
def test_attention_is_fused_where_softmax_takes_the_last_axis_alone(opset, axis, is_fused):
    model = attention(opset, **axis)
    session = open_session(model, backends=["cpu"])
    assert_close(session.run(None, HEADS), run_onnxruntime(model, HEADS))
    assert ("attention" in [step["kind"] for step in session.trace(HEADS)]) == is_fused


@pytest.mark.parametrize("vendor", ["openvino", "onnxruntime"])
@pytest.mark.parametrize("axis", [1, 3])
def test_a_vendor_takes_an_old_model_in_one_segment(vendor, axis):
    require_backend(vendor)
    model = attention(11, axis=axis)
    session = open_session(model, backends=[vendor], require_full=True)
    assert_close(session.run(None, HEADS), run_onnxruntime(model, HEADS))
    assert [segment["backend"] for segment in session.report()["segments"]] == [vendor]


@pytest.mark.parametrize(("opset", "runs"), [(11, 1), (13, 2)])
def test_a_batch_is_not_split_if_an_old_softmax_flattens_its_axis(opset, runs):
    nodes = [node("Transpose", "x", "t", perm=[1, 0]), node("Softmax", "t", "y", axis=0)]
    model, feed = make_model(nodes, {"x": (F32, ["N", 4])}, "y", opset=opset), {"x": random(6, 4)}
    session = open_session(model, batch_split=2)
    assert_close(session.run(None, feed), run_onnxruntime(model, feed))
    assert session.stats()["runs"] == runs


@pytest.mark.parametrize("opset", [2, 6, 10])
def test_padding_joins_a_convolution_at_old_opsets(opset):
    nodes = [node("Pad", "x", "padded", pads=[0, 0, 1, 2, 0, 0, 2, 1], name="padding"), node("Conv", "padded w", "y")]
    feed, weights = {"x": random(1, 4, 6, 6)}, {"w": random(8, 4, 3, 3)}
    session = open_session(make_model(nodes, feed, "y", weights, opset=opset), backends=["cpu"])
    assert_close(session.run(None, feed), run_onnxruntime(make_model(nodes, feed, "y", weights, opset=10), feed))
    assert all(step["name"] != "padding" for step in session.trace(feed))


@pytest.mark.parametrize("backend", ["reference", "cpu", "opencl"])
@pytest.mark.parametrize(("opset", "alpha", "gamma"), [(5, 1.6732, 1.0507), (6, 1.6732632, 1.050701)])
def test_the_defaults_of_an_attribute_are_those_of_the_nodes_version(backend, opset, alpha, gamma):
    require_backend(backend)
    x = random(50)
    (got,) = run_whole(backend, make_model([node("Selu", "x", "y")], {"x": x}, "y", opset=opset), {"x": x})
    np.testing.assert_allclose(got, gamma * np.where(x > 0, x, alpha * np.expm1(x.astype(np.float64))), 3e-6)
