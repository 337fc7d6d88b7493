"""The images that the command-line tool reads, checked against Pillow."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from cli_echo import assert_same, echo, refusal
from PIL import Image, ImageOps

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 4), np.uint8)
RGB, RGBA = (np.uint8, ["h", "w", 3]), (np.uint8, ["h", "w", 4])
ORIENTATION = 0x0112
# The first row, row step, first column and column step of each pass of an interlaced PNG.
ADAM7 = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2), (1, 2, 0, 1)]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def laid_on(colour, image):
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA")).convert("RGB")


def write_png(path, pixels, colour_type, interlaced=False, **chunks):
    """For the kinds that Pillow cannot write. The extra chunks follow the pixels."""
    height, width = pixels.shape[:2]
    passes = [pixels[y::dy, x::dx] for y, dy, x, dx in ADAM7] if interlaced else [pixels]
    rows = b"".join(b"\0" + row.astype(row.dtype.newbyteorder(">")).tobytes() for each in passes for row in each)
    header = struct.pack(">IIBBBBB", width, height, 8 * pixels.itemsize, colour_type, 0, 0, interlaced)
    data = b"\x89PNG\r\n\x1a\n"
    for kind, body in {"IHDR": header, "IDAT": zlib.compress(rows), **chunks, "IEND": b""}.items():
        data += struct.pack(f">I4s{len(body)}sI", len(body), kind.encode(), body, zlib.crc32(kind.encode() + body))
    Path(path).write_bytes(data)


def exif_of(orientation, byte_order="<"):
    exif = Image.Exif()
    exif.endian = byte_order
    exif[ORIENTATION] = orientation
    return exif.tobytes()


@pytest.mark.parametrize(
    ("mode", "transparency"),
    [(mode, None) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")]
    + [("P", bytes(range(256))), ("RGB", tuple(PIXELS[0, 0, :3].tolist())), ("L", "the first pixel's")],
    ids=lambda value: "tRNS" if value and value not in Image.MODES else None,
)
def test_every_kind_of_png(mode, transparency):
    image = Image.fromarray(PIXELS)
    image = (image if "A" in mode else image.convert("RGB")).convert(mode)
    transparency = image.getpixel((0, 0)) if mode == "L" and transparency else transparency
    image.save("x.png", **({"transparency": transparency} if transparency else {}))
    image = Image.open("x.png").convert("RGBA")
    assert (image.getextrema()[3][0] < 255) == bool("A" in mode or transparency)
    shown = np.asarray(laid_on("white", image))
    planes = echo((np.float32, [1, 3, "h", "w"]), "-i", "x.png")[0]
    np.testing.assert_allclose(
        planes * 255, shown.transpose(2, 0, 1), atol=0.51 if image.getextrema()[3][0] < 255 else 1e-4
    )
    assert_same(echo((np.uint8, ["n", 6, 10, 3]), "-i", "x.png"), shown[None])
    assert_same(echo(RGBA, "-i", "x.png"), np.asarray(image))
    np.testing.assert_allclose(
        echo((np.float32, [1, 6, 10]), "-i", "x.png"), [np.dot(planes.T, [0.299, 0.587, 0.114]).T], atol=1e-6
    )


def test_an_interlaced_png():
    write_png("x.png", PIXELS, 6, interlaced=True)
    assert_same(echo(RGBA, "-i", "x.png"), np.asarray(Image.open("x.png")))


def test_a_png_is_refused_for_damage_to_its_pixels_but_not_to_its_text():
    write_png("x.png", PIXELS, 6, tEXt=b"Title\0good")
    data = Path("x.png").read_bytes()
    Path("x.png").write_bytes(data.replace(b"good", b"evil"))
    assert_same(echo(RGBA, "-i", "x.png"), PIXELS)
    Path("x.png").write_bytes(data[:100] + bytes([data[100] ^ 1]) + data[101:])
    assert "damaged" in refusal(RGBA, "-i", "x.png")


@pytest.mark.parametrize(("ink", "paper"), [(0, "white"), (200, "white"), (250, "black"), (255, "black")])
def test_a_drawing_on_a_transparent_canvas_can_be_seen(ink, paper):
    drawing = Image.new("LA", (10, 6), ink)
    drawing.putalpha(Image.fromarray(PIXELS[..., 3]))
    drawing.save("x.png")
    assert_same(echo((np.uint8, [6, 10]), "-i", "x.png"), np.asarray(laid_on(paper, drawing).convert("L")))
    assert f"laid on {paper}" in refusal(RGB, "-i", "x.png", expect=0)


def test_the_background_can_be_chosen():
    image = Image.fromarray(PIXELS)
    image.save("x.png")
    for flag, colour in {"black": "black", "128": (128, 128, 128), "10,20,30": (10, 20, 30)}.items():
        assert_same(echo(RGB, "-i", "x.png", "--background", flag), np.asarray(laid_on(colour, image)))
    assert_same(echo(RGB, "-i", "x.png", "--background", "none"), PIXELS[..., :3])
    for flag in ("1,2", "256", "pink"):
        assert "--background takes" in refusal(RGB, "-i", "x.png", "--background", flag, expect=2)


def test_transparent_pixels_do_not_bleed_when_resized():
    pixels = np.uint8([[[255, 0, 0, 255], [0, 255, 0, 0]]] * 2)
    Image.fromarray(pixels).save("x.png")
    expected = np.asarray(Image.fromarray(pixels).resize((1, 1), Image.Resampling.BILINEAR), float)
    np.testing.assert_allclose(echo(RGBA, "-i", "x.png", "--resize", "1x1"), expected, atol=1)


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("path", ["x.JPG", "x.png"])
def test_a_photo_is_turned_upright(path, orientation):
    exif = exif_of(orientation, "<>"[orientation % 2])
    Image.fromarray(PIXELS[..., :3]).save(path, exif=exif, subsampling=0)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)), float)
    got = echo(RGB, "-i", path)
    assert got.shape == expected.shape
    np.testing.assert_array_equal(got, expected)


def test_exif_is_found_after_other_blocks_and_ignored_if_damaged():
    upright = np.rot90(PIXELS, -1)
    write_png("x.png", PIXELS, 6, eXIf=exif_of(6).removeprefix(b"Exif\0\0"))
    assert_same(echo(RGBA, "-i", "x.png"), upright)
    write_png("x.png", PIXELS, 6, eXIf=b"II*\0\xff\xff\xff\xff")
    assert_same(echo(RGBA, "-i", "x.png"), PIXELS)
    Image.fromarray(PIXELS[..., :3]).save("x.jpg", exif=exif_of(6))
    jpeg = Path("x.jpg").read_bytes()
    Path("x.jpg").write_bytes(jpeg[:2] + b"\xff\xfe\0\4hi\xff\xe1\0\6http" + jpeg[2:])
    assert echo(RGB, "-i", "x.jpg").shape[:2] == upright.shape[:2]


def test_sixteen_bits_are_kept_where_they_fit():
    grey = np.uint16([[0, 1, 257], [30001, 65534, 65535]])
    Image.fromarray(grey).save("x.png")
    for dtype in (np.uint16, np.int32, np.int64):
        assert_same(echo((dtype, [2, 3]), "-i", "x.png"), grey.astype(dtype))
    assert "int16 has no 65534" in refusal((np.int16, [2, 3]), "-i", "x.png")
    assert_same(echo((np.uint8, [2, 3]), "-i", "x.png"), np.uint8((grey / 257).round()))
    np.testing.assert_allclose(echo((np.float32, [2, 3]), "-i", "x.png"), grey / 65535, 2e-7)
    np.testing.assert_allclose(echo((np.float32, [2, 3]), "-i", "x.png", "--white", "65535"), grey, 2e-7)
    assert "scaled so that 65535 is 1" in refusal((np.float32, [2, 3]), "-i", "x.png", expect=0)
    colour = np.arange(2**16, dtype=np.uint16).reshape(128, 128, 4)
    write_png("x.png", colour, 6)
    assert_same(echo((np.uint16, ["h", "w", 4]), "-i", "x.png"), colour)


def test_eight_bits_keep_their_values_in_a_wider_input():
    Image.fromarray(PIXELS[..., 0]).save("x.png")
    assert_same(echo((np.uint16, [6, 10]), "-i", "x.png"), PIXELS[..., 0].astype(np.uint16))


def test_losing_colour_gets_a_note():
    for mode in ("RGB", "L"):
        Image.fromarray(PIXELS[..., :3]).convert(mode).convert("RGB").save("x.png")
        assert ("turned grey" in refusal((np.float32, [6, 10]), "-i", "x.png", expect=0)) == (mode == "RGB")
        np.testing.assert_allclose(
            echo((np.float32, [6, 10]), "-i", "x.png") * 255, Image.open("x.png").convert("L"), atol=0.51
        )


@pytest.mark.parametrize("path", ["x.jpg", "x.png"])
def test_an_image_that_is_cut_short_is_refused(path):
    Image.fromarray(np.tile(PIXELS[..., :3], (20, 20, 1))).save(path)
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[: len(data) * 3 // 4])
    assert "cut short" in refusal(RGB, "-i", path)


def test_cmyk_that_does_not_say_so_is_refused():
    Image.frombytes("CMYK", (10, 6), PIXELS.tobytes()).save("x.jpg")
    np.testing.assert_allclose(echo(RGB, "-i", "x.jpg"), np.asarray(Image.open("x.jpg").convert("RGB"), float), atol=3)
    Path("x.jpg").write_bytes(Path("x.jpg").read_bytes().replace(b"Adobe", b"other"))
    assert "four channels" in refusal(RGB, "-i", "x.jpg")


@pytest.mark.parametrize(("progressive", "subsampling"), [(False, "4:4:4"), (False, "4:2:0"), (True, "4:2:2")])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_jpeg_has_the_pixels_that_pillow_reads(mode, progressive, subsampling):
    Image.fromarray(PIXELS[..., :3]).convert(mode).save("x.jpg", progressive=progressive, subsampling=subsampling)
    assert_same(echo(RGB, "-i", "x.jpg"), np.asarray(Image.open("x.jpg").convert("RGB")))


def test_stray_bytes_in_a_jpeg_pass_but_lost_pixels_do_not():
    Image.fromarray(np.tile(PIXELS[..., :3], (20, 20, 1))).save("x.jpg")
    data, expected = Path("x.jpg").read_bytes(), np.asarray(Image.open("x.jpg"))
    Path("x.jpg").write_bytes(data.replace(b"\xff\xdb", b"stray\xff\xdb", 1))
    assert_same(echo(RGB, "-i", "x.jpg"), expected)
    Path("x.jpg").write_bytes(data[: len(data) // 2] + b"\xff\xd9")
    assert "cut short" in refusal(RGB, "-i", "x.jpg")


def test_a_huge_image_is_refused_from_its_header():
    write_png("x.png", PIXELS, 6, IHDR=struct.pack(">IIBBBBB", 2_000_000, 1, 8, 6, 0, 0, 0))
    assert "2000000x1 is past the limit" in refusal(RGB, "-i", "x.png", expect=8)
    Image.fromarray(PIXELS[..., :3]).save("x.jpg")
    sizes = b"\x08" + struct.pack(">HH", 6, 10), b"\x08" + struct.pack(">HH", 60000, 60000)
    Path("x.jpg").write_bytes(Path("x.jpg").read_bytes().replace(*sizes, 1))
    assert "60000x60000 is past the limit" in refusal(RGB, "-i", "x.jpg", expect=8)


def test_mean_std_and_channel_order():
    Image.fromarray(PIXELS[..., :3]).save("x.png")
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
