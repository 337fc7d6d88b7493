"""Replaced weights and fixed dimensions are part of the model: caches tell them apart, and bundles keep them."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_close, make_model, node, open_session, random

import ferrule

pytestmark = pytest.mark.usefixtures("in_own_folder")

X, WEIGHTS = random(8, 300), [random(300, 300, seed=seed) for seed in range(3)]


def saved(**keywords):
    model = make_model([node("MatMul", "x w", "y")], {"x": (np.float32, ["N", 300])}, "y", {"w": WEIGHTS[0]})
    onnx.save(model, "model.onnx", **keywords)
    return "model.onnx"


def replacing(weight, name="w"):
    options = ferrule.SessionOptions()
    options.add_initializer(name, ferrule.OrtValue.ortvalue_from_numpy(weight))
    return options


def check(session, weight):
    assert_close(session.run(None, {"x": X}), [X.astype(np.float64) @ weight])
    session.wait()
    return session


def test_the_disk_cache_tells_replacements_apart():
    path = saved()
    for is_cached in False, True:
        for options, weight in zip([None, *map(replacing, WEIGHTS[1:])], WEIGHTS, strict=True):
            session = check(open_session(path, sess_options=options), weight)
            assert (session.stats()["disk_hits"] > 0) == is_cached


def test_weights_from_memory_reach_the_disk_only_on_request(tmp_path, monkeypatch):
    monkeypatch.delenv("FERRULE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    check(open_session(saved(), sess_options=replacing(WEIGHTS[1])), WEIGHTS[1])
    assert not (tmp_path / "home").exists()
    check(open_session("model.onnx", sess_options=replacing(WEIGHTS[1], "another")), WEIGHTS[0])
    assert (tmp_path / "home").exists()


def test_a_session_copies_its_replacements():
    weight = WEIGHTS[1].copy()
    session = open_session(saved(), sess_options=replacing(weight))
    weight[:] = 0
    check(session, WEIGHTS[1])


@pytest.mark.parametrize("how", ["value", "file", "folder"])
def test_bundles_and_pickles_keep_them(how, tmp_path):
    path, options = saved(save_as_external_data=True, location="data"), ferrule.SessionOptions()
    (tmp_path / "data").unlink()
    options.add_free_dimension_override_by_name("N", 8)
    if how == "value":
        options.add_external_initializers(["w"], [ferrule.OrtValue.ortvalue_from_numpy(WEIGHTS[1])])
    elif how == "file":
        options.add_external_initializers_from_files_in_memory(["data"], [memoryview(WEIGHTS[1])], [WEIGHTS[1].nbytes])
    else:
        (tmp_path / "folder").mkdir()
        WEIGHTS[1].tofile("folder/data")
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", "folder")
    session = check(open_session(path, sess_options=options), WEIGHTS[1])
    session.save("model.ferrule")
    assert (tmp_path / "model.ferrule").read_bytes()[8] == 2  # which release 0.1.0 refuses
    for twin in open_session("model.ferrule"), pickle.loads(pickle.dumps(session)):
        assert check(twin, WEIGHTS[1]).get_inputs()[0].shape == [8, 300]


def test_the_weights_of_a_bundle_cannot_be_replaced():
    open_session(saved()).save("model.ferrule")
    with pytest.raises(ferrule.UnsupportedError, match="is a bundle"):
        open_session("model.ferrule", sess_options=replacing(WEIGHTS[1]))


def test_data_in_a_folder_cannot_lead_out_of_it(tmp_path):
    path, options = saved(save_as_external_data=True, location="data"), ferrule.SessionOptions()
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "data").symlink_to(tmp_path / "data")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", "folder")
    for model in path, (tmp_path / path).read_bytes():
        with pytest.raises(ferrule.InvalidModelError, match="outside the model's folder"):
            open_session(model, sess_options=options)


def test_strings_and_narrow_types_can_be_replaced():

    for old, new in (
        (np.array(["a"], object), np.array(["é", ""], object)),
        (np.array([1], ml_dtypes.int4), np.array([-8, 7, 3], ml_dtypes.int4)),
    ):
        model = make_model([node("Identity", "w", "y")], {}, "y", {"w": old})
        assert open_session(model, sess_options=replacing(new)).run(None, {})[0].tolist() == new.tolist()
