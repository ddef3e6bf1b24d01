import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pivuq_lib as piv
from pivuq_lib.cli.main import main
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair

SHAPE = (96, 96)


def channel_flow(x, y):
    return np.stack([6 * (1 - ((y - 47.5) / 48) ** 2), 0 * x])


def create_pairs(flow, count, density=0.001, out_of_plane=0.1):
    optics = Optics(density, out_of_plane=out_of_plane)
    pairs = np.array([particle_pair(flow, SHAPE, optics, seed) for seed in range(count)])
    return pairs + np.random.default_rng(0).normal(0, 0.02, pairs.shape)


def test_sparse_ensemble_is_accurate_and_calibrated():
    stuck = particle_pair(flows.uniform(0, 0), SHAPE, Optics(0.01), 999)[0]
    is_covered = []
    for flow in (channel_flow, flows.combine(flows.uniform(9, -4), flows.vortex(2, 25, (48, 48)))):
        mean = piv.analyze_ensemble(create_pairs(flow, 200) + stuck, progress=False)
        error = np.array([mean.u, mean.v]) - flow(*np.meshgrid(mean.x, mean.y))
        assert mean.valid.mean() > 0.95 and np.diff(mean.x).max() == 8
        assert np.sqrt(np.nanmean(error**2)) < 0.04
        inside = abs(error) < 1.96 * np.array([mean.sigma_u, mean.sigma_v])
        is_covered += list(inside[:, mean.valid].ravel())
    assert 0.9 < np.mean(is_covered) < 0.98


@pytest.mark.parametrize(("density", "out_of_plane"), [(0, 0), (0.001, 5), (0.05, 5)])
def test_ensemble_without_matching_particles_is_invalid(density, out_of_plane):
    pairs = create_pairs(channel_flow, 40, density, out_of_plane)
    assert not piv.analyze_ensemble(pairs, progress=False).valid.any()


def test_ensemble_applies_mask_roi_and_calibration():
    mask = np.indices(SHAPE)[1] >= 80
    pairs = list(map(tuple, create_pairs(flows.uniform(2, 1), 5, 0.04)))
    pairs[2] = pairs[2][0], pairs[2][0]
    mean = piv.analyze_ensemble(pairs, mask=mask, roi=(24, 0, 96, 64), scale=2, dt=4, y_up=True)
    assert mean.pair_count == 4 and mean.x[0] == 2 * 31.5 and mean.y[-1] == 2 * (95 - 7.5)
    assert (mean.status[:, -1] == 1).all() and mean.valid[:, :-2].all()
    assert_allclose([mean.u.mean(), mean.v.mean()], [1, -0.5], atol=0.02)
    with pytest.raises(ValueError, match="at least 4 pairs; got 3"):
        piv.analyze_ensemble(pairs[:4])


def test_ensemble_command_matches_python(write_frames, tmp_path, capsys):
    directory, out = write_frames([f"{n}.png" for n in range(7)]), tmp_path / "mean.nc"
    command = ["ensemble", str(directory), "-o", str(out), "--pairing", "sequence"]
    assert main([*command, "--frame-step", "2", "--background", "none"]) == 0
    expected = piv.analyze_ensemble(directory, pairing="sequence", frame_step=2, background=None)
    xr.testing.assert_identical(piv.load(out), expected)
    assert expected.u.mean() == pytest.approx(1, abs=0.01)
    assert main([*command, "--method", "bayes"]) == 2
    assert "--method does not apply" in capsys.readouterr().err


def print_sample_result(name, mean, agreement):
    sigma = mean[["sigma_u", "sigma_v"]].to_dataarray().median()
    print(f"\n{name}: {mean.valid.mean():.0%} valid, median sigma {sigma:.3f} px, {agreement}")


@pytest.mark.parametrize(("windows", "min_valid"), [((64, 32, 16), 0.75), ((64, 32), 0.99)])
def test_ensemble_measures_microchannel_sample(external_data_directory, windows, min_valid):
    source = external_data_directory / "samples" / "microchannel_ensemble"
    mean = piv.analyze_ensemble(source, stacked=True, windows=windows, progress=False)
    u, v = (np.nanmedian(np.diag(mean[name])) for name in "uv")
    print_sample_result(f"microchannel {windows}", mean, f"on the axis u = {u:.2f}, v = {v:.2f}")
    assert_allclose([u, v], 4.3, atol=0.15)
    assert mean.valid.mean() > min_valid


def test_ensemble_matches_series_mean_on_channel_sample(external_data_directory, tmp_path):
    source = external_data_directory / "samples" / "channel_series"
    options = {"pairing": "sequence", "spacing": 8, "progress": False}
    mean = piv.analyze_ensemble(source, **options)
    reference = piv.statistics(piv.analyze_series(source, tmp_path / "run.zarr", **options))
    reference = reference[["v", "sigma_v"]].interp(x=mean.x, y=mean.y)
    error = abs(mean.v - reference.v)
    coverage = (error < 1.96 * np.hypot(mean.sigma_v, reference.sigma_v)).sum() / error.count()
    agreement = (
        f"median v {mean.v.median():.2f} px, {error.median():.2f} px from the series mean, "
        f"{coverage:.0%} inside the 95 % interval"
    )
    print_sample_result("channel", mean, agreement)
    assert error.median() < 0.1 and coverage > 0.88 and mean.valid.mean() > 0.99
