import struct
import subprocess
import sys
import zlib

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

import pivuq_lib as piv
from pivuq_lib.io.images import FORMATS

GRAY_8 = np.random.default_rng(0).integers(0, 256, (40, 48), np.uint8)
GRAY_12 = np.random.default_rng(1).integers(0, 4096, (40, 48), np.uint16)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "A.TIFF", "a.bmp", "a.pgm", "é ü.png"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_read_frame_returns_8_bit_levels(tmp_path, name, mode):
    Image.fromarray(GRAY_8).convert(mode).save(tmp_path / name)
    assert_array_equal(piv.read_frame(tmp_path / name), GRAY_8)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_frame_keeps_16_bits(tmp_path, name):
    Image.fromarray(GRAY_12).save(tmp_path / name, compression="tiff_lzw")
    assert_array_equal(piv.read_frame(tmp_path / name), GRAY_12)
    cv2.imwrite(tmp_path / name, np.dstack([GRAY_12] * 3))
    assert_array_equal(piv.read_frame(tmp_path / name), GRAY_12)


@pytest.mark.parametrize("name", ["a.bmp", "a.tif", "a.png"])
def test_read_frame_applies_palette(tmp_path, name):
    palette = np.random.default_rng(2).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(palette).astype(np.uint8)[GRAY_8])
    image.putpalette(np.repeat(palette, 3).tobytes())
    image.save(tmp_path / name)
    assert_array_equal(piv.read_frame(tmp_path / name), GRAY_8)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg"])
def test_read_frame_applies_exif_orientation(tmp_path, name, orientation):
    image = Image.fromarray(GRAY_8)
    image.getexif()[274] = orientation
    image.save(tmp_path / name, exif=image.getexif(), quality=100)
    expected = np.asarray(ImageOps.exif_transpose(image))
    assert_allclose(piv.read_frame(tmp_path / name), expected, atol=2)


def test_read_frame_converts_color_to_luma_and_ignores_alpha():
    pixels = np.dstack([0 * GRAY_8, GRAY_8, 0 * GRAY_8, GRAY_12])
    assert_allclose(piv.read_frame(pixels), 0.587 * GRAY_8, rtol=1e-6)


def test_read_frame_expands_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Image.fromarray(GRAY_8).save(tmp_path / "a.png")
    assert_array_equal(piv.read_frame("~/a.png"), GRAY_8)


def test_read_pair_splits_double_frames_and_stacked_images(tmp_path):
    path, expected = tmp_path / "two.tif", [GRAY_8, 255 - GRAY_8]
    Image.fromarray(expected[0]).save(path, append_images=[Image.fromarray(expected[1])])
    assert_array_equal(piv.read_pair(path), expected)
    assert_array_equal(piv.read_pair(np.vstack(expected), stacked=True), expected)
    assert_array_equal(piv.read_frame(path, 1), expected[1])
    with pytest.raises(ValueError, match="no frame with index 2"):
        piv.read_frame(path, 2)
    with pytest.raises(ValueError, match=r"expected 1 frame.* got 2"):
        piv.read_pair(path, path)
    with pytest.raises(ValueError, match="even height"):
        piv.read_pair(np.zeros((81, 40)), stacked=True)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.bmp"])
def test_read_frame_rejects_truncated_file(tmp_path, name):
    Image.fromarray(GRAY_8).save(tmp_path / name)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: 3 * len(data) // 4])
    with pytest.raises(ValueError, match=f"cannot read .*{name}"):
        piv.read_frame(tmp_path / name)


@pytest.mark.parametrize("content", [b"", b"text\n" * 100], ids=["empty", "text"])
@pytest.mark.parametrize("suffix", sorted(FORMATS))
def test_every_format_reports_invalid_content_in_one_line(tmp_path, capfd, suffix, content):
    if FORMATS[suffix] == "davis":
        pytest.importorskip("lvpyio")
    (tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises((ValueError, OSError), match=rf"\A.*a\{suffix}.* \w+.*\Z"):
        piv.read_frame(tmp_path / f"a{suffix}")
    assert not capfd.readouterr().err


@pytest.mark.parametrize("side", [15_000, 25_000, 100_000])
def test_read_frame_rejects_oversized_header(tmp_path, side):
    def create_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = create_chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + create_chunk(b"IDAT"))
    with pytest.raises(ValueError, match="limit of 200 megapixels"):
        piv.read_frame(tmp_path / "huge.png")


def test_davis_without_extra_raises_import_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lvpyio", None)
    (tmp_path / "a.im7").touch()
    with pytest.raises(ImportError, match="davis extra"):
        piv.read_pair(tmp_path / "a.im7")


def test_reading_png_imports_no_other_decoder_and_keeps_pillow_limit(tmp_path):
    Image.fromarray(GRAY_8).save(tmp_path / "a.png")
    script = (
        "import sys, PIL.Image; limit = PIL.Image.MAX_IMAGE_PIXELS; import pivuq_lib\n"
        "pivuq_lib.read_frame(sys.argv[1])\n"
        "print(limit == PIL.Image.MAX_IMAGE_PIXELS, {'av', 'tifffile', 'lvpyio'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.png"], text=True)
    assert output == "True set()\n"


@pytest.mark.parametrize(
    ("directory", "file_count"),
    [
        *((name, 2) for name in ("jet_series", "jet_16bit_png", "karman_jpeg", "reflections")),
        *((name, 2) for name in ("palette_bmp_sequence", "palette_tiff", "rgba_png")),
        ("multipage_tiff", 1),
        ("lavision_im7", 1),
    ],
)
def test_laboratory_files_are_measured(external_data_directory, directory, file_count):
    paths = sorted((external_data_directory / "lab" / directory).iterdir())[:file_count]
    assert piv.analyze(*paths).valid.mean() > 0.5


@pytest.mark.parametrize(
    ("name", "file_format"),
    [("a.webp", "WEBP"), ("a.jp2", "JPEG2000"), ("a.gif", "GIF"), ("a.001", "TIFF")],
)
def test_content_selects_the_decoder(tmp_path, name, file_format):
    Image.fromarray(GRAY_8).save(tmp_path / name, file_format, lossless=True)
    assert np.array_equal(piv.read_frame(tmp_path / name), GRAY_8)
