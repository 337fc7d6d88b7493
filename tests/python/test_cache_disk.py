"""The disk tier: what it must find, what it must never confuse, and the faults that it mends."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from cache_models import LARGE, Dense, counts, flip_byte
from support import CPU_ISAS, assert_close, make_model, node, random, require_backend, run_cli

import ferrule

COLD, WARM = (1, 0, 1), (0, 1, 0)


def files(folder, kind="*"):
    return sorted(folder.glob(f"ferrule-*.{kind}"))


@pytest.mark.parametrize("width", [64, LARGE])
@pytest.mark.parametrize("form", ["inline", "external", "bytes"])
def test_the_second_session_compiles_nothing(tmp_path, width, form):
    dense = Dense(width)
    source = dense.model() if form == "bytes" else dense.save(tmp_path / "model.onnx", form == "external")
    assert counts(dense.serve(source)) == COLD
    assert counts(dense.serve(source)) == WARM
    assert counts(dense.serve(source, compile_mode="frozen")) == WARM
    assert counts(dense.serve(source, rows=4)) == COLD


def test_a_copy_of_the_model_is_recognised(tmp_path):
    dense = Dense(LARGE)
    dense.serve(dense.save(tmp_path / "model.onnx"))
    assert counts(dense.serve(shutil.copy(tmp_path / "model.onnx", tmp_path / "copy.onnx"))) == WARM


@pytest.mark.parametrize("width", [64, LARGE])
@pytest.mark.parametrize("external", [False, True])
def test_one_changed_weight_with_the_same_path_size_and_time(tmp_path, width, external):
    first, second = Dense(width), Dense(width)
    second.weight[width // 3, 5] += 100
    path = first.save(tmp_path / "model.onnx", external)
    first.serve(path)

    (tmp_path / "new").mkdir()
    second.save(tmp_path / "new" / "model.onnx", external)
    changed = path.with_suffix(".data") if external else path
    before = changed.stat()
    with changed.open("r+b") as file:
        file.write((tmp_path / "new" / changed.name).read_bytes())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert changed.stat().st_size == before.st_size
    assert counts(second.serve(path)) == COLD


def test_one_changed_attribute_or_edge(tmp_path):
    for alpha in [0.1, 0.2]:
        dense = Dense(alpha=alpha)
        assert counts(dense.serve(dense.save(tmp_path / "model.onnx"))) == COLD
    x, weights = random(3, 64), {"v": random(64, 64, seed=1), "w": random(64, 64, seed=2)}
    for first, second in ["vw", "wv"]:
        nodes = [node("MatMul", f"x {first}", "t"), node("MatMul", f"t {second}", "y")]
        onnx.save(make_model(nodes, {"x": x}, "y", weights), tmp_path / "model.onnx")
        session = ferrule.InferenceSession(tmp_path / "model.onnx")
        assert_close(session.run(None, {"x": x})[0], x.astype(np.float64) @ weights[first] @ weights[second])
        session.wait()


def test_other_options_rebuild_and_then_all_hit():
    dense = Dense()
    variants = [{"cpu_isa": isa} for isa in CPU_ISAS] + [{"precision": "tf32"}]
    assert [counts(dense.serve(dense.model(), **options)) for options in variants] == [COLD] * len(variants)
    assert [counts(dense.serve(dense.model(), **options)) for options in variants] == [WARM] * len(variants)


@pytest.mark.parametrize("width", [64, LARGE])
@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "remove"])
def test_each_damaged_file_is_mended(tmp_path, cache_dir, width, damage):
    dense = Dense(width)
    path = dense.save(tmp_path / "model.onnx")
    dense.serve(path)
    for file in files(cache_dir):
        size = file.stat().st_size
        if damage == "flip":
            flip_byte(file, size // 2)
        elif damage == "remove":
            file.unlink()
        else:
            os.truncate(file, size // 2 if damage == "cut" else 0)
        dense.serve(path)
        assert file.stat().st_size == size, file.suffix
        assert counts(dense.serve(path)) == WARM


WORKER = """
import sys, numpy as np, ferrule
session = ferrule.InferenceSession(sys.argv[1], threads=1)
np.save(sys.argv[2], session.run(None, {"x": np.ones((int(sys.argv[3]), session.get_inputs()[0].shape[1]), "f")})[0])
session.wait()
"""
DIES_WRITING = "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"


def start_worker(model, output, rows, prelude="", file_limit=resource.RLIM_INFINITY):
    limits = (
        f"import resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); r.setrlimit(r.RLIMIT_FSIZE, ({file_limit},) * 2)"
    )
    return subprocess.Popen(
        [sys.executable, "-B", "-c", "\n".join([limits, prelude, WORKER]), model, output, str(rows)],
        env=os.environ | {"PYTHONPATH": str(Path(ferrule.__file__).parents[1])},
        stderr=subprocess.PIPE,
        text=True,
    )


def test_processes_fill_one_folder_after_one_died_writing(tmp_path, cache_dir):
    dense = Dense(LARGE, alpha=1.0)
    path = dense.save(tmp_path / "model.onnx")
    doomed = start_worker(path, tmp_path / "0.npy", 1, DIES_WRITING, 3 << 20)
    doomed.communicate(timeout=60)
    assert doomed.returncode in (-signal.SIGXFSZ, 0)  # 0 if the cache's own thread wrote, which takes no signals
    assert not files(cache_dir, "weights")

    workers = {rows: start_worker(path, tmp_path / f"{rows}.npy", rows) for rows in [1, 2, 3, 4]}
    for rows, worker in workers.items():
        assert worker.communicate(timeout=60) == (None, "")
        assert_close(np.load(tmp_path / f"{rows}.npy"), np.ones((rows, LARGE)) @ dense.weight)
    assert len(files(cache_dir, "weights")) == 1
    assert [counts(dense.serve(path, rows)) for rows in workers] == [WARM] * 4


def test_a_full_folder_gives_one_warning(tmp_path, cache_dir):
    path = Dense(LARGE).save(tmp_path / "model.onnx")
    worker = start_worker(path, tmp_path / "y.npy", 1, "import logging; logging.basicConfig()", 1 << 20)
    _, errors = worker.communicate(timeout=60)
    assert (worker.returncode, errors.count("cannot write to the cache folder")) == (0, 1)
    assert not files(cache_dir, "weights") + files(cache_dir, "partial")


def test_a_folder_that_cannot_be_made_gives_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    dense = Dense()
    session = ferrule.InferenceSession(dense.model(), cache_dir=tmp_path / "file" / "cache", compile_mode="strict")
    for rows in [1, 2, 3]:
        dense.check(session, rows)
        session.wait()
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert str(tmp_path / "file" / "cache") in caplog.text


def test_the_folder_keeps_to_its_size(cache_dir):
    limit = 14 << 20
    for seed in range(4):
        dense = Dense(LARGE, seed)
        dense.serve(dense.model(), cache_dir_bytes=limit)
        assert sum(file.stat().st_size for file in files(cache_dir)) <= limit
    assert counts(dense.serve(dense.model(), cache_dir_bytes=limit)) == WARM
    assert len(files(cache_dir, "weights")) == 2


def test_weights_are_mapped_from_the_folder(cache_dir):
    dense = Dense(LARGE)
    early = ferrule.InferenceSession(dense.model())
    dense.check(early, 3)
    dense.serve(dense.model())
    early.wait()  # it made its own weights, and now finds that another session has stored them
    for session in [early, ferrule.InferenceSession(dense.model())]:
        dense.check(session, 3, 4)
    del early
    assert str(files(cache_dir, "weights")[0]) in Path("/proc/self/maps").read_text()
    del session
    assert str(cache_dir) not in Path("/proc/self/maps").read_text()


def test_listing_and_clearing_touch_only_the_caches_files(cache_dir):
    dense = Dense(LARGE)
    session = ferrule.InferenceSession(dense.model())
    dense.check(session, 3)
    session.wait()
    ours = {file.name for file in files(cache_dir)}
    others = {"notes.txt", "ferrule-model.weights", f"ferrule-{'0' * 32}.onnx"}
    for name in others:
        (cache_dir / name).write_text("mine")
    assert {entry["name"] for entry in json.loads(run_cli("cache", "list", "--json").stdout)["entries"]} == ours
    run_cli("cache", "clear")
    assert {file.name for file in cache_dir.iterdir()} == others
    dense.check(session, 3)


def test_no_folder_is_made_when_the_tier_is_off_or_nothing_ran(cache_dir):
    dense = Dense()
    ferrule.InferenceSession(dense.model()).wait()
    assert [counts(dense.serve(dense.model(), cache_dir="")) for _ in range(2)] == [COLD] * 2
    assert not cache_dir.exists()


@pytest.fixture(scope="module")
def two_versions(tmp_path_factory):
    versions = [(Dense(LARGE, seed), tmp_path_factory.mktemp("version")) for seed in range(2)]
    for dense, folder in versions:
        session = ferrule.InferenceSession(dense.save(folder / "model.onnx"), cache_dir="")
        session.build(dense.feed(3))
        session.save(folder / "model.ferrule")
    return versions


@pytest.mark.parametrize("ran_before", [False, True])
@pytest.mark.parametrize("fate", ["overwritten", "cut", "replaced", "deleted"])
@pytest.mark.parametrize("name", ["model.onnx", "model.ferrule"])
def test_the_file_changes_under_a_session(tmp_path, two_versions, name, fate, ran_before):
    (old, old_folder), (new, new_folder) = two_versions
    path = Path(shutil.copy(old_folder / name, tmp_path))
    session = ferrule.InferenceSession(path)
    if ran_before:
        old.check(session, 3)

    if fate == "overwritten":
        path.write_bytes((new_folder / name).read_bytes())
    elif fate == "cut":
        os.truncate(path, 100)
    elif fate == "replaced":
        Path(shutil.copy(new_folder / name, tmp_path / "next")).replace(path)
    else:
        path.unlink()
    if ran_before or fate in ("replaced", "deleted"):
        old.check(session, 3, 4)
    else:
        with pytest.raises(ferrule.FileError, match="has changed"):
            old.check(session, 3)
    session.wait()
    new.serve(new_folder / name)
    old.serve(old_folder / name)


@pytest.mark.parametrize("width", [64, LARGE])
def test_openvino_engines_are_loaded(width):
    """A small engine is read into the heap and a large one is mapped. Neither lasts as long as the session."""
    require_backend("openvino")
    dense = Dense(width)
    options = {"backends": ["openvino"], "min_segment_size": 1}
    assert counts(dense.serve(dense.model(), **options)) == (1, 0, 0)
    assert counts(dense.serve(dense.model(), **options)) == WARM


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    dense = Dense(512)
    dense.serve(dense.save(tmp_path / "dense.onnx"), cache_dir="~/engines")
    assert list((tmp_path / "engines").iterdir())
    assert not (tmp_path / "~").exists()
