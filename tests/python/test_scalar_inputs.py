"""An input that is declared a scalar takes any shape, as it does in ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support import (
    assert_close,
    make_graph,
    make_model,
    node,
    open_session,
    random,
    require_backend,
    run_cli,
    run_onnxruntime,
)

import ferrule

SHAPES = [(), (1,), (1, 1), (3,), (0,), (2, 2), ()]
INDEX = {"i": (np.int64, [])}


def lookup():
    nodes = [node("Neg", "i", "negated"), node("Gather", "table i", "row"), node("Relu", "row", "positive")]
    nodes += [node("Unsqueeze", "i first", "wrapped"), node("Shape", "row", "shape")]
    return make_model(nodes, INDEX, "negated positive wrapped shape", {"table": random(3, 2), "first": np.int64([0])})


def by_sample_rate():
    """Chooses a branch by a scalar, as Silero VAD does."""
    branches = {
        f"{name}_branch": make_graph([node(op, "x", name)], {}, {name: (np.float32, [4])})
        for name, op in (("then", "Neg"), ("else", "Abs"))
    }
    nodes = [node("Equal", "sr wide", "is_wide"), node("If", "is_wide", "y", **branches)]
    return make_model(nodes, {"x": (np.float32, [4]), "sr": (np.int64, [])}, "y", {"wide": 16000})


@pytest.mark.parametrize("backend", ["cpu", "reference", "onnxruntime", "openvino"])
def test_the_real_shape_reaches_the_outputs(backend):
    require_backend(backend)
    session = open_session(lookup(), backends=[backend], min_segment_size=1)
    for shape in SHAPES:
        feed = {"i": np.ones(shape, np.int64)}
        assert_close(session.run(None, feed), run_onnxruntime(lookup(), feed))


@pytest.mark.parametrize("rate", [[16000], [[8000]]])
def test_every_way_to_run_takes_it(rate, tmp_path):
    feed = {"x": random(4), "sr": np.array(rate)}
    expected = run_onnxruntime(by_sample_rate(), feed)
    session = ferrule.InferenceSession(by_sample_rate())
    assert session.get_inputs()[1].shape == []
    assert_close(session.run(None, feed), expected)
    assert_close(session.submit(None, feed).result(), expected)
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), expected)

    onnx.save(by_sample_rate(), tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **feed)
    run_cli("build", "model.onnx", "in.npz", "-o", "model.ferrule", cwd=tmp_path)
    run_cli("run", "model.ferrule", "-i", "in.npz", "-o", "y.npy", cwd=tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), expected[0])


def test_a_scalar_with_a_default_takes_it_too():
    model = make_model([node("Neg", "x", "y")], {"x": (np.float32, [])}, "y", {"x": np.float32(2)})
    assert_close(open_session(model).run(None, {"x": random(1)}), run_onnxruntime(model, {"x": random(1)}))


def test_what_onnxruntime_refuses_is_refused():
    with pytest.raises(ferrule.InvalidArgumentError):
        open_session(by_sample_rate()).run(None, {"x": random(4), "sr": np.array([16000, 8000])})
    vector = make_model([node("Neg", "x", "y")], {"x": (np.float32, [1])}, "y")
    with pytest.raises(ferrule.InvalidArgumentError, match="wrong shape"):
        open_session(vector).run(None, {"x": np.float32(1)})
