from fractions import Fraction

import av
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pivuq_lib as piv
from pivuq_lib.io.images import Reader
from pivuq_lib.io.pairing import find_pairs

OPEN_GOP = {"g": "6", "x264-params": "open-gop=1:scenecut=0:b-adapt=0"}


def write_video(path, times, codec="libx264", rate=30, frames=None, options=None, rotation=0):
    """Write frames at `times`, in nominal intervals; by default the level is 20 + 8 * index."""
    frames = frames or [np.full((48, 64), 20 + 8 * index, np.uint8) for index in range(len(times))]
    source_format = "gray" if frames[0].dtype == np.uint8 else "gray16le"
    pixel_format = {"ffv1": source_format, "rawvideo": "gray", "mjpeg": "yuvj420p"}.get(
        codec, "yuv420p"
    )
    time_base = Fraction(1, rate if all(time % 1 == 0 for time in times) else 100 * rate)
    with av.open(path, "w") as container:
        stream = container.add_stream(
            codec, rate, options, width=64, height=48, pix_fmt=pixel_format, time_base=time_base
        )
        stream.set_display_rotation(rotation)
        for time, pixels in zip(times, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, source_format)
            frame.pts, frame.time_base = round(time / rate / time_base), time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def get_index(frame):
    return round((frame.mean() - 20) / 8)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("v.mp4", "libx264", OPEN_GOP),
        ("v.mkv", "libx264", OPEN_GOP),
        ("v.avi", "libx264", {"g": "6"}),
        ("v.avi", "libx264", OPEN_GOP),
        ("v.avi", "mpeg2video", {"g": "6", "bf": "2", "qmax": "2"}),
        ("v.avi", "mpeg4", {"bf": "2", "qmax": "2"}),
        ("v.mov", "mjpeg", None),
        ("v.mov", "rawvideo", None),
    ],
)
def test_video_frames_are_found_in_any_order(tmp_path, name, codec, options):
    path = write_video(tmp_path / name, range(20), codec, options=options)
    assert [get_index(piv.read_frame(path, index)) for index in range(20)] == list(range(20))
    with Reader() as reader:
        pairs = [reader.read_pair(*pair, False) for pair in find_pairs(path, frame_step=3)]
    assert [list(map(get_index, pair)) for pair in pairs] == [[n, n + 3] for n in range(17)]


@pytest.mark.parametrize("rate", [30, 240])
@pytest.mark.parametrize(
    ("name", "codec"), [("v.mp4", "libx264"), ("v.mkv", "libx264"), ("v.avi", "mjpeg")]
)
def test_dropped_frames_lengthen_the_interval(tmp_path, name, codec, rate):
    times = np.array([0, 1, 2, 4, 5, 8, 9, 10])
    path = write_video(tmp_path / name, times.tolist(), codec, rate)
    for step in (1, 2):
        pairs = find_pairs(path, frame_step=step)
        assert_array_equal([pair.interval_count for pair in pairs], times[step:] - times[:-step])
        assert_allclose([pair.time for pair in pairs], times[:-step] / rate)


def test_variable_frame_rate_gives_fractional_intervals(tmp_path):
    pairs = find_pairs(write_video(tmp_path / "v.mp4", [0, 1, 2, 3.5, 4.5, 5.5, 6.5], "mjpeg"))
    assert_allclose([pair.interval_count for pair in pairs], [1, 1, 1.5, 1, 1, 1])


def test_dropped_frame_shifts_no_ab_pair(tmp_path):
    pairs = find_pairs(write_video(tmp_path / "v.mkv", [0, 1, 3, 4, 5]), "ab")
    assert [pair.name.replace("v.mkv", "") for pair in pairs] == [
        "[0] + [1]",
        "[dropped] + [2]",
        "[3] + [4]",
    ]
    assert_allclose([pair.time for pair in pairs], [0, 2 / 30, 4 / 30])


def test_dropped_frames_at_unknown_positions_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="does not record which"):
        find_pairs(write_video(tmp_path / "v.avi", [0, 1, 2, 4, 5, 6, 7, 8, 9]))


def test_video_keeps_16_bits_and_applies_rotation(tmp_path):
    frames = list(np.random.default_rng(0).integers(0, 2**16, (2, 48, 64), np.uint16))
    path = write_video(tmp_path / "v.mkv", [0, 1], "ffv1", frames=frames, rotation=90)
    assert_array_equal(piv.read_pair(path), np.rot90(frames, axes=(1, 2)))


def test_palette_video_is_read_from_any_frame(tmp_path):
    indices = np.random.default_rng(0).integers(0, 256, (4, 48, 64), np.uint8)
    palette = np.uint8([[255, level, level, level] for level in range(255, -1, -1)])
    with av.open(tmp_path / "v.avi", "w") as container:
        stream = container.add_stream("rawvideo", 30, width=64, height=48, pix_fmt="pal8")
        for frame in indices:
            container.mux(stream.encode(av.VideoFrame.from_ndarray((frame, palette), "pal8")))
    assert_array_equal([piv.read_frame(tmp_path / "v.avi", n) for n in range(4)], 255 - indices)


def test_truncated_video_has_only_the_frames_that_exist(tmp_path):
    frames = list(np.random.default_rng(0).integers(0, 256, (20, 48, 64), np.uint8))
    path = write_video(tmp_path / "v.mkv", range(20), "ffv1", frames=frames)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    pairs = find_pairs(path)
    assert 7 <= len(pairs) <= 9
    assert_array_equal(piv.read_pair(*pairs[-1]), frames[len(pairs) - 1 : len(pairs) + 1])


def test_damaged_frame_affects_no_other_frame(tmp_path):
    path = write_video(tmp_path / "v.mov", range(6), "mjpeg")
    with av.open(path) as container:
        packet = list(container.demux(video=0))[2]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(bytes(packet.size))
    with Reader() as reader:
        pages = reader.list_pages(path)
        with pytest.raises(ValueError, match="is damaged"):
            reader.read_frame(pages.pop(2))
        assert [get_index(reader.read_frame(page)) for page in pages] == [0, 1, 3, 4, 5]


def test_laboratory_video_seek_matches_sequential_decoding(external_data_directory):
    path = external_data_directory / "lab" / "video" / "example_video.mp4"
    with Reader() as reader:
        frames = [reader.read_frame(page) for page in reader.list_pages(path)]
    for index in (1, len(frames) // 2, len(frames) - 1):
        assert_array_equal(piv.read_frame(path, index), frames[index])
