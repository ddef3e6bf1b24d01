import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

import pivuq_lib as piv
from pivuq_lib.calibration.field import Calibration, assemble_field
from pivuq_lib.core.measurement import Status
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair

SHAPE = (320, 320)
FLOWS = (
    flows.vortex(3, 50, (160, 160)),
    flows.turbulence(SHAPE, 0.02, smallest=40),
    flows.turbulence(SHAPE, 0.05, smallest=16),
)


def create_linear_field(status):
    """Create three linear components in a world frame, with a sigma of 0.01."""
    y, x = np.indices(status.shape) * 0.1
    layers = {"u": 1 + x - y, "v": 2 * x, "w": -y}
    layers |= {f"sigma_{name}": np.full(x.shape, 0.01) for name in "uvw"}
    return assemble_field(x[0], y[:, 0], layers, status, Calibration(0, 0, units=("m", "s")), {})


@pytest.fixture
def status():
    status = np.zeros((16, 20), int)
    status[4:8, 4:9] = Status.NO_SIGNAL
    status[:, 14:16] = Status.MASKED
    status[:, 16:] = Status.OUTLIER
    return status


def test_fill_gaps_restores_linear_flow_outside_masks(status):
    field = create_linear_field(status)
    filled, gaps = piv.fill_gaps(field), status == Status.NO_SIGNAL
    expected = create_linear_field(np.where(gaps, Status.VALID, status))
    xr.testing.assert_allclose(filled[["u", "v", "w"]], expected[["u", "v", "w"]], atol=1e-5)
    assert_array_equal(filled.status, np.where(gaps, Status.INTERPOLATED, status))
    assert (filled.sigma_w.values[gaps] >= 0.01).all()
    xr.testing.assert_identical(filled.where(field.valid), field.where(field.valid))
    xr.testing.assert_identical(piv.fill_gaps(filled), filled)
    assert field.u.isnull().values[gaps].all()


def test_fill_gaps_ignores_flow_across_mask(status):
    status[:, 16:], status[5:9, 11:14] = Status.VALID, Status.OUTLIER
    field = create_linear_field(status)
    changed = field.assign(u=field.u + 50 * (field.x > 1.5))
    assert_allclose(piv.fill_gaps(changed).u[:, :14], piv.fill_gaps(field).u[:, :14])


@pytest.mark.parametrize("status", [[[2, 2]], [[0, 2, 2]], [[2], [0]], [[0, 2], [2, 2]]], ids=str)
def test_fill_gaps_accepts_tiny_fields(status):
    filled = piv.fill_gaps(create_linear_field(np.array(status)))
    assert filled.u.notnull().all() == filled.valid.any()


def test_filled_series_stays_lazy_and_out_of_statistics(status):
    fields = [create_linear_field(np.roll(status, shift, 0)) for shift in range(6)]
    series = xr.concat(fields, "t").chunk(t=2)
    filled = piv.fill_gaps(series)
    assert filled.u.chunks
    xr.testing.assert_identical(filled.isel(t=3).compute(), piv.fill_gaps(fields[3]))
    xr.testing.assert_identical(piv.statistics(filled), piv.statistics(series))


def test_fill_gaps_requires_status(status):
    with pytest.raises(ValueError, match="status"):
        piv.fill_gaps(create_linear_field(status).drop_vars("status"))


def measure_coverage(method):
    """Measure the coverage of the filled vectors' 95 % intervals, for each gap size."""
    generator, coverage = np.random.default_rng(1), []
    for flow in FLOWS:
        frames = particle_pair(flow, SHAPE, Optics(noise=0.15, out_of_plane=0.05), seed=1)
        field = piv.analyze(*frames, method=method)
        truth = flow(*np.meshgrid(field.x, field.y))
        # Gaps of single vectors, and of about 4 and 10 across, over 15 % of the field.
        for gap_scale in (0, 1.5, 4):
            noise = ndimage.gaussian_filter(generator.normal(size=field.u.shape), gap_scale)
            is_kept = noise < np.quantile(noise, 0.85)
            filled = piv.fill_gaps(field.assign(valid=field.valid & is_kept))
            gaps = (filled.status == Status.INTERPOLATED).values
            error = abs(np.stack([filled.u, filled.v]) - truth)
            coverage.append(
                (error < 1.96 * np.stack([filled.sigma_u, filled.sigma_v]))[:, gaps].mean()
            )
            assert np.median(filled.sigma_u.values[gaps]) > field.sigma_u.median()
    return np.reshape(coverage, (3, 3)).mean(0)


def test_filled_intervals_cover_true_flow():
    coverage = np.array([measure_coverage(method) for method in ("bayes", "correlation")])
    print(coverage.round(3))
    assert coverage.min() > 0.9
    assert coverage.mean() < 0.98
