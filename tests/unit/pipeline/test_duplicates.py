from itertools import pairwise

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pivuq_lib.io.pairing import find_pairs
from pivuq_lib.pipeline.recording import prepare_recording, read_pairs
from pivuq_lib.synthetic.particles import render_particles

X, Y = np.random.default_rng(0).uniform(-60, 70, (2, 800))


def render_frame(position, seed):
    noise = np.random.default_rng(seed).normal(10, 2, (64, 64))
    return np.clip(150 * render_particles((64, 64), X + position, Y) + noise, 0, 255).astype(
        np.uint8
    )


def find_usable_pairs(frames, frame_step=1, pairing="sequence"):
    """Return the interval count of each measurable pair, by index."""
    recording = prepare_recording(find_pairs(frames, pairing, frame_step=frame_step), None, False)
    results = enumerate(zip(recording, read_pairs(recording), strict=True))
    return {n: item.pair.interval_count for n, (item, data) in results if not data.problem}


@given(st.sets(st.integers(3, 14), max_size=4), st.booleans(), st.integers(1, 2))
def test_usable_pairs_span_their_interval_count(repeats, is_lost, frame_step):
    times = [0]
    for index in range(1, 16):
        times.append(times[-1] if index in repeats else index if is_lost else times[-1] + 1)
    usable = find_usable_pairs([render_frame(2 * time, time) for time in times], frame_step)
    assert len(usable) >= 16 - frame_step - (frame_step + 1) * len(repeats)
    assert all(times[n + frame_step] - times[n] == count for n, count in usable.items())


@pytest.mark.parametrize("quality", [50, 90])
def test_reencoded_repeat_is_rejected_with_next_pair(quality):
    frames = [render_frame(1.5 * index, index) for index in range(8)]
    frames[4] = cv2.imdecode(
        cv2.imencode(".jpg", frames[3], [cv2.IMWRITE_JPEG_QUALITY, quality])[1], 0
    )
    assert list(find_usable_pairs(frames)) == [0, 1, 2, 5, 6]


@pytest.mark.parametrize(
    ("frame_step", "expected"),
    [(1, dict.fromkeys((1, 3, 5, 7), 1)), (4, dict.fromkeys(range(6), 2))],
)
def test_upsampled_video_keeps_distinct_pairs(frame_step, expected):
    frames = [render_frame(2 * (index // 2), index // 2) for index in range(10)]
    assert find_usable_pairs(frames, frame_step) == expected


def test_identical_exposures_are_rejected_in_double_frames():
    frames = [render_frame(time, time) for time in (0, 1, 2, 2, 4, 5)]
    assert list(find_usable_pairs(frames, pairing="ab")) == [0, 2]


@pytest.mark.parametrize(
    "positions",
    [
        np.zeros(12),
        np.r_[np.zeros(6), 2 * np.arange(6)],
        4 * np.cos((np.arange(24) + 0.5) * np.pi / 5),
    ],
    ids=["still", "starting", "oscillating"],
)
def test_fluid_at_rest_is_not_a_repeat(positions):
    frames = [render_frame(position, seed) for seed, position in enumerate(positions)]
    assert len(find_usable_pairs(frames)) == len(frames) - 1


def test_ab_pair_that_starts_with_a_repeat_is_rejected():
    frames = [render_frame(time, time) for time in (0, 1, 1, 3, 4, 5)]
    assert list(find_usable_pairs(frames, pairing="ab")) == [0, 2]


def test_slow_ab_pair_is_not_a_repeat():
    frames = [render_frame(x, seed) for seed, x in enumerate((0, 3, 20, 20.05, 40, 43))]
    assert list(find_usable_pairs(frames, pairing="ab")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("positions", "options", "expected"),
    [
        ([0, 0.6, 20, 20, 40, 40.6], {"pairing": "ab"}, {0: 1, 2: 1}),
        ([0, 0.6, 20, 20.3, 40, 40.6], {"pairing": "ab"}, {0: 1, 1: 1, 2: 1}),
        ([0, 2, *[4] * 8, 20, 22], {}, {0: 1, 1: 1, 10: 1}),
        (np.repeat([0, 2, 4, 6], 6), {}, {5: 1, 11: 1, 17: 1}),
        ([*[0] * 7, 2, 4], {}, dict.fromkeys(range(8), 1)),
        (np.repeat([0, 0.2, 0.4, 0.6], 3), {"frame_step": 6}, dict.fromkeys(range(6), 6)),
    ],
    ids=["ab repeat", "ab slow", "stall", "upsampled", "starting", "slow with skipped blocks"],
)
def test_reencoded_video_keeps_pairs_of_known_interval(tmp_path, positions, options, expected):
    with av.open(tmp_path / "v.mkv", "w") as container:
        stream = container.add_stream("ffv1", 30, width=64, height=64, pix_fmt="gray")
        for index, position in enumerate(positions):
            pixels = render_frame(position, int(10 * position))
            pixels[index] += 1
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        container.mux(stream.encode())
    assert find_usable_pairs(tmp_path / "v.mkv", **options) == expected


def test_repeat_at_end_of_burst_is_rejected(tmp_path):
    for number, time in {1: 1, 2: 2, 3: 3, 4: 3, 21: 21, 22: 22, 23: 23, 24: 24}.items():
        cv2.imwrite(tmp_path / f"{number}.png", render_frame(time, time))
    assert find_usable_pairs(tmp_path, frame_step=2) == {0: 2, 2: 2, 3: 2}


def test_listed_sequence_is_checked_for_repeats():
    frames = [render_frame(time, time) for time in (0, 1, 1, 3, 4)]
    assert list(find_usable_pairs(list(pairwise(frames)), pairing=None)) == [0, 3]
