"""Models, bundles and cache files that are written to under a live session."""

import contextlib
import os
import resource
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from cache_models import LARGE, Dense, counts, flip_byte
from support import make_model, node, random

import ferrule

TABLE = random(9000, 128)  # large enough to be read a row at a time, if it is external


def lookup_model():
    return make_model([node("Gather", "table ids", "y")], {"ids": (np.int64, ["n"])}, "y", {"table": TABLE})


def assert_looks_up(session, *rows):
    np.testing.assert_array_equal(session.run(None, {"ids": np.int64(rows)})[0], TABLE[list(rows)])


def save_table(folder):
    onnx.save(lookup_model(), folder / "model.onnx", save_as_external_data=True, location="table.bin")
    return folder / "model.onnx", folder / "table.bin"


def without_lease(path):
    """Nobody can lease a file that is open for writing, just as on NFS or if it is another user's."""
    return path.open("r+b")


# ---- Models and bundles ----


def rename_and_back(path):
    path.rename(path.with_suffix(".away")).rename(path)


def link_and_unlink(path):
    os.link(path, path.with_suffix(".link"))
    path.with_suffix(".link").unlink()


HARMLESS = {
    "chmod": lambda path: path.chmod(path.stat().st_mode),
    "touch": lambda path: subprocess.run(["touch", path], check=True),
    "rename": rename_and_back,
    "link": link_and_unlink,
    "save": lambda path: path.write_bytes(path.read_bytes()),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    dense, folder = Dense(LARGE), tmp_path_factory.mktemp("originals")
    dense.save(folder / "external.onnx", external=True)
    session = ferrule.InferenceSession(dense.save(folder / "inline.onnx"), cache_dir="")
    session.build(dense.feed(3))
    session.save(folder / "model.ferrule")
    return dense, folder


@pytest.mark.parametrize("step", HARMLESS)
@pytest.mark.parametrize("state", ["tier off", "no lease", "cold", "warm"])
@pytest.mark.parametrize("name", ["inline.onnx", "external.data", "model.ferrule"])
def test_a_file_that_keeps_its_bytes_goes_on_working(tmp_path, caplog, originals, name, state, step):
    dense, folder = originals
    for original in folder.glob(f"{Path(name).stem}.*"):
        shutil.copy(original, tmp_path)
    path = tmp_path / name.replace(".data", ".onnx")
    if state == "warm":
        dense.serve(path)
    with without_lease(tmp_path / name) if state == "no lease" else contextlib.nullcontext():
        session = ferrule.InferenceSession(path, threads=1, **({"cache_dir": ""} if state == "tier off" else {}))
    HARMLESS[step](tmp_path / name)
    dense.check(session, 3)
    session.save(tmp_path / "copy.ferrule")  # which reads every byte
    assert not caplog.records
    del session
    shutil.rmtree(tmp_path)


def test_a_large_file_with_no_lease_is_known_from_the_start(tmp_path):
    model, data = save_table(tmp_path)
    os.truncate(data, 200 << 20)
    with without_lease(data):
        session = ferrule.InferenceSession(model, cache_dir="")
    flip_byte(data, 4000 * TABLE[0].nbytes)
    data.chmod(0o640)
    assert_looks_up(session, 5, 8999)
    with pytest.raises(ferrule.FileError, match="has changed"):
        assert_looks_up(session, 4000)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_sessions_of_one_file_hash_it_once(tmp_path):
    model, data = save_table(tmp_path)
    time.sleep(0.05)  # a file that is any younger might change again within one tick of the clock
    first = ferrule.InferenceSession(model, cache_dir="")
    first.wait()
    before = bytes_read()
    second = ferrule.InferenceSession(model, cache_dir="")
    del first
    subprocess.run(["truncate", "--size=+1", data], check=True)  # which a lease would turn away
    assert_looks_up(second, 5)
    second.wait()
    assert bytes_read() - before < TABLE.nbytes // 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_idle_child_keeps_no_lease_on_the_model(tmp_path):
    model, data = save_table(tmp_path)
    session = ferrule.InferenceSession(model)
    reading, writing = os.pipe()
    child = os.fork()
    if not child:
        os.read(reading, 1)
        os._exit(0)
    try:
        session.wait()
        os.close(os.open(data, os.O_WRONLY | os.O_NONBLOCK))
    finally:
        os.write(writing, b"!")
        os.waitpid(child, 0)
        os.close(reading)
        os.close(writing)


@pytest.mark.parametrize("width", [400, LARGE])
def test_a_write_through_a_mapping_is_seen_though_it_leaves_the_times_alone(tmp_path, width):
    dense = Dense(width)
    path = dense.save(tmp_path / "model.onnx", external=True)
    mapped = np.memmap(path.with_suffix(".data"), np.float32, "r+")
    mapped *= 1  # only the first write to a page sets the file's times
    time.sleep(0.05)  # a file that is any younger gets no note
    dense.serve(path)
    waiting = ferrule.InferenceSession(path, cache_dir="")
    mapped *= -1
    dense.weight = -dense.weight
    dense.serve(path)
    with pytest.raises(ferrule.FileError, match="has changed"):
        dense.check(waiting, 3)


@pytest.mark.parametrize("hashed", [False, True])
def test_only_the_rows_that_are_gone_fail_and_only_while_they_are(tmp_path, hashed):
    model, data = save_table(tmp_path)
    session = ferrule.InferenceSession(model)
    assert_looks_up(session, 4001)
    if hashed:
        session.wait()
    data.chmod(0o640)  # which must not excuse the write
    flip_byte(data, 4000 * TABLE[0].nbytes)
    assert_looks_up(session, 0, 4001, 8999)
    with pytest.raises(ferrule.FileError, match=r"table\.bin' has changed"):
        assert_looks_up(session, 4000)
    flip_byte(data, 4000 * TABLE[0].nbytes)
    assert_looks_up(session, 4000)


def test_a_run_waits_for_a_save_that_is_under_way(tmp_path):
    model, data = save_table(tmp_path)
    session, content = ferrule.InferenceSession(model), data.read_bytes()
    assert_looks_up(session, 0)
    with data.open("wb") as file:
        writer = threading.Timer(0.05, file.write, [content])
        writer.start()
        assert_looks_up(session, 8000)
        writer.join()


# ---- Many files ----

COUNT, WIDTH = 1100, 66_000  # each file is too large to be kept in memory


@pytest.fixture
def many_files(tmp_path):
    """Opens a model whose output i is the first element of its file i, which is i + 1. The files are sparse."""

    def open_model(count):
        folder = tmp_path / "model"
        (folder / "data").mkdir(parents=True)
        nodes = [node("Gather", f"w{i} at", f"y{i}") for i in range(count)]
        model = make_model(nodes, {"at": (np.int64, [1])}, [f"y{i}" for i in range(count)])
        for i in range(count):
            tensor = model.graph.initializer.add(name=f"w{i}", data_type=onnx.TensorProto.FLOAT, dims=[WIDTH])
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=f"data/w{i}")
            with (folder / "data" / f"w{i}").open("wb") as file:
                file.write(np.float32(i + 1).tobytes())
                file.truncate(4 * WIDTH)
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return ferrule.InferenceSession(folder / "model.onnx", cache_dir="", threads=1)

    return open_model


def assert_counts_up(session):
    outputs = np.concatenate(session.run(None, {"at": np.int64([0])}))
    np.testing.assert_array_equal(outputs, np.arange(len(session.get_outputs())) + 1)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@contextlib.contextmanager
def descriptor_limit(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_thousand_files_need_few_descriptors(many_files):
    before = descriptors()
    with descriptor_limit(1024):
        session = many_files(COUNT)
        assert descriptors() < before + 60
        assert_counts_up(session)
    del session
    assert descriptors() <= before


@pytest.mark.parametrize("name", ["inline.onnx", "external.onnx", "model.ferrule"])
def test_a_process_may_have_more_sessions_than_descriptors(tmp_path, originals, name):
    dense, folder = originals
    path = shutil.copytree(folder, tmp_path / "models") / name
    dense.serve(path)
    count = descriptors() + 40
    with descriptor_limit(count):
        sessions = [ferrule.InferenceSession(path, threads=1, cache_dir_bytes=0) for _ in range(count)]
        shutil.rmtree(path.parent)
        for session in (sessions[0], sessions[-1]):
            dense.check(session, 3)


def test_a_bundle_of_many_files_needs_one_descriptor(tmp_path, many_files):
    many_files(40).save(tmp_path / "model.ferrule")
    before = descriptors()
    session = ferrule.InferenceSession(tmp_path / "model.ferrule", cache_dir="")
    assert descriptors() <= before + 1
    assert_counts_up(session)


@pytest.mark.parametrize("fate", ["folder moved", "same bytes", "other bytes", "deleted", "linked elsewhere", "cut"])
def test_a_file_that_is_not_kept_open_is_missed_only_if_its_bytes_are_gone(tmp_path, many_files, fate):
    session = many_files(40)
    last, other = tmp_path / "model" / "data" / "w39", tmp_path / "other"
    shutil.copy2(last, other)
    if fate == "folder moved":
        (tmp_path / "model").rename(tmp_path / "old")
    elif fate.endswith("bytes"):
        if fate == "other bytes":
            flip_byte(other, 1)
        other.replace(last)
    elif fate == "cut":
        os.truncate(last, 0)
    else:
        last.unlink()
        if fate == "linked elsewhere":
            last.symlink_to(other)
    with pytest.raises(ferrule.FileError, match="w39' has changed") if fate == "cut" else contextlib.nullcontext():
        assert_counts_up(session)


# ---- Cache files ----

SERVER = """
import os, signal, subprocess, sys, threading, ferrule
from pathlib import Path
from cache_models import LARGE, Dense

how, damage, path, cache = sys.argv[1:]
dense = Dense(2 * LARGE if "swapped" in how else LARGE)
session = ferrule.InferenceSession(path, threads=2)
if "swapped" in how:  # it makes its own weights, and then takes the pages of those that another session has stored
    dense.check(session, 3)
dense.serve(path)
dense.check(session, 3)
session.wait()
(pack,) = Path(cache).glob("*.weights")
assert str(pack) in Path("/proc/self/maps").read_text()

def spoil():
    subprocess.run(["sh", "-c", damage, pack], check=True, timeout=30)

if how.endswith("daemon"):
    os.closerange(3, 1024)
    own_files = [open(os.devnull) for _ in range(20)]
    dense.check(session, 3)
    spoil()
    session.save(path + ".ferrule")  # which reads the model's file
elif how == "forked":  # the child is idle meanwhile, and its parent has let go
    reading, writing = os.pipe()
    if child := os.fork():
        del session
        spoil()
        os.write(writing, b"!")
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os.close(writing)
    os.read(reading, 1)
else:
    writer = threading.Thread(target=spoil)
    writer.start()
    while writer.is_alive():
        dense.check(session, 3)
dense.check(session, 3, 4)
assert str(pack) not in Path("/proc/self/maps").read_text()
caught = next(int(line.split()[1], 16) for line in open("/proc/self/status") if line.startswith("SigCgt"))
assert not any(caught >> number - 1 & 1 for number in (signal.SIGIO, signal.SIGURG, signal.SIGBUS))
if how.endswith("daemon"):
    del session
    assert all(file.read() == "" for file in own_files)
"""
DAMAGE = {"cut": ': > "$0"', "altered": 'dd if=/dev/zero of="$0" bs=1M count=5 conv=notrunc status=none'}


@pytest.mark.parametrize(
    ("how", "damage"),
    [
        ("mapped", "cut"),
        ("mapped", "altered"),
        ("swapped", "altered"),
        ("forked", "cut"),
        ("daemon", "cut"),
        ("swapped daemon", "altered"),
    ],
)
def test_a_cache_file_in_use_may_be_written_to(tmp_path, cache_dir, how, damage):
    path = Dense(2 * LARGE if "swapped" in how else LARGE).save(tmp_path / "model.onnx")
    if "swapped" not in how:
        Dense(LARGE).serve(path)
    search_path = os.pathsep.join([str(Path(ferrule.__file__).parents[1]), str(Path(__file__).parent)])
    command = [sys.executable, "-c", SERVER, how, DAMAGE[damage], path, cache_dir]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": search_path}, check=True, timeout=120)


def test_a_cache_file_that_cannot_be_leased_is_read_and_checked(tmp_path, cache_dir):
    dense = Dense(LARGE)
    path = dense.save(tmp_path / "model.onnx")
    dense.serve(path)
    (pack,) = cache_dir.glob("*.weights")
    with without_lease(pack) as file:
        session = ferrule.InferenceSession(path)
        dense.check(session, 3)
        assert counts(session.stats()) == (0, 1, 0)
        assert str(pack) not in Path("/proc/self/maps").read_text()
        flip_byte(pack, 1 << 20)
        assert dense.serve(path)["disk_hits"] == 0
        file.truncate(0)
    dense.check(session, 3, 4)
