"""Who can read the weights: what reaches the disk, and the permissions of what is written there."""

import os
import pickle
import stat
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest
from cache_models import Dense
from support import make_model, node

import ferrule

DENSE = Dense(600)
NO_ID = 2**32 - 1


def acl(user, permissions):
    """The kernel's form of an ACL that gives the owner everything, `user` its permissions, and the rest nothing."""
    entries = [(1, 7, NO_ID), (2, permissions, user), (4, 0, NO_ID), (0x10, permissions, NO_ID), (0x20, 0, NO_ID)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(params=[0o000, 0o077], ids=["umask 000", "umask 077"])
def umask(request):
    previous = os.umask(request.param)
    yield request.param
    os.umask(previous)


@pytest.fixture
def default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("FERRULE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    return tmp_path / "xdg" / "ferrule"


def open_from_memory(form, folder, **options):
    content = DENSE.model().SerializeToString()
    if form == "memfd":
        with open(os.memfd_create("model"), "wb", buffering=0) as file:
            file.write(content)
            return ferrule.InferenceSession(f"/proc/self/fd/{file.fileno()}", **options)
    if form == "bundle":
        ferrule.InferenceSession(content, cache_dir="").save(folder / "model.ferrule")
        content = (folder / "model.ferrule").read_bytes()
    session = ferrule.InferenceSession(DENSE.model() if form == "proto" else content, **options)
    return pickle.loads(pickle.dumps(session)) if form == "pickle" else session


@pytest.mark.parametrize("naming", ["none", "argument", "variable"])
@pytest.mark.parametrize("form", ["bytes", "proto", "bundle", "pickle", "memfd"])
def test_a_model_from_memory_is_stored_only_in_a_named_folder(tmp_path, monkeypatch, default_folder, form, naming):
    if naming == "variable":
        monkeypatch.setenv("FERRULE_CACHE_DIR", str(default_folder))
    session = open_from_memory(form, tmp_path, **({"cache_dir": default_folder} if naming == "argument" else {}))
    DENSE.check(session, 3)
    session.wait()
    assert default_folder.exists() == bool(list(default_folder.glob("*.weights"))) == (naming != "none")


def test_a_model_from_a_file_is_stored_for_its_owner(tmp_path, default_folder, umask):
    DENSE.serve(DENSE.save(tmp_path / "model.onnx"))
    assert mode_of(default_folder) == 0o700
    assert {mode_of(file) for file in default_folder.iterdir()} == {0o600}


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o777, 0o600), (0o2775, 0o660), (0o2750, 0o640)])
def test_cache_files_are_shared_only_with_a_setgid_folders_group(tmp_path, umask, folder_mode, file_mode):
    tmp_path.chmod(folder_mode)
    DENSE.serve(DENSE.model(), cache_dir=tmp_path)
    assert {mode_of(file) for file in tmp_path.iterdir()} == {file_mode}


def test_cache_files_follow_a_default_acl(tmp_path, umask):
    for kind in ["access", "default"]:
        os.setxattr(tmp_path, f"system.posix_acl_{kind}", acl(4321, 5))
    DENSE.serve(DENSE.model(), cache_dir=tmp_path)
    assert {mode_of(file) for file in tmp_path.iterdir()} == {0o640}
    assert all(struct.pack("<I", 4321) in os.getxattr(file, "system.posix_acl_access") for file in tmp_path.iterdir())


@pytest.fixture(scope="module")
def session():
    return ferrule.InferenceSession(Dense().model(), cache_dir="")


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o666])
def test_saving_keeps_a_files_mode_and_owner(tmp_path, session, umask, mode):
    path = tmp_path / "model.ferrule"
    session.save(path)
    assert mode_of(path) == 0o666 & ~umask
    owners = (4321, 8765) if os.geteuid() == 0 else (os.geteuid(), max([os.getegid(), *os.getgroups()]))
    os.chown(path, *owners)
    path.chmod(mode)
    before = path.stat()
    session.save(path)
    after = path.stat()
    assert (mode_of(path), after.st_uid, after.st_gid) == (mode, *owners)
    assert after.st_ino != before.st_ino  # readers of the old file keep it whole


def test_saving_neither_drops_nor_adds_an_acl(tmp_path, session):
    plain, listed = tmp_path / "plain.ferrule", tmp_path / "listed.ferrule"
    plain.touch()
    listed.touch()
    os.setxattr(listed, "system.posix_acl_access", acl(4321, 4))
    os.setxattr(tmp_path, "system.posix_acl_default", acl(999, 7))
    session.save(plain)
    session.save(listed)
    assert "system.posix_acl_access" not in os.listxattr(plain)
    assert os.getxattr(listed, "system.posix_acl_access") == acl(4321, 4)


@pytest.mark.parametrize("exists", [False, True])
def test_saving_writes_through_links(tmp_path, session, exists):
    target = tmp_path / "versions" / "1.ferrule"
    target.parent.mkdir()
    if exists:
        target.write_text("old")
    links = {tmp_path / "current": "versions/latest", target.parent / "latest": target.name}
    for link, name in links.items():
        link.symlink_to(name)
    session.save(tmp_path / "current")
    assert all(link.is_symlink() for link in links)
    Dense().check(ferrule.InferenceSession(target), 3)


def test_a_bundle_may_be_saved_to_memory_but_not_over_itself_there(session):
    with open(os.memfd_create("bundle"), "rb") as file:
        path = f"/proc/self/fd/{file.fileno()}"
        session.save(path)
        reopened = ferrule.InferenceSession(path)
        with pytest.raises(ferrule.Error, match="the model's own file"):
            reopened.save(path)
    Dense().check(reopened, 3)


def test_saving_to_a_loop_of_links_is_an_error(tmp_path, session):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(ferrule.FileError, match="symbolic links"):
        session.save(tmp_path / "loop")


@pytest.mark.parametrize("deleted", ["model.onnx", "model.data"])
def test_a_model_from_a_temporary_file_is_not_stored(tmp_path, default_folder, deleted):
    dense = Dense(400)
    session = ferrule.InferenceSession(dense.save(tmp_path / "model.onnx", external=True))
    (tmp_path / deleted).unlink()
    dense.check(session, 3)
    session.wait()
    assert not default_folder.exists()


def test_external_data_is_found_below_a_folder_that_the_user_cannot_search(tmp_path):
    """As after `sudo -u` in a private home. A link is still not followed there."""
    folder, weight = tmp_path / "private" / "app", np.arange(4096, dtype=np.float32)
    folder.mkdir(parents=True)
    for name in "plain", "linked":
        model = make_model([node("Neg", "w", "y")], {}, "y", {"w": weight})
        onnx.save(model, folder / f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    (folder / "linked.data").rename(tmp_path / "outside.data")
    (folder / "linked.data").symlink_to(tmp_path / "outside.data")
    for path in folder, *folder.iterdir():
        path.chmod(0o755)
    program = """
import os, ferrule, pytest
os.chmod("..", 0)
if os.getuid() == 0:
    os.setuid(65534)
print(ferrule.InferenceSession("plain.onnx", cache_dir="").run(None, {})[0][-1])
with pytest.raises(ferrule.Error, match="linked.data"):
    ferrule.InferenceSession("linked.onnx", cache_dir="")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True)
    folder.parent.chmod(0o700)
    assert (done.returncode, done.stdout.strip()) == (0, "-4095.0"), done.stderr
