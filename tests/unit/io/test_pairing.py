import os
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pivuq_lib.io.pairing import find_pairs


def write_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4)).save(directory / f"{name}.png")
    return directory


def list_pair_names(source, *arguments, **options):
    pairs = find_pairs(source, *arguments, **options)
    return [pair.name.replace(".png", "").replace(" + ", "+") for pair in pairs]


@pytest.mark.parametrize(
    ("names", "pairing", "expected"),
    [
        ("i1 i2 i3 i4", "ab", "i1+i2 i3+i4"),
        ("i1 i2", None, "i1+i2"),
        ("A B", None, "A+B"),
        ("c1a c1b c2a c2b", None, "c1a+c1b c2a+c2b"),
        ("A01 A02 B01 B02", None, "A01+B01 A02+B02"),
        ("r1_1 r1_2 r2_1 r2_2 r3_1 r3_2", None, "r1_1+r1_2 r2_1+r2_2 r3_1+r3_2"),
        ("r1_2 r1_3 r2_2 r2_3", "ab", "r1_2+r1_3 r2_2+r2_3"),
        ("c1a c1b c2a c2b", "sequence", "c1a+c1b c1b+c2a c2a+c2b"),
        ("t100 t217 t420 t433", "ab", "t100+t217 t420+t433"),
        ("i1 i2 i3 i4 mask ._i1", "ab", "i1+i2 i3+i4"),
        # Bursts.
        ("i1 i2 i3 i21 i22 i23", "sequence", "i1+i2 i2+i3 i21+i22 i22+i23"),
        ("i1 i2 i3 i4 i22 i23 i24 i25", "ab", "i1+i2 i3+i4 i22+i23 i24+i25"),
        ("i1 i2 i4 i5 i7 i8", "ab", "i1+i2 i4+i5 i7+i8"),
        # Missing frames keep their positions.
        ("j1A j1B j2A j3A j3B", None, "j1A+j1B j2A+j2B j3A+j3B"),
        ("j1A j1B j3A j3B j4A j4B", None, "j1A+j1B j2A+j2B j3A+j3B j4A+j4B"),
        ("i01 i02 i03 i05 i06", "ab", "i01+i02 i03+i04 i05+i06"),
        ("i01 i02 i03", "ab", "i01+i02 i03+i04"),
        ("i1 i2 i4 i5", "sequence", "i1+i2 i2+i3 i3+i4 i4+i5"),
        ("i00 i01 i11 i20 i21", "ab", "i00+i01 i10+i11 i20+i21"),
        ("i-02 i00 i01", "sequence", "i-02+i-01 i-01+i00 i00+i01"),
        ("i_-11 i_-10 i_-8", "sequence", "i_-11+i_-10 i_-10+i_-9 i_-9+i_-8"),
        ("t0.25 t0.50 t1.00", "sequence", "t0.25+t0.50 t0.50+t0.75 t0.75+t1.00"),
        ("t100 t133 t200 t234", "sequence", "t100+t133 t133+t167 t167+t200 t200+t234"),
    ],
)
def test_names_determine_pairs(tmp_path, names, pairing, expected):
    (tmp_path / "notes.txt").touch()
    assert list_pair_names(write_files(tmp_path, names.split()), pairing) == expected.split()


@pytest.mark.parametrize(
    "names",
    [
        "i8 i9 I10 i11",
        "i10 i20 i30",
        "i1_1030 i2_1041 i3_1057",
        "i000058 i000059 i000060 i000061",
        "i000000 i000050 i000100 i000150",
        "cam0001 cam0002 cam0003",
        "i-1 i-2 i-3 i-4 i-5",
        "Img-000002 Img-000001 Img000000 Img000001",
        "i-2 i-1 i+0 i+1",
        "i--2 i--1 i-0 i-1",
        "i_-11 i_-10 i_-9",
        "-3 -2 -1",
        "t0.25 t0.5 t0.75 t1.0 t1.25",
        "t-0.5 t-0.25 t0 t0.25",
        "t0,5s t0,75s t1s",
        "t0p05 t0p1 t0p15",
        "t9.0e-04 t1.0e-03 t1.1e-03",
        "run1.9 run1.10 run1.11",
        "120058_001 120058_002 120059_003 120100_004",
        "t1704067200000000000 t1704067200033000000 t1704067200067000000",
    ],
)
def test_names_determine_sequence_order(tmp_path, names):
    expected = [f"{a}+{b}" for a, b in pairwise(names.split())]
    assert list_pair_names(write_files(tmp_path, names.split()), "sequence") == expected


@pytest.mark.parametrize("start", ["2025-03-04 12:59:58", "2025-12-31 23:59:58"])
@pytest.mark.parametrize(
    ("template", "interval"),
    [
        ("IMG_%H%M%S", 1),
        ("%Hh%Mm%Ss", 1),
        ("%Y%m%d%H%M%S", 1),
        ("run 2 %Y-%m-%d at %H.%M.%S", 1),
        ("%d-%m-%Y_%H-%M-%S", 1),
        ("%Y%m%d_%H%M%S_%f", 0.4),
        ("%Y-%m-%dT%H-%M-%S.%f", 0.4),
    ],
)
def test_clock_times_determine_order_and_gaps(tmp_path, start, template, interval):
    times = [datetime.fromisoformat(start) + timedelta(seconds=n * interval) for n in range(8)]
    names = [time.strftime(template) for time in times]
    expected = [f"{a}+{b}" for a, b in pairwise(names)]
    assert list_pair_names(write_files(tmp_path, names), "sequence") == expected
    (tmp_path / f"{names[6]}.png").unlink()
    pairs = find_pairs(tmp_path, "sequence")
    assert [pair.b.exists() for pair in pairs] == [True] * 5 + [False, True]


@pytest.mark.parametrize(
    ("names", "pairing", "message"),
    [
        ("i1 i2 i3 i4", None, "--pairing"),
        ("i1 i2 i3 i4", "pairs", "ab, sequence"),
        ("i2 i3 i4", "ab", "first or the last"),
        ("left1 left2 right1 right2", "ab", "more than one set"),
        ("r1_1 r1_2 r1_3 r2_1 r2_2 r2_3", "sequence", "restarts"),
        ("v1_0000 v1_0001 v2_0000 v2_0001", None, "restarts"),
        ("cam1_1 cam1_2 cam2_1 cam2_2", "ab", "2 cameras"),
        ("01_Camera-1 01_Camera-2 02_Camera-1 02_Camera-2", None, "2 cameras"),
        ("01_c1 01_c2 02_c1 02_c2", None, "2 cameras"),
        ("camA_1 camB_1 camA_2 camB_2", None, "2 cameras"),
        ("C001H001S0001000001 C002H001S0001000001", None, "2 cameras"),
        ("i1 i01 i2", "sequence", "same frame number"),
        ("t100 t217 t420 t433", "sequence", "not evenly spaced"),
        ("p1A p2A p8B p9B", None, "no A frame has a B"),
        ("i1", "ab", "at least 2"),
        ("", None, "no images"),
    ],
)
def test_ambiguous_names_are_rejected_with_the_cause(tmp_path, names, pairing, message):
    with pytest.raises((ValueError, OSError), match=message):
        find_pairs(write_files(tmp_path, names.split()), pairing)


def test_hyphenated_numbers_written_in_descending_order_are_rejected(tmp_path):
    for number in range(-6, 0):
        write_files(tmp_path, [f"Img{number:07}"])
        os.utime(tmp_path / f"Img{number:07}.png", (0, 100 + number))
    with pytest.raises(ValueError, match="negative"):
        find_pairs(tmp_path, "sequence")


def test_directory_names_count_as_part_of_the_name(tmp_path):
    write_files(
        tmp_path, ["s10/a", "s10/b", "s9/a", "s9/b", "cam1/1", "cam1/2", "cam2/1", "cam2/2"]
    )
    assert [pair.a.parent.name for pair in find_pairs(tmp_path / "s*/*.png")] == ["s9", "s10"]
    with pytest.raises(ValueError, match="2 cameras"):
        find_pairs(tmp_path / "cam*/*.png", "ab")


@given(st.sets(st.integers(3, 18), max_size=5))
def test_missing_frames_shift_no_pair(tmp_path_factory, missing):
    names = [f"i{n:02}" for n in range(1, 21) if n not in missing]
    directory = write_files(tmp_path_factory.mktemp("frames"), names)
    assert list_pair_names(directory, "ab") == [f"i{n:02}+i{n + 1:02}" for n in range(1, 21, 2)]


@given(st.sets(st.integers(-30, 30), max_size=12), st.integers(1, 3))
def test_sequence_pairs_are_frame_step_apart(tmp_path_factory, numbers, frame_step):
    names = [f"i_{n}" for n in numbers | set(range(-3, 4))]
    directory = write_files(tmp_path_factory.mktemp("frames"), names)
    for pair in find_pairs(directory, "sequence", frame_step=frame_step):
        assert int(pair.b.stem[2:]) - int(pair.a.stem[2:]) == pair.interval_count == frame_step


def test_frame_step_implies_a_sequence(tmp_path):
    write_files(tmp_path, ["i1", "i2", "i3", "i4"])
    assert list_pair_names(tmp_path, frame_step=2) == ["i1+i3", "i2+i4"]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4, 9, 9), {"frame_step": 0}, "frame_step must be"),
        ((4, 9, 9), {"frame_step": 4}, "at least 5 frames"),
        ((4, 9, 9), {"frame_step": 2, "pairing": "ab"}, "needs a sequence"),
        ((4, 9, 9), {"frame_step": 2, "stacked": True}, "needs a sequence"),
        ((4, 2, 9, 9), {"frame_step": 2}, "needs a sequence"),
        ((4, 9, 9), {"pairing": "sequence", "stacked": True}, "does not apply"),
        ((3, 9, 9), {"pairing": "ab"}, "even number"),
        ((0, 9, 9), {}, "at least 2 frames"),
    ],
)
def test_contradictory_options_are_rejected(shape, options, message):
    with pytest.raises(ValueError, match=message):
        find_pairs(np.zeros(shape), **options)


def test_patterns_lists_and_arrays_are_sources(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    directory = write_files(tmp_path / "été [1]", ["i9", "i10", "i11"])
    expected = find_pairs(directory, "sequence")
    assert find_pairs("~/été [1]/i*.png", "sequence") == expected
    assert find_pairs(sorted(map(str, directory.iterdir())), "sequence") == expected
    assert find_pairs([tuple(pair) for pair in expected]) == expected
    assert len(find_pairs(np.zeros((6, 40, 40)), "sequence")) == 5
    assert len(find_pairs(np.zeros((6, 2, 40, 40)))) == 6
    assert len(find_pairs(np.zeros((6, 80, 40)), stacked=True)) == 6


def test_selected_pairs_keep_their_interval_count():
    pairs = find_pairs(np.zeros((6, 40, 40)), frame_step=3)
    assert [pair.interval_count for pair in find_pairs(pairs[:2])] == [3, 3]
