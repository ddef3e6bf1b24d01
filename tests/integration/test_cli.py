import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import xarray as xr
from PIL import Image

import pivuq_lib as piv
from pivuq_lib.cli.main import main


@pytest.fixture
def frame_directory(write_frames, monkeypatch):
    monkeypatch.chdir(write_frames(["a.png", "b.png"]))
    Image.new("L", (50, 40)).save("small.png")
    Image.new("L", (96, 96)).save("black.png")
    Path("corrupt.tif").write_text("corrupt")
    Path("corrupt.mp4").write_text("corrupt")


def test_installed_command_saves_field_and_figure(frame_directory):
    command = shutil.which("pivuq", path=Path(sys.executable).parent)
    arguments = "analyze a.png b.png -o field.nc --plot field.png --scale 1e-4 --dt 0.002 --y-up"
    process = subprocess.run([command, *arguments.split()], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert "24 x 24 vectors" in process.stdout
    xr.testing.assert_identical(
        piv.load("field.nc"), piv.analyze("a.png", "b.png", scale=1e-4, dt=0.002, y_up=True)
    )
    assert Image.open("field.png").width > 1000


@pytest.mark.parametrize("windows", ["32,16", "32 16"])
def test_options_are_passed_to_method(frame_directory, windows):
    arguments = f"analyze a.png b.png -o f.nc --method correlation --windows {windows} --spacing 4"
    assert main(f"{arguments} --mask black.png --background black.png --invert".split()) == 0
    options = {"mask": "black.png", "background": "black.png", "invert": True, "spacing": 4}
    xr.testing.assert_identical(
        piv.load("f.nc"),
        piv.analyze("a.png", "b.png", method="correlation", windows=(32, 16), **options),
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("analyze a.png small.png -o f.nc", "differ in size"),
        ("analyze a.png corrupt.tif -o f.nc", "corrupt.tif: it is damaged"),
        ("analyze a.png absent.png -o f.nc", "absent.png is missing"),
        ("analyze a.png -o f.nc", "give a second frame"),
        ("analyze a.png b.png -o f.nc --dt 0", "dt must be"),
        ("analyze a.png b.png -o f.nc --dt -0.5", "dt must be"),
        ("analyze a.png b.png -o f.nc --scale 0,1", "invalid float"),
        ("analyze a.png b.png -o f.nc --speed 3", "unrecognized arguments: --speed"),
        ("analyze a.png b.png -o f.nc --windows 32", "does not apply"),
        ("analyze a.png b.png -o f.nc --weights absent.onnx", "absent.onnx"),
        ("analyze a.png b.png -o f.xls", "must end in"),
        ("analyze a.png b.png -o f.nc --plot a.png", "would overwrite"),
        ("analyze a.png b.png -o f.nc --plot absent/f.png", "does not exist"),
        ("series absent -o f.zarr", "no images"),
        ("series corrupt.mp4 -o f.zarr", "not a video"),
        ("series a.png b.png -o f.zarr --spacing 0", "spacing must be"),
        ("", "required"),
    ],
)
def test_error_prints_one_line_and_writes_nothing(frame_directory, capfd, arguments, message):
    expected_files = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(arguments.split()) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == expected_files
