import re
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from openpiv import tools
from scipy.io import savemat

import pivuq_lib as piv
from pivuq_lib.core.measurement import Status

# A 3 x 4 grid, top row first. The vector at index 1 is missing in every sample.
X, Y = (grid.ravel() for grid in np.meshgrid([8.0, 24, 40, 56], [40.0, 24, 8]))
U, V = 1.25 + X / 16, -0.5 - Y / 16
VALID = np.arange(12) != 1
Y_FIRST = np.lexsort([Y, X])
INSIGHT_HEADER = (
    'TITLE="C:\\run\\a.vec" VARIABLES="X mm", "Y mm", "U m/s", "V m/s", "CHC", DATASETAUXDATA '
    'MicrometersPerPixelX="1000.0" DATASETAUXDATA OriginInImageY="47.0" DATASETAUXDATA '
    'MicrosecondsPerDeltaT="2000.0" ZONE I=4, J=3, F=POINT'
)
# For each format: the header, the columns, the separator, m per unit of x, and y_up.
SAMPLES = {
    "davis": (
        '#DaVis 8.1.6 2D-vector 16 3 4 "position" "mm" "position" "mm" "velocity" "m/s"',
        [X, Y, U * VALID, V * VALID], "\t", 1e-3, True,
    ),
    "insight": (INSIGHT_HEADER, [X, Y, U, V, 2 * VALID - 1], ", ", 1e-3, True),
    "tecplot": (
        'TITLE = "a"\nVARIABLES = "x [cm]", "y [cm]", "Vx [m/s]", "Vy [m/s]", "isValid"\n'
        'ZONE T="Frame 0", I=4, J=3',
        [X, Y, U, V, VALID], " ", 1e-2, True,
    ),
    "pivlab": (
        "PIVlab, ASCII chart output\nFRAME: 1, conversion factor xy (px -> m): 0.5, conversion "
        "factor uv (px/frame -> m/s): -25\nx [m],y [m],u [m/s],v [m/s],Vector type [-]",
        [column[Y_FIRST] for column in (X, Y, U, V, VALID)], ",", 1, False,
    ),
    "spreadsheet": (
        "X (µm);Y (µm);Velocity u (m/s);Velocity v (m/s)",
        [X, Y, U * VALID, V * VALID], ";", 1e-6, True,
    ),
}  # fmt: skip


def format_table(header, columns, separator):
    rows = [separator.join(f"{value:g}" for value in row) for row in np.column_stack(columns)]
    return "\n".join([header, *rows, ""] if header else rows)


def assert_matches_sample(field, meters_per_unit, y_up):
    assert (field.x.units, field.u.units, field.y_up) == ("m", "m/s", y_up)
    assert_allclose(field.x, X[:4] * meters_per_unit)
    assert_allclose(field.y, [8 * meters_per_unit, 24 * meters_per_unit, 40 * meters_per_unit])
    assert_array_equal(field.valid.values[::-1].ravel(), VALID)
    assert_allclose(field.u.values[::-1].ravel(), np.where(VALID, U, np.nan))
    assert_allclose(field.v.values[::-1].ravel(), np.where(VALID, V, np.nan))


@pytest.fixture(scope="module")
def read_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("vectors") / "vectors.txt"

    def read(text, encoding="utf-8", **options):
        path.write_bytes(text.encode(encoding))
        return piv.read_vectors(path, **options)

    return read


@pytest.mark.parametrize("name", SAMPLES)
@given(
    separator=st.sampled_from(["\t", ";", " ", "   ", ",", ", "]),
    decimal=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from(["", "# run 12, 20 °C\n", "\n", 'a 5" pipe\n']),
    footer=st.sampled_from(["", "\n\n", "# end\n"]),
)
def test_resaved_text_gives_same_field(
    read_text, name, separator, decimal, encoding, line_end, title, footer
):
    header, columns, _, *expected = SAMPLES[name]
    rows = format_table("", columns, separator).replace(".", "." if "," in separator else decimal)
    text = f"{title}{header}\n{rows}\n{footer}".replace("\n", line_end)
    assert_matches_sample(read_text(text, encoding), *expected)


@pytest.mark.parametrize("name", SAMPLES)
@given(data=st.data())
def test_mutated_header_gives_field_or_one_line(read_text, name, data):
    header, columns, separator, *_ = SAMPLES[name]
    start = data.draw(st.integers(0, len(header) - 1))
    insertion = data.draw(st.sampled_from(["", "0", "-1", "99999999999", '"', "\n", "é", "="]))
    header = header[:start] + insertion + header[start + data.draw(st.integers(0, 3)) :]
    try:
        outcome = read_text(format_table(header, columns, separator))
    except ValueError as error:
        outcome = str(error)
    if isinstance(outcome, str):
        assert re.fullmatch(r"cannot read .*vectors.txt: .+", outcome)
    else:
        assert outcome.u.shape == (3, 4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("davis", (1e-3, None, -0.5, 47.5)),
        ("insight", (1e-3, 2e-3, None, 47)),
        ("pivlab", (0.5, 0.02, None, None)),
    ],
)
def test_header_gives_calibration(read_text, name, expected):
    attrs = read_text(format_table(*SAMPLES[name][:3])).attrs
    actual = tuple(attrs.get(key) for key in ("scale", "dt", "origin_x", "origin_y"))
    assert actual == pytest.approx(expected)


def test_tecplot_block_packing_and_zones(read_text):
    header, columns, *_ = SAMPLES["tecplot"]
    values = [f"{value:g}" for value in np.ravel(columns)]
    rows = "\n".join(" ".join(values[start : start + 7]) for start in range(0, 60, 7))
    series = read_text(f"{header}, DATAPACKING=BLOCK\n{rows}\nZONE I=4, J=3, F=BLOCK\n{rows}")
    assert_matches_sample(series.isel(t=1), 1e-2, True)


@pytest.mark.parametrize(
    ("extra_columns", "valid"),
    [
        ([], True),
        ([40 + X / 7], True),
        ([~VALID], VALID),
        ([~VALID, X / 7], VALID),
        ([X / 7, ~VALID], VALID),
    ],
)
@pytest.mark.parametrize("header", ["", "# x y u v flags mask"])
def test_openpiv_signal_to_noise_is_not_a_flag(read_text, header, extra_columns, valid):
    header = " ".join(header.split()[: 5 + len(extra_columns)])
    field = read_text(format_table(header, [X, Y[::-1], U, V, *extra_columns], " "))
    assert_array_equal(field.valid.values.ravel(), valid)
    assert field.u.units == "px/frame"


def test_openpiv_text_is_unchanged_by_load_and_save(tmp_path):
    tools.save(tmp_path / "original.txt", X, Y + 100, U, V, 2 * ~VALID)
    field = piv.load(tmp_path / "original.txt")
    assert (field.y_up, field.status[0, 1], field.y[0], field.v[0, 0]) == (0, 5, 108, -V[0])
    piv.save(field, tmp_path / "copy.txt")
    assert_allclose(np.loadtxt(tmp_path / "copy.txt")[:, :6], np.loadtxt(tmp_path / "original.txt"))
    xr.testing.assert_identical(piv.load(tmp_path / "copy.txt"), field)


def test_own_text_keeps_units_below_a_comment(read_text, tmp_path):
    field = read_text(format_table(*SAMPLES["pivlab"][:3]))
    piv.save(field, tmp_path / "field.txt")
    xr.testing.assert_identical(
        read_text("# run 12\n" + (tmp_path / "field.txt").read_text()), field
    )


def test_unstated_units_are_not_taken_for_pixels(read_text, caplog):
    text = format_table("", [X / 100, Y[::-1] / 100, U, V], " ")
    assert (read_text(text).u.units, piv.vorticity(read_text(text)).vorticity.units) == (
        "unknown",
    ) * 2
    assert "pass units" in caplog.text
    assert_allclose(read_text(text, units=("mm", "cm/s")).u[0, 0], U[0] / 100)
    assert read_text(text, scale=0.01, dt=0.1).u[0, 0] == U[0]


def test_scale_and_dt_convert_stated_pixels(read_text):
    text = format_table("x [px],y [px],u [px/frame],v [px/frame]", [X, Y, U, V], ",")
    field = read_text(text, scale=1e-3, dt=0.01, y_up=False)
    assert (field.u.units, field.y_up) == ("m/s", 0)
    assert_allclose([field.x[0], field.u[0, 0]], [8e-3, U[0] / 10])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "expected rows of numbers"),
        (format_table("", [X, Y, U], " "), {}, "columns x, y, u and v"),
        (format_table("", [X, Y, U, V], " ")[:-20], {}, "complete grid"),
        (format_table("", [X + Y / 9, Y, U, V], " "), {}, "complete grid"),
        (format_table("", [X[::-1], Y, U, V], " "), {}, "pass y_up"),
        (format_table("", [X, Y, 0 * X, U, V, U], " "), {}, "names the columns"),
        (format_table("", [X, Y, U, V], " "), {"scale": 1e-4}, "pass units"),
        (format_table("x [in],y [in],u [in/s],v [in/s]", [X, Y, U, V], ","), {}, "expected units"),
        (format_table("x [mm],y [mm],u [px],v [px]", [X, Y, U, V], ","), {}, "pass scale"),
        (format_table("x,y,u,v", [X, Y, U, V], ",").replace(".", ","), {}, "columns|fields"),
        (format_table(SAMPLES["davis"][0], [X[:8], Y[:8], U[:8], V[:8]], " "), {}, "got 8 rows"),
        (format_table(INSIGHT_HEADER, [X[:8], Y[:8], U[:8], V[:8], X[:8]], " "), {}, "12 rows"),
    ],
)
def test_bad_text_names_file_and_cause(read_text, text, options, message):
    with pytest.raises(ValueError, match=f"vectors.txt: .*({message})"):
        read_text(text, **options)


def test_pivlab_mat_export_is_read(tmp_path):
    def create_cell(values):
        cell = np.empty((1, 1), object)
        cell[0, 0] = np.reshape(values, (3, 4))[::-1].astype(float)
        return cell

    layers = {"x": X, "y": Y, "u_original": U, "v_original": V, "typevector_original": VALID}
    variables = {name: create_cell(values) for name, values in layers.items()}
    variables["typevector_filtered"] = create_cell(VALID)
    variables["typevector_filtered"][0, 0] = np.empty((0, 0))
    savemat(tmp_path / "a.mat", variables | {"units": "[m] respectively [m/s]"})
    assert_matches_sample(piv.read_vectors(tmp_path / "a.mat"), 1, False)


@pytest.mark.parametrize("name", ["junk.mat", "junk.vc7", "junk.xls"])
def test_bad_binary_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(range(200)))
    with pytest.raises(ValueError, match=name):
        piv.read_vectors(tmp_path / name)


def test_vc7_without_extra_raises_import_error(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lvpyio", None)
    (tmp_path / "a.vc7").touch()
    with pytest.raises(ImportError, match="davis"):
        piv.read_vectors(tmp_path / "a.vc7")


@pytest.mark.parametrize("name", SAMPLES)
def test_imported_field_supports_derived_results(read_text, tmp_path, name):
    field = read_text(format_table(*SAMPLES[name][:3]))
    plt.close(piv.plot(field))
    vorticity = piv.vorticity(field).vorticity
    assert (vorticity[1, 2], vorticity.units) == (0, "1/s")
    mean = piv.statistics(xr.concat([field] * 4, "t"))
    assert_allclose(mean.u, field.u)
    assert (mean.u.units, mean.uu.units) == ("m/s", "m^2/s^2")
    piv.save(field, tmp_path / "field.nc")
    xr.testing.assert_identical(piv.load(tmp_path / "field.nc"), field)


@pytest.mark.parametrize(
    ("name", "shape", "expected", "valid_count"),
    [
        ("davis_2C.vc7", (43, 57), (36.888e-3, -192.474e-3, -0.092320, 0.035752), 2394),
        ("davis_3C.vc7", (30, 42), (16.898e-3, -13.639e-3, -0.206187, -0.090733, 0.320804), 1123),
        ("davis_export.txt", (64, 64), (3.66811e-3, 19.9902e-3, -2.28955, -2.53509), 1566),
        ("tecplot.dat", (78, 118), (-1.621766, 3.845201, 0.827658, -0.645753, 0.933314), 8325),
        ("insight.vec", (43, 41), (2499, 906, 0.128947, 1.544616), 1500),
        ("openpiv.txt", (31, 31), (496, 336, -0.31596, 1.0081), 961),
        ("openpiv_old.txt", (22, 30), (256, 192, 0.0884, 5.3771), 660),
        ("pivlab.txt", (36, 68), (0.0855736, 0.0877898, -0.0379448, -0.0058810), 2280),
        ("pivlab.mat", (64, 86), (497, 337, -0.064459, 0.250489), 5348),
    ],
)
def test_real_file_gives_known_values(external_data_directory, name, shape, expected, valid_count):
    result = piv.read_vectors(external_data_directory / "samples" / "vector_formats" / name)
    field = result.isel(t=0, missing_dims="ignore")
    vector = field.sel(x=expected[0], y=expected[1], method="nearest")
    assert_allclose([vector[key] for key in "xyuvw" if key in vector], expected, rtol=3e-5)
    assert (field.u.shape, (field.status == Status.VALID).sum()) == (shape, valid_count)
