"""The files that the command-line tool reads and writes, checked against NumPy, Pillow and onnx."""

import io
import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image
from support import make_model, node, random, run_cli

BAD_INPUT = 3
X = random(2, 3, 4)
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 4), np.uint8)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_echo_model(inputs):
    nodes = [node("Identity", [name], [f"{name}_out"]) for name in inputs]
    onnx.save(make_model(nodes, inputs, [f"{name}_out" for name in inputs], opset=25), "echo.onnx")


def echo(like, *arguments):
    """What a model's only input received."""
    save_echo_model({"x": like})
    run_cli("run", "echo.onnx", "-o", "out.npz", *arguments)
    return np.load("out.npz")["x_out"]


def refusal(like, *arguments, expect=BAD_INPUT):
    save_echo_model({"x": like})
    return run_cli("run", "echo.onnx", *arguments, expect=expect).stderr


def assert_same(got, expected):
    assert (got.dtype, got.shape, got.tolist()) == (expected.dtype, expected.shape, expected.tolist())


def npy_bytes(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


# ---- .npy, .npz and .pb ----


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


def zipped(name, data):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(name, data)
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
    "PyTorch": zipped("archive/data.pkl", b""),
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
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
    sequence = helper.make_sequence_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    onnx.save(make_model([node("SplitToSequence", "x", "parts")], {"x": X}, {"parts": sequence}), "split.onnx")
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


# ---- Images ----


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P", "1"])
def test_every_kind_of_png(mode):
    image = Image.fromarray(PIXELS)
    image = (image if "A" in mode else image.convert("RGB")).convert(mode)
    image.save("x.png")
    rgb = np.asarray(image.convert("RGB"))
    np.testing.assert_allclose(
        echo((np.float32, [1, 3, "h", "w"]), "-i", "x.png")[0], rgb.transpose(2, 0, 1) / 255, 1e-6
    )
    assert_same(echo((np.uint8, ["n", 6, 10, 3]), "-i", "x.png"), rgb[None])
    assert_same(echo((np.uint8, ["h", "w", 4]), "-i", "x.png"), np.asarray(image.convert("RGBA")))
    np.testing.assert_allclose(echo((np.float32, [1, 6, 10]), "-i", "x.png")[0] * 255, image.convert("L"), atol=0.51)


def test_sixteen_bits_are_kept():
    grey = np.uint16([[0, 1, 257], [30001, 65534, 65535]])
    Image.fromarray(grey).save("x.png")
    assert_same(echo((np.uint16, [2, 3]), "-i", "x.png", "--white", "65535"), grey)


@pytest.mark.parametrize(("mode", "progressive"), [("RGB", False), ("RGB", True), ("L", False), ("CMYK", False)])
def test_jpeg(mode, progressive):
    Image.fromarray(PIXELS[..., :3]).convert(mode).save("x.jpg", progressive=progressive, subsampling=0)
    expected = np.asarray(Image.open("x.jpg").convert("RGB"), float)
    np.testing.assert_allclose(echo((np.uint8, ["h", "w", 3]), "-i", "x.jpg"), expected, atol=3)


def test_mean_std_and_channel_order():
    Image.fromarray(PIXELS).save("x.png")
    got = echo((np.float32, ["h", "w", 3]), "-i", "x.png", "--bgr", "--mean", "[0.1, 0.2, 0.3]", "--std", "0.5")
    np.testing.assert_allclose(got, (PIXELS[..., 2::-1] / 255 - [0.1, 0.2, 0.3]) / 0.5, atol=1e-6)
    assert "input has 3" in refusal((np.float32, ["h", "w", 3]), "-i", "x.png", "--mean", "1,2")
    assert "no axes for" in refusal((np.float32, [60]), "-i", "x.png")


@pytest.mark.parametrize(
    ("declared", "flags", "size", "box"),
    [
        ([12, 20], [], (20, 12), None),
        ([37, 50], [], (50, 37), None),
        ([1, 99], [], (99, 1), None),
        ([96, 100], [], (100, 96), None),
        ([24, "w"], [], (32, 24), None),
        (["h", "w"], ["--resize", "30x18"], (30, 18), None),
        ([20, 20], ["--resize", "24"], (32, 24), (6, 2, 26, 22)),
    ],
)
def test_resizing_agrees_with_pillow(declared, flags, size, box):
    grey = np.random.default_rng(0).integers(0, 256, (48, 64), np.uint8)
    Image.fromarray(grey).save("x.png")
    expected = np.asarray(Image.fromarray(grey / np.float32(255)).resize(size, Image.Resampling.BILINEAR).crop(box))
    got = echo((np.float32, declared), "-i", "x.png", *flags)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, atol=1e-6)
