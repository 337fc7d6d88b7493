"""Saving a session as one file, and opening it elsewhere, later, or damaged."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from cache_models import LARGE, Dense, counts, flip_byte
from decoders import decoder
from support import (
    CPU_ISAS,
    ROOT,
    assert_close,
    make_model,
    node,
    open_session,
    random,
    require_backend,
    run_onnxruntime,
)

import ferrule

WARM = (0, 1, 0)


def save_bundle(dense, path, external=False, **options):
    model = dense.save(path.with_suffix(".onnx"), external)
    session = ferrule.InferenceSession(model, cache_dir="", **options)
    session.build([dense.feed(2), dense.feed(8)], "range")
    session.save(path)
    model.unlink()
    model.with_suffix(".data").unlink(missing_ok=True)
    return path


def manifest_of(path):
    data = path.read_bytes()
    magic, version, file_size, offset, size = struct.unpack_from("<8sI4xqqq", data)
    assert (magic, version, file_size) == (b"\x89FERRULE", 1, len(data))
    return json.loads(data[offset : offset + size])


@pytest.mark.parametrize("width", [64, LARGE])
@pytest.mark.parametrize("external", [False, True])
def test_a_bundle_needs_nothing_else_and_compiles_nothing(tmp_path, width, external):
    dense = Dense(width)
    path = save_bundle(dense, tmp_path / "dense.ferrule", external)
    assert list(tmp_path.iterdir()) == [path]
    for source in [path, path.read_bytes()]:
        assert counts(dense.serve(source, 5, cache_dir="")) == WARM
    assert dense.serve(path, 9, cache_dir="")["stand_in_runs"] == 1


def test_engines_without_profiles_are_saved_too(tmp_path):
    dense = Dense()
    session = ferrule.InferenceSession(dense.model(), cache_dir="")
    dense.check(session, 3)
    session.save(tmp_path / "dense.ferrule")
    assert counts(dense.serve(tmp_path / "dense.ferrule", cache_dir="")) == WARM


def test_the_model_is_kept_verbatim(tmp_path):
    dense = Dense()
    path = save_bundle(dense, tmp_path / "dense.ferrule")
    (source,) = manifest_of(path)["sources"]
    assert path.read_bytes()[source["offset"] :][: source["size"]] == dense.model().SerializeToString()


def test_its_weights_are_shared_through_the_disk_tier_and_it_is_never_mapped(tmp_path, cache_dir):
    dense = Dense(LARGE)
    session = ferrule.InferenceSession(save_bundle(dense, tmp_path / "dense.ferrule"))
    dense.check(session, 3)
    session.wait()
    maps = Path("/proc/self/maps").read_text()
    assert str(cache_dir) in maps
    assert "dense.ferrule" not in maps


def test_an_argument_beats_the_environment_which_beats_the_bundle(tmp_path, monkeypatch):
    dense = Dense()
    path = save_bundle(dense, tmp_path / "dense.ferrule", compile_mode="frozen")
    assert counts(dense.serve(path, 20, cache_dir="")) == (0, 0, 1)
    monkeypatch.setenv("FERRULE_COMPILE_MODE", "strict")
    assert counts(dense.serve(path, 20, cache_dir="")) == (1, 0, 0)
    assert counts(dense.serve(path, 20, cache_dir="", compile_mode="background")) == (1, 0, 1)


@pytest.mark.parametrize("options", [{"cpu_isa": CPU_ISAS[0]}, {"backends": ["reference"]}, {"device": "openvino"}])
def test_elsewhere_it_rebuilds(tmp_path, options):
    if "device" in options:
        require_backend("openvino")
    dense = Dense()
    session = ferrule.InferenceSession(save_bundle(dense, tmp_path / "dense.ferrule"), compile_mode="frozen", **options)
    dense.check(session, 2, 5, 8)
    assert counts(session.stats()) == (1, 0, 0)


def test_it_opens_where_its_backend_is_missing(tmp_path, caplog):
    require_backend("openvino")
    dense = Dense()
    path = save_bundle(dense, tmp_path / "dense.ferrule", backends=["openvino"], min_segment_size=1)
    assert counts(dense.serve(path, 5, cache_dir="")) == WARM
    stats = dense.serve(path, 5, openvino={"library": str(tmp_path / "missing.so")})
    assert stats["segments"][0]["backend"] == "cpu"
    assert "not using the devices" in caplog.text


def test_a_bundle_from_the_first_release_opens():
    """y = relu(x @ w + 1), where w is 0 to 31 as a matrix [8, 4], with a range of 1 to 4 rows."""
    session = open_session(ROOT / "tests" / "data" / "version1.ferrule", compile_mode="frozen")
    x = random(3, 8)
    assert_close(session.run(None, {"x": x})[0], np.maximum(x @ np.arange(32.0).reshape(8, 4) + 1, 0))
    assert session.stats()["misses"] == 0


def test_a_decoder_from_the_first_release_opens_and_serves_longer_texts():
    """It was built for the first three steps without `Sigmoid`, so its profiles name edges that no longer exist."""
    model, past = decoder("genai", heads=1, kv_heads=1, vocabulary=8, context=8), None
    session = open_session(ROOT / "tests" / "data" / "version1_decoder.ferrule", compile_mode="frozen")
    for tokens in [[1, 2, 3], [4], [5], [6], [7]]:
        feed = model.feed(tokens, past)
        expected = run_onnxruntime(model.model, feed)
        assert_close(session.run(None, feed), expected, 2e-5)
        past = expected[1:]
    assert session.stats()["misses"] == 0


def test_any_flipped_byte_or_cut_gives_the_answer_or_an_error(tmp_path):
    dense = Dense(40)
    data = save_bundle(dense, tmp_path / "dense.ferrule").read_bytes()
    outcomes = set()
    for offset in [*range(56), *range(56, len(data), 97)]:
        for damaged in [data[:offset], data[:offset] + bytes([data[offset] ^ 0x40]) + data[offset + 1 :]]:
            try:
                dense.check(open_session(damaged, cache_dir=""), 3)
                outcomes.add("answer")
            except (ferrule.InvalidModelError, ferrule.UnsupportedError):
                outcomes.add("error")
    assert outcomes == {"answer", "error"}


def test_damaged_engines_are_rebuilt_with_a_warning(tmp_path, caplog):
    dense = Dense(LARGE)
    path = save_bundle(dense, tmp_path / "dense.ferrule")
    engines = manifest_of(path)["engines"]
    flip_byte(path, engines["offset"] + engines["size"] // 2)
    assert dense.serve(path)["compiles"] == 1
    assert "rebuilding what cannot be read" in caplog.text


def test_damage_to_a_large_model_is_an_error_once_that_part_is_needed(tmp_path):
    dense = Dense(2100)
    path = save_bundle(dense, tmp_path / "dense.ferrule")
    flip_byte(path, 1 << 20)
    dense.serve(path)  # its prepared weights are sound
    with pytest.raises(ferrule.InvalidModelError, match="is damaged"):
        dense.serve(path, backends=["reference"])
    with pytest.raises(ferrule.InvalidModelError, match="is damaged"):
        ferrule.InferenceSession(path).save(tmp_path / "copy.ferrule")


def test_damage_to_the_graph_of_a_large_model_is_found_on_opening(tmp_path):
    dense = Dense(2100)
    path = save_bundle(dense, tmp_path / "dense.ferrule")
    flip_byte(path, path.read_bytes().index(struct.pack("<f", dense.alpha)) + 2)
    with pytest.raises(ferrule.InvalidModelError, match="does not match its checksum"):
        ferrule.InferenceSession(path)


def test_a_bundle_may_replace_itself_but_not_its_model(tmp_path):
    dense = Dense(512)
    model = dense.save(tmp_path / "dense.onnx", external=True)
    for path in (model, model.with_suffix(".data")):
        with pytest.raises(ferrule.InvalidArgumentError, match="the model's own file"):
            ferrule.InferenceSession(model).save(path)
    bundle = tmp_path / "dense.ferrule"
    ferrule.InferenceSession(model).save(bundle)
    ferrule.InferenceSession(bundle).save(bundle)
    dense.serve(bundle)


def test_a_later_format_is_named(tmp_path):
    data = bytearray(save_bundle(Dense(), tmp_path / "dense.ferrule").read_bytes())
    data[8] = 9
    with pytest.raises(ferrule.UnsupportedError, match="format version 9"):
        ferrule.InferenceSession(bytes(data))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    model, bundle = Dense().save(tmp_path / "dense.onnx"), tmp_path / "dense.ferrule"
    bundle.write_text("old")
    session = ferrule.InferenceSession(model)
    model.write_text("gone")
    with pytest.raises(ferrule.FileError, match="has changed"):
        session.save(bundle)
    assert bundle.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [bundle, model]

    session = open_session(make_model([node("Relu", "x", "y")], {"x": random(1)}, "y"))
    for path, words in [(tmp_path / "missing" / "a.ferrule", "No such file"), (tmp_path, "not a regular file")]:
        with pytest.raises(ferrule.FileError, match=words):
            session.save(path)
