"""Plain loops are the last resort, and reports own up to them."""

import numpy as np
import pytest
from support import assert_close, make_model, node, open_session, random, require_backend, run_onnxruntime

import ferrule

F32, F64 = np.float32, np.float64


def deformed(side, declared=None):
    """A heavy node that `cpu` lacks, since it is in float64."""
    feed = {"x": random(1, 8, side, side, dtype=F64), "shifts": random(1, 18, side - 2, side - 2, dtype=F64)}
    inputs = {name: (F64, [declared or 1, *value.shape[1:]]) for name, value in feed.items()}
    weights = {"w": random(8, 8, 3, 3, dtype=F64)}
    return make_model([node("DeformConv", "x w shifts", "y")], inputs, "y", weights), feed


@pytest.mark.parametrize(
    ("side", "batch", "options", "backend"),
    [
        (16, None, {}, "onnxruntime"),
        (4, "batch", {}, "onnxruntime"),
        (4, None, {}, "reference"),
        (16, None, {"backends": ["cpu"]}, "reference"),
        (16, None, {"device": "reference"}, "reference"),
        (16, None, {"exclude_ops": ["DeformConv"]}, "reference"),
    ],
)
def test_a_heavy_node_that_cpu_lacks_goes_to_onnxruntime(side, batch, options, backend):
    require_backend("onnxruntime")
    model, feed = deformed(side, batch)
    session = open_session(model, **options)
    assert [each["backend"] for each in session.report()["segments"]] == [backend]
    assert_close(session.run(None, feed)[0], run_onnxruntime(model, feed)[0])
    assert ("last resort" in session.summary()) == (backend == "onnxruntime")


def test_a_nan_spreads_no_further_for_having_gone_to_onnxruntime():
    model, feed = deformed(16)
    feed["x"][0, 0, 0, 0], feed["shifts"][:, :, 8:] = np.nan, 100  # these rows sample nothing
    (y,) = open_session(model).run(None, feed)
    assert np.isnan(y).any() and not y[:, :, 8:].any()


def test_a_frozen_session_needs_no_engine_for_a_heavy_node():
    model, feed = deformed(16)
    assert_close(open_session(model, compile_mode="frozen").run(None, feed)[0], run_onnxruntime(model, feed)[0])


def test_a_run_that_onnxruntime_fails_gets_the_answer_or_the_error_of_reference():
    require_backend("onnxruntime")
    inputs = {"x": (np.uint8, [1, 1, None, None]), "w": (np.uint8, [None, 1, 2, 2]), "zeros": (np.uint8, [None])}
    convolution = node("ConvInteger", ["x", "w", "", "zeros"], "y")  # ONNX Runtime takes only one zero point
    session = open_session(make_model([convolution], inputs, {"y": (np.int32, None)}))
    assert [each["backend"] for each in session.report()["segments"]] == ["onnxruntime"]
    feed = {"x": np.ones((1, 1, 2, 2), np.uint8), "w": np.full((2, 1, 2, 2), 5, np.uint8), "zeros": np.uint8([1, 2])}
    assert session.run(None, feed)[0].ravel().tolist() == [16, 12]
    with pytest.raises(ferrule.InvalidArgumentError, match="does not fit"):
        session.run(None, feed | {"x": feed["x"][:, :, :1]})


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_recurrent_operators_in_float64_do_not_go_to_onnxruntime(op, gates):
    def model(dtype):
        weights = {"w": np.full((1, 2 * gates, 3), 0.25, dtype), "r": np.full((1, 2 * gates, 2), 0.5, dtype)}
        return make_model([node(op, "x w r", "y", hidden_size=2)], {"x": (dtype, ["time", 1, 3])}, "y", weights)

    session, x = open_session(model(F64)), random(4, 1, 3)
    assert "onnxruntime" not in [each["backend"] for each in session.report()["segments"]]
    assert_close(session.run(None, {"x": x.astype(F64)})[0].astype(F32), run_onnxruntime(model(F32), {"x": x})[0])


def test_it_stays_on_reference_without_onnxruntime():
    model, feed = deformed(16)
    session = open_session(model, onnxruntime={"library": "/dev/null"})
    assert [each["backend"] for each in session.report()["segments"]] == ["reference"]
    assert_close(session.run(None, feed)[0], run_onnxruntime(model, feed)[0])


def test_the_summary_never_rounds_plain_loops_away():
    nodes = [node("MatMul", "x w", "p"), node("Abs", "p", "y")]
    model = make_model(nodes, {"x": (F32, [8, 2048])}, "y", {"w": random(2048, 8)})
    summary = open_session(model, exclude_ops=["Abs"]).summary()
    assert "of the arithmetic" not in summary
    assert "plain loops, which may take most of the time" in summary
    session = open_session(model)
    assert "of the arithmetic" not in session.summary()
    session.run(None, {"x": random(8, 2048)})
    assert "100.0% of the arithmetic" in session.summary()


@pytest.mark.parametrize("last", ["Identity", "StringNormalizer"])
def test_the_summary_warns_only_of_nodes_that_could_be_slow(last):
    nodes = [
        node("Softmax", "x", "scores"),
        node("ZipMap", "scores", "maps", domain="ai.onnx.ml", classlabels_strings=["a", "b"]),
        node("ArgMax", "scores", "best", axis=1, keepdims=0),
        node("Gather", "labels best", "picked"),
        node(last, "picked", "label"),
    ]
    weights = {"labels": np.array(["a", "b"], object)}
    model = make_model(nodes, {"x": (F32, [8, 2])}, "label maps", weights, opsets={"ai.onnx.ml": 1})
    summary = open_session(model).summary()
    assert "on reference" in summary
    assert "100.0% of the arithmetic" not in summary
    assert ("plain loops" in summary) == (last == "StringNormalizer")


def test_the_report_names_the_operators_that_ran_in_plain_loops():
    nodes = [node("Neg", "x", "n"), node("Abs", "n", "y")]
    session = open_session(make_model(nodes, {"x": (F32, [64])}, "y"), exclude_ops=["Abs"])
    assert session.report()["plain_loops"] is None
    session.run(None, {"x": random(64)})
    plain = session.report()["plain_loops"]
    assert plain["operators"] == {"Abs": plain["time_share"]}
    assert 0 < plain["time_share"] <= 1
