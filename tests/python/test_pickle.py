"""A session pickles as its model and its options."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import assert_close, make_model, node, random

import ferrule

X = random(3, 64)


def product(seed=0):
    weights = random(64, 64, seed=seed)
    nodes = [node("MatMul", "x w", "t", name="product"), node("Relu", "t", "y", name="relu")]
    model = make_model(nodes, {"x": (np.float32, ["batch", 64])}, "y", {"w": weights})
    return model, np.maximum(X.astype(np.float64) @ weights, 0)


def answer(session):
    return session.run(None, {"x": X})[0]


def placed(session):
    return {name: segment["backend"] for segment in session.report()["segments"] for name in segment["nodes"]}


def test_a_file_travels_as_its_path_to_a_process_in_another_folder(tmp_path, monkeypatch):
    model, expected = product()
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "modèle 1.onnx", save_as_external_data=True)
    session = ferrule.InferenceSession("modèle 1.onnx")
    monkeypatch.chdir("/")
    assert len(pickle.dumps(session)) < 2000

    code = "import pickle, sys; s, x = pickle.load(sys.stdin.buffer); pickle.dump(s.run(None, x), sys.stdout.buffer)"
    sent = pickle.dumps((session, {"x": X}))
    child = subprocess.run([sys.executable, "-c", code], input=sent, capture_output=True, check=True)
    assert_close(pickle.loads(child.stdout), [expected])


@pytest.mark.parametrize("source", ["proto", "bundle"])
def test_a_model_from_memory_travels_whole(source, tmp_path):
    model, expected = product()
    if source == "bundle":
        ferrule.InferenceSession(model).save(tmp_path / "model.ferrule")
        model = (tmp_path / "model.ferrule").read_bytes()
    session = ferrule.InferenceSession(model)
    for _ in range(2):
        session = pickle.loads(pickle.dumps(session))
        assert_close(answer(session), expected)


def test_a_model_from_memory_is_pickled_without_a_file_on_disk(monkeypatch):
    model, expected = product()
    session, targets = ferrule.InferenceSession(model), []
    save = session.save
    monkeypatch.setattr(session, "save", lambda path: targets.append(os.path.realpath(path)) or save(path))
    assert_close(answer(pickle.loads(pickle.dumps(session))), expected)
    assert [target.partition(":")[0] for target in targets] == ["/memfd"]


@pytest.mark.parametrize("fate", ["deleted", "replaced"])
def test_the_copy_has_the_model_that_was_opened_whatever_became_of_its_file(fate, tmp_path):
    (model, expected), path = product(), tmp_path / "model.onnx"
    onnx.save(model, path)
    session = ferrule.InferenceSession(path)
    path.unlink()
    if fate == "replaced":
        onnx.save(product(seed=1)[0], path)
    assert_close(answer(pickle.loads(pickle.dumps(session))), expected)


def test_options_travel_and_the_receivers_device_block_does_not_apply(tmp_path):
    onnx.save(product()[0], path := tmp_path / "model.onnx")
    settings = ferrule.SessionOptions(intra_op_num_threads=1)
    session = ferrule.InferenceSession(path, settings, exclude_ops=iter(["Relu"]), compile_mode="frozen")
    with ferrule.device("reference"):
        twin = copy.deepcopy(session)
        whole = pickle.dumps(ferrule.InferenceSession(path))
    answer(twin)
    twin.wait()
    assert placed(twin) == {"product": "cpu", "relu": "reference"}
    assert twin.stats()["compiles"] == 0
    assert twin.get_session_options().intra_op_num_threads == 1
    assert set(placed(pickle.loads(whole)).values()) == {"reference"}


def test_nothing_of_this_machines_installation_travels(tmp_path):
    onnx.save(product()[0], path := tmp_path / "model.onnx")
    assert b"site-packages" not in pickle.dumps(ferrule.InferenceSession(path))


def test_a_receiver_without_the_file_is_told_which(tmp_path):
    onnx.save(product()[0], path := tmp_path / "model.onnx")
    pickled = pickle.dumps(ferrule.InferenceSession(path))
    os.remove(path)
    with pytest.raises(ferrule.FileError, match=r"model\.onnx"):
        pickle.loads(pickled)
