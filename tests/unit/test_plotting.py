import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pivuq_lib as piv
from pivuq_lib.book.widgets import show_sliders
from pivuq_lib.calibration.field import Calibration, assemble_field
from pivuq_lib.core.measurement import Status


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("y_up", [False, True])
def test_plot_is_oriented_as_the_frames(base, y_up):
    top = np.indices((256, 256))[0] < 60
    field = piv.analyze(*base, mask=top, y_up=y_up, scale=1e-4, dt=0.002)
    figure = piv.plot(field, base[0])
    figure.canvas.draw()
    ax = figure.axes[0]
    arrows, to_display = ax.collections[0], ax.transData.transform
    drawn = ~np.ma.getmaskarray(np.ma.array(arrows.U, mask=arrows.Umask))
    tails = to_display(arrows.XY[drawn])
    heads = to_display(arrows.XY[drawn] + 1e-3 * np.c_[arrows.U, arrows.V][drawn])
    assert (np.sign(heads - tails) == [1, -1]).all()
    assert tails[:, 1].max() < ax.bbox.y0 + 0.78 * ax.bbox.height
    _, _, last_row, first_row = ax.images[0].get_extent()
    assert to_display((0, first_row))[1] > to_display((0, last_row))[1]
    assert (ax.get_xlabel(), ax.child_axes[0].get_ylabel()) == ("x (m)", "speed (m/s)")


def test_plot_accepts_field_without_vectors():
    figure = piv.plot(piv.analyze(np.zeros((32, 32)), np.zeros((32, 32))))
    figure.canvas.draw()
    assert figure.axes[0].get_title().startswith("0%")


def test_vorticity_limits_are_symmetric(base):
    ax = piv.plot(piv.vorticity(piv.analyze(*base))).axes[0]
    assert sum(ax.collections[0].get_clim()) == 0
    assert ax.child_axes[0].get_ylabel() == "vorticity (1/frame)"


def test_profile_has_95_percent_band(base):
    field = piv.analyze(*base)
    ax, line = piv.plot_profile(field, "v", x=101.5), field.sel(x=101.5)
    assert_allclose(ax.lines[0].get_ydata(), line.v)
    assert (
        ax.collections[0].get_paths()[0].vertices[:, 1].max()
        == (line.v + 1.96 * line.sigma_v).max()
    )


@pytest.fixture
def field():
    """A solid rotation with w = 12, in a world frame that has no scale."""
    y, x = np.mgrid[-4:5, -5:6] * 1.0
    layers = {"u": -y, "v": x, "w": 12 + 0 * x} | {f"sigma_{n}": 0.1 + 0 * x for n in "uvw"}
    status = np.zeros(x.shape, int)
    status[0, :6] = list(Status)
    calibration = Calibration(0, 0, y_up=True, units=("m", "s"))
    return assemble_field(x[0], y[:, 0], layers, status, calibration, {})


@pytest.mark.parametrize(
    ("color", "expected", "label"),
    [
        ("speed", 13, "speed (m/s)"),
        ("vorticity", 2, "vorticity (1/s)"),
        ("sigma", 0.1, "sigma (m/s)"),
        ("w", 12, "w (m/s)"),
    ],
)
def test_plot_draws_color_map_into_given_axes(field, color, expected, label):
    figure, (other, ax) = plt.subplots(1, 2)
    assert piv.plot(field, color=color, limits=(0, 20), ax=ax) is figure
    mesh = ax.collections[0]
    assert mesh.get_array()[7, 9] == pytest.approx(expected)
    assert (mesh.get_clim(), ax.child_axes[0].get_ylabel()) == ((0, 20), label)
    assert not other.collections


def test_status_map_names_each_cause(field):
    ax = piv.plot_map(field, "status")
    labels = [label.get_text() for label in ax.child_axes[0].get_yticklabels()]
    assert labels[Status.NO_SIGNAL] == "no signal"
    assert len({tuple(color) for color in ax.collections[0].to_rgba(field.status[0])}) == 6


@pytest.mark.parametrize("y_up", [0, 1])
def test_streamlines_follow_rotation(field, y_up):
    ax = piv.plot_vectors(field.assign_attrs(y_up=y_up), streamlines=True)
    radii = np.hypot(*np.array(ax.collections[0].get_segments()).T)
    assert np.median(abs(radii[0] - radii[1])) < 0.01
    assert ax.yaxis_inverted() != y_up


@pytest.mark.parametrize("suffix", ["pdf", "svg"])
def test_arrow_options_reach_vector_formats(field, tmp_path, suffix):
    figure = piv.plot(field, np.zeros((16, 16)), arrows=4, reference=2)
    ax = figure.axes[0]
    assert (ax.collections[0].N, ax.artists[0].text.get_text()) == (12, "2 m/s")
    assert not ax.images
    figure.savefig(tmp_path / f"figure.{suffix}")
    assert suffix.encode() in (tmp_path / f"figure.{suffix}").read_bytes()[:200].lower()


def test_series_plot_shows_quality_of_each_pair(field):
    series = xr.concat([field] * 3, "t")
    with pytest.raises(ValueError, match="isel"):
        piv.plot(series)
    quality = {"valid_fraction": ("t", [1, 0, 0.5]), "median_sigma": ("t", [0.1, np.nan, 0.2])}
    axes = piv.plot(series.assign(quality)).axes
    assert [ax.get_ylabel() for ax in axes] == ["valid fraction", "median sigma"]
    assert_allclose(axes[0].lines[0].get_ydata(), [1, 0, 0.5])


@pytest.mark.parametrize(
    "options",
    [
        {"color": "pressure"},
        {"limits": (2, 1)},
        {"arrows": 0},
        {"reference": 1, "streamlines": True},
    ],
)
def test_plot_rejects_invalid_option(field, options):
    with pytest.raises(ValueError, match=r"pressure|limits|arrows|reference"):
        piv.plot(field, **options)


def test_slider_redraws_figure():
    panel = show_sliders(
        lambda height: plt.figure().subplots().plot([0, height])[0].figure, height=(1, 0, 5, 1)
    )
    slider, picture = panel.children
    before = picture.value
    slider.value = 3
    assert picture.value != before
