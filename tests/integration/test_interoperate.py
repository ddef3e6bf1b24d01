"""`pivuq uncertainty`, the figure options of the command, and the how-to page."""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from openpiv import tools, windef
from PIL import Image

import pivuq_lib as piv
from pivuq_lib.cli.main import main
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair

FLOW = flows.combine(flows.uniform(1, 2), flows.vortex(2, 50, (90, 70)))
# Window centers in px, and the displacement with y down.
X, Y = (grid.ravel() for grid in np.meshgrid(np.arange(7.5, 192, 16), np.arange(7.5, 160, 16)))
U, V = FLOW(X, Y)
# At 0.1 mm/px and 2 ms, with y up from row 100 and x from column 30.
WORLD = np.column_stack([(X - 30) / 10, (100 - Y) / 10, U / 20, -V / 20])
WORLD[40, 2:] = 0


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, frame in zip("ab", particle_pair(FLOW, (160, 192), Optics(noise=0.1)), strict=True):
        Image.fromarray(frame.astype(np.float32)).save(f"{name}.tif")
    header = 'DaVis 8.1.6 2D-vector 16 10 12 "position" "mm" "position" "mm" "velocity" "m/s"'
    np.savetxt("B00001.txt", WORLD, "%.6g", "\t", header=header, comments="#")
    np.savetxt("plain.dat", WORLD, header='VARIABLES="x","y","u","v"\nZONE I=12, J=10', comments="")
    np.savetxt("pixels.txt", np.column_stack([X, Y, U, V]))
    np.savetxt("wrong_sign.txt", np.column_stack([X, Y, U, -V]))
    yield
    plt.close("all")


def test_how_to_page_runs():
    page = (Path(__file__).parents[2] / "book" / "interoperate.md").read_text()
    blocks, namespace = re.findall(r"```(\w+)\n(.*?)```", page, re.S), {}
    assert len(blocks) == 4
    for language, code in blocks:
        if language == "bash":
            assert main(shlex.split(code)[1:]) == 0
        else:
            exec(code, namespace)
    xr.testing.assert_identical(piv.load("field.nc"), namespace["field"])
    assert 0.005 < 20 * namespace["field"].sigma_u.median() < 0.05
    assert namespace["right"].collections[0].get_paths()
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    assert b"sigma_u 1 120 float" in Path("field.vtk").read_bytes()


@pytest.mark.parametrize(
    "arguments",
    ["B00001.txt --dt 2e-3", "plain.dat --units mm m/s --scale 1e-4 --dt 2e-3 --origin 30 100"],
)
def test_sigma_is_independent_of_units_and_axes(arguments):
    assert main(f"uncertainty a.tif b.tif {arguments} -o field.nc --plot field.png".split()) == 0
    assert main(["uncertainty", "a.tif", "b.tif", "pixels.txt", "-o", "pixels.nc"]) == 0
    actual, expected = (piv.load(f"{name}.nc").sigma_v.values for name in ("field", "pixels"))
    assert_allclose(20 * actual[::-1][6:], expected[6:], rtol=0.02)


def test_openpiv_output_gets_sigma():
    frames = [255 * frame for frame in piv.read_pair("a.tif", "b.tif")]
    tools.save("openpiv.txt", *windef.simple_multipass(*frames, windef.PIVSettings()))
    assert main(["uncertainty", "a.tif", "b.tif", "openpiv.txt", "-o", "field.nc"]) == 0
    field = piv.load("field.nc")
    error = np.stack([field.u, field.v]) - FLOW(*np.meshgrid(field.x, field.y))
    assert np.nanmedian(abs(error)) < 0.05
    assert 0.01 < field.sigma_u.median() < 0.08


def test_pair_option_selects_field(capsys):
    field = piv.load("pixels.txt")
    piv.save(xr.concat([field.assign(v=-field.v), field], "t"), "series.nc")
    arguments = ["uncertainty", "a.tif", "b.tif", "series.nc", "-o", "field.nc"]
    assert main(arguments) == 2
    assert "--pair from 0 to 1" in capsys.readouterr().err
    assert main([*arguments, "--pair", "1"]) == 0
    assert_allclose(piv.load("field.nc").v, field.v)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("wrong_sign.txt -o f.nc", "v has the wrong sign"),
        ("B00001.txt --dt 4e-3 -o f.nc", "check scale and dt"),
        ("B00001.txt -o f.nc", "dt=None"),
        ("plain.dat --units mm m/s --scale 1e-4 --dt 2e-3 -o f.nc", "origin"),
        ("pixels.txt -o pixels.txt", "would overwrite"),
        ("pixels.txt -o f.nc --streamlines", "needs --plot"),
        ("pixels.txt -o f.nc --plot f.png --limits 2 1", "ascending"),
    ],
)
def test_mistake_gives_one_line_and_no_output(capsys, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(f"uncertainty a.tif b.tif {arguments}".split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_analyze_passes_figure_options():
    options = "--color vorticity --limits -0.1 0.1 --arrows 12 --reference 2"
    assert main(f"analyze a.tif b.tif -o f.mat --plot f.svg {options}".split()) == 0
    (ax,) = plt.gcf().axes
    assert (ax.collections[0].get_clim(), ax.collections[1].N) == ((-0.1, 0.1), 120)
    assert "2 px/frame" in Path("f.svg").read_text()
