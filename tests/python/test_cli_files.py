"""The files of arrays that the command-line tool reads and writes, checked against NumPy and onnx."""

import io
import os
import resource
import signal
import subprocess
import urllib.parse
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from cli_echo import BAD_INPUT, assert_same, echo, refusal, save_echo_model
from onnx import helper, numpy_helper
from support import CLI, make_model, node, random, run_cli

X = random(2, 3, 4)
SEQUENCE = helper.make_sequence_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("axis_order", "CF")
def test_every_type_in_every_order(save, byte_order, axis_order):
    codes = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
    arrays = {f"a/{code}": (np.abs(X) * 20).astype(code) + np.array(code[0] == "c" and 2j, code) for code in codes}
    arrays |= {"scalar": np.array(1.5), "empty": np.zeros((3, 0), "i8"), "téxt": np.array([["a", "né"], ["", "字😀"]])}
    stored = {name: x.astype(x.dtype.newbyteorder(byte_order), order=axis_order) for name, x in arrays.items()}
    save("in.npz", **stored)
    save_echo_model(arrays)
    run_cli("run", "echo.onnx", "-i", "in.npz", "-o", "out.npz", "--top", "2")
    assert zipfile.ZipFile("out.npz").testzip() is None
    with np.load("out.npz") as saved:
        for name, array in arrays.items():
            assert_same(saved[f"{name}_out"], array)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_header_version(version, tmp_path):
    (tmp_path / "a=b.dat").write_bytes(npy_bytes(X, version))
    assert_same(echo(X, "-i", "a=b.dat"), X)
    assert_same(echo(X, "-i", "x=a=b.dat"), X)


def test_a_header_from_python_2(tmp_path):
    header = b"{'shape': (2L, 3L, 4L), 'fortran_order': False, 'descr': '<f4'}\n"
    (tmp_path / "x.npy").write_bytes(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + X.tobytes())
    assert_same(echo(X, "-i", "x.npy"), X)


def test_zip64_with_a_comment_and_other_files(monkeypatch):
    with monkeypatch.context() as patch, zipfile.ZipFile("in.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        patch.setattr(zipfile, "ZIP64_LIMIT", 8)
        archive.comment = b"a comment"
        archive.writestr("README", "not an array")
        archive.writestr("__MACOSX/._x.npy", "nor is this")
        archive.writestr("x.npy", npy_bytes(X))
        archive.close()
    assert_same(echo(X, "-i", "in.npz"), X)


def test_files_and_arrays_find_their_inputs(tmp_path):
    a, b = random(2), random(3)
    save_echo_model({"a": a, "b": b})
    np.save("a.npy", a)
    np.savez("unnamed.npz", a, b)
    np.savez("named.npz", b=b, a=a, label=1)
    np.savez("lone.npz", other=b)
    (tmp_path / "b.pb").write_bytes(numpy_helper.from_array(b, "b").SerializeToString())
    for sources in (["unnamed.npz"], ["named.npz"], ["b.pb", "a.npy"], ["a=named.npz", "b=lone.npz"]):
        result = run_cli("run", "echo.onnx", "-o", "out.npz", *(f"--input={source}" for source in sources))
        assert ("'label' is left out" in result.stderr) == (sources == ["named.npz"])
        assert_same(np.load("out.npz")["a_out"], a)
        assert_same(np.load("out.npz")["b_out"], b)
    assert "input 'b' (float32 [3]) is missing" in run_cli("run", "echo.onnx", "-i", "a.npy", expect=BAD_INPUT).stderr
    assert "has other, but" in run_cli("run", "echo.onnx", "-i", "lone.npz", expect=BAD_INPUT).stderr
    assert "twice" in run_cli("run", "echo.onnx", "-i", "named.npz", "-i", "a=a.npy", expect=2).stderr


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_types_that_numpy_lacks(dtype):
    x = np.float32([-2, 0, 3])
    for stored in (x, x.astype(dtype)):
        np.save("x.npy", stored)
        assert_same(echo((dtype, [3]), "-i", "x.npy"), x)


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [(X.astype("f8") / 3, "f4"), (np.int32([-5, 2**31 - 1]), "i8"), (np.int64([0, 1]), "?"), (np.float64([7]), "u1")],
)
def test_conversions_get_a_note(stored, wanted):
    np.save("x.npy", stored)
    assert_same(echo((wanted, None), "-i", "x.npy"), stored.astype(wanted))
    assert f"converted from {stored.dtype} to {np.dtype(wanted)}" in refusal((wanted, None), "-i", "x.npy", expect=0)


@pytest.mark.parametrize(
    ("value", "stored", "wanted"),
    [
        (2**31, "i8", "i4"),
        (-1, "i8", "u8"),
        (2**63, "u8", "i8"),
        (2**24 + 1, "i8", "f4"),
        (2**53 + 1, "i8", "f8"),
        (2049, "i4", "f2"),
        (0.5, "f4", "i8"),
        (2, "i8", "?"),
        (1e300, "f8", "f4"),
    ],
)
def test_a_conversion_that_changes_a_value_is_refused(value, stored, wanted):
    np.save("x.npy", np.array([0, value], stored))
    assert f"element 1, since {np.dtype(wanted)} has no {value}" in refusal((wanted, None), "-i", "x.npy")


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float4_e2m1fn"]
)
def test_a_narrow_float_rounds_as_in_numpy_and_refuses_to_overflow(name):
    dtype = np.dtype(name)
    largest = float(ml_dtypes.finfo(dtype).max)
    x = np.float32([*X.flat, largest, -largest])
    np.save("x.npy", x)
    got = echo((dtype, None), "-i", "x.npy")
    np.testing.assert_array_equal(got, x.astype(dtype).astype(got.dtype))
    np.save("x.npy", np.float64([0, -2 * largest]))
    assert f"element 1, since {name} has no" in refusal((dtype, None), "-i", "x.npy")
    assert f"takes {name}, which has no" in refusal((dtype, [2]), "--fill", f"x={2 * largest}")


def zipped(name, data, method=zipfile.ZIP_STORED, **claims):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        archive.writestr(name, data)
        for field, value in claims.items():
            setattr(archive.getinfo(name), field, value)
    return stream.getvalue()


BAD_FILES = {
    "empty": b"",
    "cut short": npy_bytes(X)[:-1],
    "follow its array": npy_bytes(X) * 2,
    "header is malformed": npy_bytes(X).replace(b"shape", b"shapy"),
    "impossibly large": npy_bytes(X).replace(b"(2, 3, 4), }" + b" " * 24, b"(9999999999, 9999999999, 9999999), }"),
    "pickled": npy_bytes(np.array([None])),
    "structured": npy_bytes(np.zeros(2, "i4,f4")),
    "M8": npy_bytes(np.zeros(2, "M8[s]")),
    "cut short or damaged": zipped("x.npy", npy_bytes(X))[:-30],
    "checksum": zipped("x.npy", npy_bytes(X)).replace(X.tobytes(), X[::-1].tobytes()),
    "size is wrong": zipped("x.npy", npy_bytes(X), zipfile.ZIP_DEFLATED, file_size=2**50),
    "is a zip archive, but": zipped("x.npy", npy_bytes(X), zipfile.ZIP_DEFLATED, file_size=100),
    "name has both control characters and non-ASCII ones": zipped("é\x1b.npy", npy_bytes(X)),
    "encrypted": zipped("x.npy", npy_bytes(X), flag_bits=1),
    "savez_compressed": zipped("x.npy", npy_bytes(X), zipfile.ZIP_BZIP2),
    "PyTorch": zipped("archive/data.pkl", b""),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
    "HEIC": b"\0\0\0\x18ftypheic" + bytes(20),
    "GIF": b"GIF89a" + bytes(20),
    "is not .npy": b"1.0,2.0\n3.0,4.0\n",
    "Huffman": b"\xff\xd8\xff\xc4\x00\x13\x00" + b"\xff" * 16,
    "damaged or of a rare kind": b"\x89PNG\r\n\x1a\n" + bytes(20),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(cause, tmp_path):
    (tmp_path / "bad.dat").write_bytes(BAD_FILES[cause])
    message = refusal((np.float32, None), "-i", "bad.dat")
    assert "bad.dat" in message and cause in message


def test_containers_are_saved_item_by_item():
    onnx.save(make_model([node("SplitToSequence", "x", "parts")], {"x": X}, {"parts": SEQUENCE}), "split.onnx")
    np.save("x.npy", X)
    assert "sequence of 2" in run_cli("run", "split.onnx", "-i", "x.npy", "-o", "out.npz").stdout
    assert_same(np.load("out.npz")["parts.1"], X[1:])


def test_saving_destroys_nothing(tmp_path):
    np.savez("in.npz", x=X)
    (tmp_path / "real.npz").write_text("old")
    (tmp_path / "link.npz").symlink_to("real.npz")
    for path in ("echo.onnx", "./in.npz"):
        assert "would overwrite" in refusal(X, "-i", "in.npz", "-o", path, expect=2)
    assert "no/out.npz" in refusal(X, "-i", "in.npz", "-o", "no/out.npz", expect=6)
    refusal(X[0], "-i", "in.npz", "-o", "link.npz")
    assert (tmp_path / "real.npz").read_text() == "old"
    refusal(X, "-i", "in.npz", "-o", "link.npz", expect=0)
    assert_same(np.load("real.npz")["x_out"], X)
    assert {path.name for path in tmp_path.iterdir()} == {"echo.onnx", "in.npz", "link.npz", "real.npz"}


@pytest.mark.parametrize("name", ["out.npz", "out.npy"])
def test_a_save_that_runs_out_of_room_leaves_the_old_file(name, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    save_echo_model({"x": random(100, 100)})
    (tmp_path / name).write_text("old")
    result = run_cli("run", "echo.onnx", "--cache-dir=", "-o", name, preexec_fn=limit_file_size, expect=6)
    assert f"cannot write {name}: File too large" in result.stderr
    assert (tmp_path / name).read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"echo.onnx", name}


def test_a_saved_file_keeps_its_links_and_its_permissions(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "link.npz").symlink_to("sub/next")
    (tmp_path / "sub/next").symlink_to("new.npz")
    real = tmp_path / "sub/new.npz"
    save_echo_model({"x": X})
    run_cli("run", "echo.onnx", "-o", "link.npz", umask=0o027)
    assert real.stat().st_mode & 0o777 == 0o640
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(real, *owner)
    real.chmod(0o604)
    run_cli("run", "echo.onnx", "-o", "link.npz", "--fill", "x=7")
    assert (real.stat().st_mode & 0o777, real.stat().st_uid, real.stat().st_gid) == (0o604, *owner)
    assert (tmp_path / "link.npz").is_symlink() and (np.load(real)["x_out"] == 7).all()
    assert {path.name for path in real.parent.iterdir()} == {"next", "new.npz"}


@pytest.mark.parametrize("name", ["out.npy", "OUT.NPY", "a.npz.npy"])
def test_one_output_is_saved_as_npy(name):
    np.save("x.npy", X)
    refusal(X, "-i", "x.npy", "-o", name, expect=0)
    assert_same(np.load(name, mmap_mode="r"), X)


def test_an_output_file_that_cannot_be_is_refused_before_the_inputs_are_read(tmp_path):
    assert "writes .npz or .npy" in refusal(X, "-i", "missing.npy", "-o", "out.png", expect=2)
    save_echo_model({"a": X, "b": X})
    assert "has 2 outputs" in run_cli("run", "echo.onnx", "-i", "missing.npy", "-o", "out.npy", expect=2).stderr
    onnx.save(make_model([node("SplitToSequence", "x", "parts")], {"x": X}, {"parts": SEQUENCE}), "echo.onnx")
    assert "seq(tensor(float))" in run_cli("run", "echo.onnx", "-i", "missing.npy", "-o", "out.npy", expect=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["echo.onnx"]


def test_standard_output_carries_only_the_file():
    save_echo_model({"x": X})
    result = subprocess.run([CLI, "run", "echo.onnx", "--fill", "x=7", "-o", "/dev/stdout"], capture_output=True)
    assert (np.load(io.BytesIO(result.stdout))["x_out"] == 7).all()
    assert b"Outputs" in result.stderr and b"Outputs" not in result.stdout


PLAIN_NAMES = ["a", "a/b:0", "y:0", "layer.0.out", "50% off", "né 字", ".hidden"]
ODD_NAMES = ["../up", "a/../../b", "..", ".", "./a", "/model/out", "%2Fmodel/out", "a//b", "..\\up", "C:\\x", "C:/x"]
# libzip 1.7 refuses an archive in which a name has both a control character and one that is not ASCII.
MIXED_NAME = "a\nb\x1b\x9b\u202e"
ODD_NAMES += [MIXED_NAME, "a\nb\x1b", "a\nb\x9b\u202e", "a.npy", "__MACOSX/x", "%", "%%41"]


def test_names_are_safe_paths_that_lose_nothing_and_are_read_back():
    arrays = {name: np.float32([number]) for number, name in enumerate(PLAIN_NAMES + ODD_NAMES)}
    onnx.save(make_model([], arrays, list(arrays)), "same.onnx")
    np.savez("raw.npz", **{urllib.parse.quote(name) if name == MIXED_NAME else name: x for name, x in arrays.items()})
    assert "is saved as" in run_cli("run", "same.onnx", "-i", "raw.npz", "-o", "once.npz").stderr
    run_cli("run", "same.onnx", "-i", "once.npz", "-o", "twice.npz")
    run_cli("run", "same.onnx", *(f"--input={name}=once.npz" for name in arrays), "-o", "singly.npz")
    for path in ("once.npz", "twice.npz", "singly.npz"):
        with np.load(path) as saved:
            assert saved.files[: len(PLAIN_NAMES)] == PLAIN_NAMES and "%2Fmodel/out" in saved.files
            assert {urllib.parse.unquote(key): saved[key] for key in saved.files} == arrays
    for member in zipfile.ZipFile("once.npz").namelist():
        assert member.isprintable() and "\\" not in member and not member.startswith("C:")
        assert not {"", ".", ".."} & set(member.split("/"))


def test_arrays_of_one_name_are_all_saved():
    nodes = [node("SplitToSequence", "x", "parts"), node("Neg", "x", ["parts.1"])]
    onnx.save(make_model(nodes, {"x": X}, {"parts": SEQUENCE, "parts.1": X}), "split.onnx")
    np.save("x.npy", X)
    assert "saved as 'parts.1~2'" in run_cli("run", "split.onnx", "-i", "x.npy", "-o", "out.npz").stderr
    assert_same(np.load("out.npz")["parts.1"], -X)
    assert_same(np.load("out.npz")["parts.1~2"], X[1:])
