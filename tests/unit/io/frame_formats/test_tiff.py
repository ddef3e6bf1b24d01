import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

import pivuq_lib as piv
from pivuq_lib.io.images import Reader
from pivuq_lib.io.pairing import find_pairs

STACK = np.random.default_rng(0).integers(0, 4096, (6, 40, 48), np.uint16)
FRAME = STACK[0]


def read_stack(path):
    with Reader() as reader:
        return [reader.read_frame(page) for page in reader.list_pages(path)]


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        *((FRAME.astype(dtype), {}) for dtype in ("i2", "u4", "f4", "f8")),
        *((FRAME, {"compression": name}) for name in ("lzw", "zlib", "packbits", "zstd")),
        (FRAME, {"compression": "zlib", "predictor": True, "rowsperstrip": 7}),
        (FRAME, {"bigtiff": True, "byteorder": ">"}),
        (FRAME, {"tile": (16, 16)}),
        (FRAME, {"bitspersample": 12}),
        (FRAME, {"colormap": np.tile(np.arange(2**16, dtype=np.uint16), (3, 1))}),
        (FRAME, {"imagej": True}),
        (~FRAME, {"photometric": "miniswhite"}),
        (np.stack([FRAME] * 3), {"photometric": "rgb", "planarconfig": "separate"}),
        (np.dstack(STACK[:3]), {"photometric": "ycbcr", "subsampling": (1, 1)}),
        (np.dstack([FRAME, ~FRAME]), {"photometric": "minisblack", "extrasamples": [2]}),
    ],
)
def test_tiff_layouts_give_the_same_frame(tmp_path, pixels, options):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    assert_array_equal(read_stack(tmp_path / "a.tif"), [FRAME])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "lzw"},
        {"ome": True},
        {"imagej": True},
        {"imagej": True, "truncate": True, "byteorder": ">", "metadata": {"axes": "TYX"}},
    ],
)
def test_tiff_stacks_give_every_frame(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **options)
    assert_array_equal(read_stack(tmp_path / "a.tif"), STACK)


def test_tiff_thumbnails_are_not_frames(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for frame in STACK[:2]:
            writer.write(frame[::4, ::4], subfiletype=1)
            writer.write(frame)
    assert_array_equal(piv.read_pair(tmp_path / "a.tif"), STACK[:2])


def test_tiff_with_bit_depth_in_image_depth_tag_is_one_frame(tmp_path, caplog):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, FRAME, metadata=None, extratags=[(32000, "I", 1, 16, False)])
    tags = [code.to_bytes(2, "little") + b"\4\0" for code in (32000, 32997)]
    path.write_bytes(path.read_bytes().replace(*tags))
    with tifffile.TiffFile(path) as tiff:
        assert tiff.pages.first.shape == (16, *FRAME.shape)
    caplog.clear()
    assert_array_equal(read_stack(path), [FRAME])
    assert not caplog.records


@pytest.mark.parametrize(
    ("pixels", "options", "message"),
    [
        (STACK.reshape(2, 3, 40, 48), {"imagej": True, "metadata": {"axes": "TCYX"}}, "hyperstack"),
        (STACK, {"volumetric": True}, "volumetric"),
        (np.dstack(STACK[:4]), {"photometric": "separated"}, "CMYK"),
    ],
)
def test_tiff_without_time_order_or_gray_levels_is_rejected(tmp_path, pixels, options, message):
    tifffile.imwrite(tmp_path / "a.tif", pixels, **options)
    with pytest.raises(ValueError, match=message):
        piv.read_frame(tmp_path / "a.tif")


@pytest.mark.parametrize("options", [{}, {"imagej": True}, {"imagej": True, "truncate": True}])
def test_truncated_tiff_stack_is_rejected(tmp_path, caplog, options):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, STACK, **options)
    path.write_bytes(path.read_bytes()[: STACK.nbytes // 2])
    with pytest.raises(ValueError, match=r"cannot read .*a\.tif"):
        find_pairs(path, "sequence")
    assert not caplog.records


@pytest.mark.parametrize(
    "names", ["r9 r10 r11", "run run@0001 run@0002", "run.ome run_1.ome run_2.ome"]
)
@pytest.mark.parametrize(("pairing", "step"), [("sequence", 1), ("ab", 2)])
def test_tiff_segments_form_one_recording(tmp_path, names, pairing, step):
    for name, segment in zip(names.split(), np.split(STACK, [3, 5]), strict=True):
        tifffile.imwrite(tmp_path / f"{name}.tif", segment, photometric="minisblack")
    expected = [STACK[index : index + 2] for index in range(0, 5, step)]
    assert_array_equal([piv.read_pair(*pair) for pair in find_pairs(tmp_path, pairing)], expected)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("r1 r2 r4", "r3.tif is missing"),
        ("cam1 cam2", "2 cameras"),
        ("r_A r_B", "separate recordings"),
        ("r1_A r1_B r2_A r2_B", "separate recordings"),
    ],
)
def test_tiff_stacks_that_are_not_one_recording_are_rejected(tmp_path, names, message):
    for name in names.split():
        tifffile.imwrite(tmp_path / f"{name}.tif", STACK)
    with pytest.raises((ValueError, OSError), match=message):
        find_pairs(tmp_path, "sequence")
