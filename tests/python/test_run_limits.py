"""The options that bound a run's memory and time."""

import numpy as np
import pytest
from support import make_graph, make_model, node, open_session, random

import ferrule

BACKENDS = ["cpu", "reference"]


def filled():
    """Two tensors of the fed shape are alive at once."""
    nodes = [node("Expand", "x shape", "wide"), node("Softmax", "wide", "soft"), node("CumSum", "soft axis", "y")]
    return make_model(nodes, {"x": (np.float32, [1]), "shape": (np.int64, [1])}, "y", {"axis": np.int64(0)})


def endless(*body_nodes, outputs=""):
    state = {"turn": (np.int64, []), "go": (np.bool_, []), "state": (np.float32, None)}
    body = make_graph(body_nodes, state, f"go next {outputs}")
    loop = node("Loop", ["", "yes", "x"], f"y {outputs and 'all'}", body=body)
    return make_model([loop], {"x": (np.float32, ["n"])}, f"y {outputs and 'all'}", {"yes": np.bool_(True)})


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_run_is_refused_what_passes_run_bytes(backend):
    session = open_session(filled(), backends=[backend], run_bytes="1MiB")
    for count in (1 << 36, 150_000):
        with pytest.raises(ferrule.LimitExceededError, match=r"run_bytes allows \(1048576\)"):
            session.run(None, {"x": random(1), "shape": np.array([count])})
    kept = [session.run(None, {"x": random(1), "shape": np.array([1 << 15])})[0] for _ in range(20)]
    np.testing.assert_array_equal(kept[-1], np.arange(1, 1 + (1 << 15)) / (1 << 15))


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_do_not_count_against_run_bytes(backend):
    x, w = random(1, 1024), random(1024, 1024)
    model = make_model([node("MatMul", "x w", "y")], {"x": x}, "y", {"w": w})
    (y,) = open_session(model, backends=[backend], run_bytes="256K").run(None, {"x": x})
    np.testing.assert_allclose(y, x.astype(float) @ w, atol=1e-3)


def test_the_parts_of_a_batch_share_run_bytes():
    model = make_model(
        [node("Tile", "x repeats", "y")], {"x": (np.float32, ["n", 4])}, "y", {"repeats": np.array([1, 1000])}
    )
    with pytest.raises(ferrule.LimitExceededError, match="run_bytes"):
        open_session(model, batch_split=4, run_bytes="600K").run(None, {"x": random(64, 4)})


@pytest.mark.parametrize(
    "model",
    [
        endless(node("Concat", "state state", "next", axis=0)),
        endless(node("Neg", "state", "next"), node("Abs", "state", "each"), outputs="each"),
    ],
    ids=["state", "scan output"],
)
def test_a_loop_that_grows_for_ever_meets_run_bytes(model):
    with pytest.raises(ferrule.LimitExceededError, match="run_bytes"):
        open_session(model, run_bytes="1MiB").run(None, {"x": random(100)})


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_endless_loop_meets_run_seconds(backend):
    session = open_session(endless(node("Neg", "state", "next")), backends=[backend], run_seconds=0.05)
    with pytest.raises(ferrule.LimitExceededError, match="run_seconds"):
        session.run(None, {"x": random(3)})
    assert isinstance(session.submit(None, {"x": random(3)}).exception(), ferrule.LimitExceededError)


@pytest.mark.parametrize("text", ["-1", "soon", "nan", "1s"])
def test_run_seconds_must_be_a_number(text):
    with pytest.raises(ferrule.InvalidArgumentError, match="a number of seconds"):
        open_session(filled(), run_seconds=text)
