import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import pivuq_lib as piv
from pivuq_lib.io.pairing import find_pairs

FRAMES = np.random.default_rng(0).integers(0, 256, (4, 32, 40), np.uint16)


def pack_samples(samples, bit_depth):
    if bit_depth % 8 == 0:
        return samples.astype(f"<u{bit_depth // 8}").tobytes()
    return np.packbits(samples.reshape(-1, 1) >> np.arange(bit_depth)[::-1] & 1).tobytes()


def write_b16(directory):
    header = struct.pack("<4s4I", b"PCO-", 128 + FRAMES[0].nbytes, 128, 40, 32).ljust(128, b"\0")
    (directory / "run.b16").write_bytes(header + pack_samples(FRAMES[0], 16))
    return directory / "run.b16"


def write_mraw(directory, bit_depth=16, suffix=".cih", save_step=1, frame_count=4):
    values = 40, 32, bit_depth, frame_count, 5000, 1000, save_step
    template = {
        ".cih": "#Camera Information Header\r\nImage Width : {}\r\nImage Height : {}\r\n"
        "Color Bit : {}\r\nTotal Frame : {}\r\nRecord Rate(fps) : {}\r\n"
        "Original Total Frame : {}\r\nSave Step : {}\r\n",
        ".cihx": "CIHX\0\xff<cih><imageFileInfo><width>9</width></imageFileInfo><imageDataInfo>"
        "<width>{}</width><height>{}</height><bit>{}</bit></imageDataInfo>"
        "<totalFrame>{}</totalFrame><recordRate>{}</recordRate>"
        "<recordedFrame>{}</recordedFrame><skipFrame>{}</skipFrame></cih>",
    }[suffix]
    (directory / f"run{suffix}").write_bytes(template.format(*values).encode("latin-1"))
    (directory / "run.mraw").write_bytes(pack_samples(FRAMES, bit_depth))
    return directory / f"run{suffix}"


def write_cine(directory, bit_depth=16, times=(0, 1, 2, 3), frames=FRAMES, encoding=0):
    """Write a recording at 5000 Hz, with `times` in its intervals."""
    packing = {10: 256, 12: 1024}.get(bit_depth, 0)
    pixel_bits = 16 if packing else bit_depth * frames[0, 0, 0].size
    images = [pack_samples(frame if packing else frame[::-1], bit_depth) for frame in frames]
    images = [struct.pack("<2I", 8, len(image)) + image for image in images]
    ticks = [2**62 + round(time / 5000 * 2**32) for time in times]
    blocks = struct.pack("<IH2x", 8, 1003) + struct.pack("<IH2x4Q", 40, 1002, *ticks)
    setup = struct.pack("<140x2sH624xI", b"ST", 772, 5000) + blocks
    table_offset = 84 + len(setup)
    (directory / "run.cine").write_bytes(
        struct.pack("<2s3H12x4I8x", b"CI", 44, encoding, 1, 4, 44, 84, table_offset)
        + struct.pack("<3I2HI20x", 40, 40, 32, 1, pixel_bits, packing)
        + setup
        + struct.pack("<4Q", *(table_offset + 32 + index * len(images[0]) for index in range(4)))
        + b"".join(images)
    )
    return directory / "run.cine"


def assert_recording(path, times, interval_counts):
    pairs = find_pairs(path)
    assert_array_equal(
        [piv.read_pair(*pair) for pair in pairs], [FRAMES[n : n + 2] for n in range(3)]
    )
    assert_allclose([pair.time for pair in pairs], times, rtol=1e-5)
    assert [pair.interval_count for pair in pairs] == interval_counts


@pytest.mark.parametrize("suffix", [".cih", ".cihx"])
@pytest.mark.parametrize(("bit_depth", "save_step"), [(8, 1), (12, 1), (16, 5)])
def test_mraw_gives_frames_and_rate(tmp_path, bit_depth, save_step, suffix):
    header_path = write_mraw(tmp_path, bit_depth, suffix, save_step)
    for source in (header_path, tmp_path / "run.mraw", tmp_path):
        assert_recording(source, np.arange(3) * save_step / 5000, [1, 1, 1])


def test_mraw_without_header_is_rejected(tmp_path):
    write_mraw(tmp_path).unlink()
    with pytest.raises(FileNotFoundError, match=r"run.mraw needs a \.cihx or \.cih"):
        find_pairs(tmp_path)


def test_mraw_frame_is_read_without_loading_the_recording(tmp_path):
    write_mraw(tmp_path, 12, frame_count=20_000)
    with (tmp_path / "run.mraw").open("r+b") as file:
        file.truncate(20_000 * 32 * 60)
    piv.read_frame(tmp_path / "run.mraw")
    tracemalloc.start()
    frame = piv.read_frame(tmp_path / "run.mraw", 19_999)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not frame.any()
    assert peak_bytes < 1_000_000


@pytest.mark.parametrize(
    ("bit_depth", "times", "interval_counts"),
    [(8, [0, 1, 2, 3], [1, 1, 1]), (12, [0, 10, 20, 30], [1, 1, 1]), (16, [0, 1, 3, 4], [1, 2, 1])],
)
def test_cine_gives_frames_and_timestamps(tmp_path, bit_depth, times, interval_counts):
    path = write_cine(tmp_path, bit_depth, times)
    assert_recording(path, np.array(times[:3]) / 5000, interval_counts)


@pytest.mark.parametrize("period", [1, 6.67])
def test_cine_frame_straddling_gives_unit_intervals(tmp_path, period):
    pairs = find_pairs(write_cine(tmp_path, times=[0, 0.07, period, period + 0.07]), "ab")
    assert_allclose(
        [[pair.time, pair.interval_count] for pair in pairs],
        [[0, 1], [period / 5000, 1]],
        rtol=1e-4,
    )


def test_cine_packed_10_bit_is_linearized(tmp_path):
    codes = np.resize(np.uint16([64, 128, 539, 1014]), FRAMES.shape)
    frame = piv.read_frame(write_cine(tmp_path, 10, frames=codes))
    # BT.709 maps the signal 0.5 (code 539) to 0.2596 of the range.
    assert_allclose(
        frame[0, :4], [64, 64 + 64 * 4000 / 950 / 4.5, 64 + 0.2596 * 4000, 4064], atol=0.5
    )


def test_cine_color_becomes_gray(tmp_path):
    mosaic = np.tile(np.uint16([[100, 200], [200, 20]]), (4, 16, 20))
    assert_allclose(piv.read_frame(write_cine(tmp_path, frames=mosaic, encoding=2)), 130)
    blue = FRAMES[..., None] * np.uint16([1, 0, 0])
    assert_allclose(piv.read_frame(write_cine(tmp_path, frames=blue)), 0.114 * FRAMES[0], rtol=1e-6)


@pytest.mark.parametrize(
    ("write_file", "offsets"),
    [
        (write_b16, range(24)),
        (write_cine, [*range(64), 226, 227, *range(852, 944)]),
        (write_mraw, range(170)),
        (lambda directory: write_mraw(directory, 12, ".cihx"), range(240)),
    ],
    ids=["b16", "cine", "cih", "cihx"],
)
@settings(max_examples=120)
@given(data=st.data())
def test_mutated_header_gives_the_frame_or_one_line(tmp_path_factory, write_file, offsets, data):
    path = write_file(tmp_path_factory.mktemp("camera", numbered=True))
    content, offset = bytearray(path.read_bytes()), data.draw(st.sampled_from(offsets))
    byte = data.draw(st.none() | st.sampled_from(b"\0\xff9") | st.integers(0, 255))
    content[offset:] = b"" if byte is None else bytes([byte]) + content[offset + 1 :]
    path.write_bytes(content)
    try:
        frame = piv.read_frame(path)
        assert path.suffix == ".b16" or len(find_pairs(path)) <= 3
    except ValueError as error:
        assert str(error).startswith(f"cannot read {path}: ") or "at least 2" in str(error)
        assert "\n" not in str(error)
    else:
        assert_array_equal(frame, FRAMES[0])


@pytest.mark.parametrize(
    ("name", "shape", "expected", "frame_count", "interval"),
    [
        ("cine_781.cine", (256, 256), [2921, 2935, 2809, 176_860_542], 15, 10 / 90_000),
        ("beam.mraw", (80, 1024), [76, 85, 538, 62_998_095], 4, 1 / 50_000),
        ("Cam1_0001A.b16", (1040, 1392), [0, 772, 776, 1_189_334_196], 1, None),
    ],
)
def test_camera_samples_match_published_readers(
    external_data_directory, name, shape, expected, frame_count, interval
):
    path = external_data_directory / "samples" / "camera_formats" / name
    frame = piv.read_frame(path)
    assert frame.shape == shape
    assert [frame[0, 0], frame[10, 20], frame[-1, -1], frame.sum(dtype=float)] == expected
    if interval:
        times = [pair.time for pair in find_pairs(path)]
        assert_allclose(times, np.arange(frame_count - 1) * interval, rtol=1e-3)
