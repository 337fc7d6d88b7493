"""Plain loops are the last resort, and reports own up to them."""

import numpy as np
import pytest
from support import assert_close, make_model, node, open_session, random, require_backend, run_onnxruntime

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
    assert "100.0% of the arithmetic" in open_session(model).summary()


def test_the_report_names_the_operators_that_ran_in_plain_loops():
    nodes = [node("Neg", "x", "n"), node("Abs", "n", "y")]
    session = open_session(make_model(nodes, {"x": (F32, [64])}, "y"), exclude_ops=["Abs"])
    assert session.report()["plain_loops"] is None
    session.run(None, {"x": random(64)})
    plain = session.report()["plain_loops"]
    assert plain["operators"] == {"Abs": plain["time_share"]}
    assert 0 < plain["time_share"] <= 1
