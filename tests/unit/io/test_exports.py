from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from openpiv import tools
from scipy.io import loadmat
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOGeometry import vtkTecplotReader
from vtkmodules.vtkIOLegacy import vtkRectilinearGridReader

import pivuq_lib as piv
from pivuq_lib.calibration.field import Calibration, assemble_field
from pivuq_lib.core.measurement import Status

DATA_DIRECTORY = Path(__file__).parents[2] / "data"


def create_field(calibration, components="uv", seed=0):
    """Create 5 x 7 random vectors with every status."""
    generator = np.random.default_rng(seed)
    layers = {name: generator.normal(2, 0.3, (5, 7)) for name in components}
    layers |= {f"sigma_{name}": generator.uniform(0.1, 0.2, (5, 7)) for name in components}
    status = np.zeros((5, 7), int)
    status[0, :6] = list(Status)
    x, y = (np.arange(4, 8 * size, 8) * (calibration.scale or 1.0) for size in (7, 5))
    attrs = {"method": "bayes", "sigma_kind": "total", "settings": "{}"}
    return assemble_field(x, y, layers, status, calibration, attrs)


FIELDS = {
    "pixels": create_field(Calibration(44, 56)),
    "y down": create_field(Calibration(44, 56, 5e-5, 2e-3)),
    "y up": create_field(Calibration(44, 56, 5e-5, 2e-3, True)),
    "world": create_field(Calibration(0, 0, units=("m", "s")), "uvw"),
}


@pytest.fixture(scope="module", params=["y down", "world", "series", "statistics", "vorticity"])
def result(request):
    if request.param in FIELDS:
        return FIELDS[request.param]
    if request.param == "vorticity":
        return piv.vorticity(FIELDS["y up"])
    return piv.load(DATA_DIRECTORY / f"{request.param}_1.nc")


def get_layers(result):
    layers = {name: layer for name, layer in result.items() if "x" in layer.dims}
    assert "valid" in layers
    return layers


def test_vtk_reads_export(result, tmp_path):
    piv.save(result, tmp_path / "result.vtk")
    reader = vtkRectilinearGridReader(file_name=str(tmp_path / "result.vtk"))
    reader.Update()
    grid = reader.GetOutput()
    assert_array_equal(vtk_to_numpy(grid.GetXCoordinates()), result.x)
    assert_array_equal(vtk_to_numpy(grid.GetYCoordinates()), result.y)
    assert_array_equal(vtk_to_numpy(grid.GetZCoordinates()), result.get("t", [0]))
    for name, layer in get_layers(result).items():
        actual = vtk_to_numpy(grid.GetPointData().GetArray(name))
        assert_allclose(actual, layer.values.ravel(), rtol=1e-6)
    if "u" in result:
        expected = [result.get(name, 0 * result.valid).values.ravel() for name in "uvw"]
        assert_allclose(vtk_to_numpy(grid.GetPointData().GetArray("velocity")).T, expected, 1e-6)
    assert reader.GetHeader().startswith(f"{result.axes}; x y [m]; ")
    assert "/s]" in reader.GetHeader()


def read_tecplot_zones(path):
    reader = vtkTecplotReader(file_name=str(path))
    reader.Update()
    blocks = reader.GetOutput()
    return reader, [blocks.GetBlock(index) for index in range(blocks.GetNumberOfBlocks())]


def test_vtk_reads_tecplot_export(result, tmp_path):
    piv.save(result, tmp_path / "result.dat")
    reader, zones = read_tecplot_zones(tmp_path / "result.dat")
    assert len(zones) == result.sizes.get("t", 1)
    points = vtk_to_numpy(zones[-1].GetPoints().GetData())
    assert_allclose(points.T[:2], np.reshape(np.meshgrid(result.x, result.y), (2, -1)), 1e-6)
    for name, layer in get_layers(result).items():
        actual = [vtk_to_numpy(zone.GetPointData().GetArray(name)) for zone in zones]
        expected = layer.fillna(-1 if name.startswith("sigma") else 0)
        assert_allclose(np.ravel(actual), expected.values.ravel(), rtol=1e-6)
    assert "x y [m]" in reader.GetDataTitle()


def test_matlab_export_keeps_variables_and_units(result, tmp_path):
    piv.save(result, tmp_path / "result.mat")
    loaded = loadmat(tmp_path / "result.mat", simplify_cells=True)
    for name, variable in result.transpose("y", "x", ...).variables.items():
        if name != "problem":
            assert_array_equal(loaded[name], variable.values)
        assert loaded["units"].get(name) == variable.attrs.get("units")
    assert loaded["attributes"]["axes"] == result.axes


def test_csv_export_keeps_variables_units_and_axes(result, tmp_path):
    piv.save(result, tmp_path / "result.csv")
    table = pd.read_csv(tmp_path / "result.csv")
    for name, layer in get_layers(result).items():
        assert_allclose(table[name], layer.values.ravel(), rtol=1e-6)
    assert_allclose(table.x[: result.x.size], result.x)
    expected = ["m", "s", result.axes.split()[-1]]
    assert table[["length_unit", "time_unit", "y_axis"]].iloc[-1].tolist() == expected


@pytest.mark.parametrize("suffix", [".txt", ".csv", ".dat"])
@pytest.mark.parametrize("name", FIELDS)
def test_text_export_survives_load(tmp_path, name, suffix):
    field = FIELDS[name]
    piv.save(field, tmp_path / f"field{suffix}")
    loaded, names = piv.load(tmp_path / f"field{suffix}"), [key for key in field if key != "status"]
    xr.testing.assert_allclose(loaded[names], field[names], rtol=1e-6)
    assert (loaded.axes, loaded.x.units, loaded.u.units) == (
        field.axes,
        field.x.units,
        field.u.units,
    )


@pytest.mark.parametrize("suffix", [".csv", ".dat"])
def test_series_text_export_survives_load(tmp_path, suffix):
    series = piv.load(DATA_DIRECTORY / "series_1.nc")
    piv.save(series, tmp_path / f"series{suffix}")
    assert_allclose(piv.load(tmp_path / f"series{suffix}").sigma_v, series.sigma_v, rtol=1e-6)


def test_names_stay_text(tmp_path):
    name = '=SUM(A1) "x"\nZONE'
    field = FIELDS["pixels"].assign({name: FIELDS["pixels"].u}).assign_coords(pair=name)
    for suffix in ("csv", "dat", "vtk", "mat"):
        piv.save(field, tmp_path / f"field.{suffix}")
    assert f"'{name}" in pd.read_csv(tmp_path / "field.csv")
    assert (tmp_path / "field.dat").read_text().count("\nZONE") == 1
    reader = vtkRectilinearGridReader(file_name=str(tmp_path / "field.vtk"))
    reader.Update()
    assert reader.GetOutput().GetPointData().HasArray(name)
    loaded = loadmat(tmp_path / "field.mat", simplify_cells=True)
    assert (loaded["pair"], loaded["x_SUM_A1___x__ZONE"].shape) == (name, (5, 7))


def test_matlab_export_refuses_oversized_variable(tmp_path):
    series = FIELDS["pixels"].expand_dims(t=2**24)
    with pytest.raises(ValueError, match="2 GiB"):
        piv.save(series, tmp_path / "series.mat")


@pytest.mark.parametrize("name", ["y down", "y up"])
def test_openpiv_draws_text_export_upright(tmp_path, name):
    field = FIELDS[name]
    piv.save(field, tmp_path / "field.txt")
    axes = plt.subplots()[1]
    tools.display_vector_field(tmp_path / "field.txt", ax=axes, show_invalid=False)
    arrows = axes.collections[0]
    is_drawn = arrows.U > 1e-6
    plt.close()
    assert is_drawn.sum() == field.valid.sum()
    assert (np.sign(arrows.V[is_drawn]) == (1 if field.y_up else -1)).all()
    # The first row of the field has 2 valid vectors, and is at the top only with y down.
    first_row = arrows.Y.min() if field.y_up else arrows.Y.max()
    assert (arrows.Y[is_drawn] == first_row).sum() == 2


@pytest.mark.parametrize("name", ["y down", "world"])
def test_pivpy_accepts_dataset(name):
    import pivpy.pivpy  # noqa: F401  (registers the accessor)
    from pivpy import schema

    field = FIELDS[name]
    dataset = piv.to_pivpy(field)
    schema.validate(dataset)
    assert_array_equal(dataset.chc[..., 0], field.valid)
    assert_array_equal(dataset.sigma_u[..., 0], field.sigma_u)
    assert ("sigma_w" in dataset) == ("w" in field)
    assert_allclose(dataset.piv.average.u.where(field.valid), field.u.where(field.valid))


@pytest.mark.parametrize("suffix", [".mat", ".dat", ".csv"])
@pytest.mark.parametrize("name", FIELDS)
@pytest.mark.parametrize("selection", [{"t": 0}, {}, {"y": [1]}], ids=["field", "series", "row"])
def test_export_reads_back(tmp_path, name, suffix, selection):
    series = xr.concat([FIELDS[name], FIELDS[name].roll(x=1)], pd.Index([0.5, 2], name="t"))
    expected = series.isel(selection, drop=True)
    piv.save(expected, tmp_path / f"result{suffix}")
    actual = piv.read_vectors(tmp_path / f"result{suffix}")
    if suffix == ".dat" and "t" in expected.dims:
        expected = expected.assign_coords(t=[0, 1])
    xr.testing.assert_allclose(actual[list(expected)], expected)
    assert (actual.u.units, actual.y_up) == (expected.u.units, expected.y_up)
    assert actual.sigma_kind == "total"


@pytest.mark.parametrize("suffix", [".mat", ".dat", ".csv"])
def test_export_without_velocity_names_the_cause(tmp_path, suffix):
    piv.save(piv.vorticity(FIELDS["y up"]), tmp_path / f"result{suffix}")
    with pytest.raises(ValueError, match="u and v"):
        piv.load(tmp_path / f"result{suffix}")
