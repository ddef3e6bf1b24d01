import json
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pivuq_lib as piv
from pivuq_lib.calibration.field import FORMAT_VERSION
from pivuq_lib.io.storage import WRITERS
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import particle_pair

DATA_DIRECTORY = Path(__file__).parents[2] / "data"
RESULT_TYPES = {
    "field": lambda series: piv.load(DATA_DIRECTORY / "field_1.nc"),
    "series": lambda series: series,
    "pair": lambda series: series.isel(t=1),
    "slice": lambda series: series.isel(t=[0, 2, 3], x=slice(1, None)),
    "statistics": piv.statistics,
    "vorticity": lambda series: piv.vorticity(series.isel(t=0)),
    "vorticity series": piv.vorticity,
    "filled series": piv.fill_gaps,
}


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    pairs = [particle_pair(flows.uniform(2.3, 1.4), (48, 48), seed=seed) for seed in range(4)]
    path = tmp_path_factory.mktemp("series") / "run.zarr"
    return piv.analyze_series(pairs, path, spacing=8, scale=5e-5, dt=1e-3, progress=False)


@pytest.fixture
def field():
    return piv.load(DATA_DIRECTORY / "field_1.nc")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["é b.NC", "result.zarr"])
@pytest.mark.parametrize("result_type", RESULT_TYPES)
def test_result_survives_save_and_load(series, tmp_path, result_type, name):
    result = RESULT_TYPES[result_type](series)
    piv.save(result, tmp_path / name)
    loaded = piv.load(tmp_path / name)
    xr.testing.assert_identical(loaded.compute(), result.compute())
    assert loaded.valid.dtype == bool
    assert bool(loaded.chunks) == ("t" in result.dims)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_save_replaces_the_loaded_file(series, tmp_path):
    piv.save(series, tmp_path / "series.nc")
    piv.save(piv.load(tmp_path / "series.nc"), tmp_path / "series.nc")
    xr.testing.assert_identical(piv.load(tmp_path / "series.nc").compute(), series.compute())


def test_paths_expand_home_directory(field, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("~/field.nc", "~/field.txt"):
        piv.save(field, name)
        assert_allclose(piv.load(name).u, field.u, rtol=1e-6)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("path", sorted(DATA_DIRECTORY.glob("*_[0-9].*")), ids=lambda p: p.name)
def test_load_reads_every_format_version(path):
    result = piv.load(path).compute()
    assert (result.axes, result.x.units, result.valid.dtype) == ("x right, y up", "m", bool)
    assert (result.format_version, "Conventions" in result.attrs) == (FORMAT_VERSION, False)
    if path.suffix != ".txt":
        xr.testing.assert_equal(result, xr.load_dataset(path))
    if "vorticity" in path.name:
        assert abs(result.vorticity.mean()) < result.sigma_vorticity.mean()
    else:
        assert_allclose([result.u.mean(), result.v.mean()], [0.115, -0.07], atol=0.002)
        assert (result.sigma_u.notnull() == result.valid).all()


def test_load_adds_bias_parameters_to_version_1(field):
    assert json.loads(field.bias_parameters)["stress_bias"] == -0.5


@pytest.mark.parametrize("result_type", ["field", "vorticity series"])
@pytest.mark.parametrize("damage", ["delete", "truncate", "flip"])
def test_damaged_chunk_names_the_store(series, tmp_path, result_type, damage):
    result, path = RESULT_TYPES[result_type](series), tmp_path / "result.zarr"
    piv.save(result, path)
    name = "u" if "u" in result else "vorticity"
    chunk = next(item for item in (path / name / "c").rglob("*") if item.is_file())
    content = bytearray(chunk.read_bytes())
    content[len(content) // 2] ^= 1
    chunk.unlink()
    if damage != "delete":
        chunk.write_bytes(content if damage == "flip" else content[:20])
    with pytest.raises(ValueError, match=r"result.zarr: a chunk .*(missing|damaged)"):
        piv.load(path).compute()


def test_load_detects_missing_chunk_of_series_store(tmp_path):
    path = (DATA_DIRECTORY / "series_1.zarr").copy_into(tmp_path)
    (path / "u/c/1/0/0").unlink()
    with pytest.raises(ValueError, match=r"series_1.zarr: .*missing"):
        piv.load(path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_full_disk_keeps_the_earlier_file(series, tmp_path, suffix):
    path = tmp_path / f"result{suffix}"
    result = series.isel(t=0) if suffix == ".txt" else series
    expected = [] if suffix == ".zarr" else ["earlier"]
    for text in expected:
        path.write_text(text)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=rf"cannot write .*result{suffix}: File too large"):
            piv.save(result, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [item.read_text() for item in tmp_path.iterdir()] == expected


@pytest.mark.parametrize("fraction", [0.01, 0.1, 0.3, 0.6, 0.95])
def test_disk_that_fills_during_a_netcdf_write_raises_oserror(series, tmp_path, fraction):
    piv.save(series, tmp_path / "whole.nc")
    limits, size = resource.getrlimit(resource.RLIMIT_FSIZE), (tmp_path / "whole.nc").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(fraction * size), limits[1]))
    try:
        with pytest.raises(OSError, match="File too large"):
            piv.save(series, tmp_path / "partial.nc")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["whole.nc"]


@pytest.mark.parametrize(
    ("version", "message"), [(99, "upgrade"), (0, "did not write"), ("1.0", "did not write")]
)
def test_load_explains_unknown_version(field, tmp_path, version, message):
    piv.save(field.assign_attrs(format_version=version), tmp_path / "field.nc")
    with pytest.raises(ValueError, match=message):
        piv.load(tmp_path / "field.nc")


def test_errors_name_path_and_cause(field, tmp_path):
    (tmp_path / "junk.nc").write_text("junk")
    (tmp_path / "run.zarr").mkdir()
    for name, message in (("junk.nc", "damaged"), ("run.zarr", "damaged"), ("no.nc", "missing")):
        with pytest.raises((ValueError, OSError), match=f"{name}.*{message}"):
            piv.load(tmp_path / name)
    for name, message in (
        ("a.xls", "must end in"),
        ("no/a.nc", "not exist"),
        ("run.zarr", "exists"),
    ):
        with pytest.raises((ValueError, OSError), match=f"{name}.*{message}"):
            piv.save(field, tmp_path / name)


def test_save_leaves_its_argument_unchanged(series, tmp_path):
    piv.save(series, tmp_path / "series.nc")
    assert not isinstance(series.problem.data, np.ndarray)
