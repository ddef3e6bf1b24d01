"""The shared options reach `analyze`."""

import pytest
import xarray as xr

import pivuq_lib as piv
from pivuq_lib.cli.main import main

COMMAND = "analyze a.png b.png -o field.nc --method correlation"


@pytest.fixture(autouse=True)
def frame_directory(write_frames, monkeypatch):
    monkeypatch.chdir(write_frames(["a.png", "b.png"]))


@pytest.mark.parametrize("roi", ["16,8,80,90", "16 8 80 90", "16, 8, 80, 90"])
def test_roi_accepts_commas_and_spaces(roi):
    assert main(f"{COMMAND} --roi {roi} --device cpu".split()) == 0
    expected = piv.analyze("a.png", "b.png", method="correlation", roi=(16, 8, 80, 90))
    xr.testing.assert_identical(piv.load("field.nc"), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--roi 0,0,64", "roi must be (x0, y0, x1, y1)"),
        ("--roi 0,0,64,6.4", "--roi: expected integers"),
        ("--roi 0,0,64,640", "roi y1 must be an integer from 32 to 96 px"),
        ("--device tpu", "--device: invalid choice"),
        ("--device gpu", "device does not apply"),
        ("--camera absent.json", "absent.json"),
        ("--camera absent.json --y-up", "do not apply with camera"),
    ],
)
def test_invalid_option_prints_one_line(options, message, capsys):
    assert main(f"{COMMAND} {options}".split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
