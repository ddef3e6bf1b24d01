import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from pivuq_lib.synthetic import flows, morrell
from pivuq_lib.synthetic.particles import (
    Optics,
    particle_pair,
    render_particles,
    render_texture_pair,
)
from pivuq_lib.synthetic.scenes import generate_scene


@given(st.floats(10, 20), st.floats(10, 20), st.floats(0.5, 6))
def test_particle_intensity_is_independent_of_position(x, y, diameter):
    assert render_particles((32, 32), x, y, 1, diameter).sum() == pytest.approx(
        np.pi * diameter**2 / 8, rel=1e-3
    )


def test_point_sampling_matches_gaussian():
    y, x = np.indices((16, 16))
    expected = np.exp(-8 * ((x - 7.3) ** 2 + (y - 8.6) ** 2) / 9)
    assert_allclose(
        render_particles((16, 16), 7.3, 8.6, optics=Optics(fill=0.01)), expected, atol=1e-3
    )


@pytest.mark.parametrize("flow", [flows.uniform(3, -2), np.ones((2, 64, 64)) * [[[3]], [[-2]]]])
def test_integer_displacement_translates_the_frame(flow):
    a, b = particle_pair(flow, (64, 64))
    assert_allclose(b[:-2, 3:], a[2:, :-3], atol=2e-3)


def test_flow_is_anchored_at_the_midpoint():
    def select_spot(x, y):
        return (np.hypot(x - 40, y - 32) < 0.2) * 1.0

    def compute_stretching(x, y):
        return np.stack([0.2 * x, 0 * y])

    a, b = particle_pair(
        compute_stretching, (64, 64), Optics(density=10), seeding=select_spot, seed=1
    )
    centers = [frame.sum(0) @ np.arange(64) / frame.sum() for frame in (a, b)]
    assert_allclose(centers, [36, 44], atol=0.25)


def test_texture_is_translated_by_the_flow():
    a, b = render_texture_pair(flows.uniform(2, 4), np.random.default_rng(0).random((48, 48)))
    assert_allclose(b[4:, 2:], a[:-4, :-2], atol=2e-3)


def test_noise_is_relative_to_the_clean_deviation():
    clean, noisy = (particle_pair(flows.uniform(0, 0), optics=Optics(noise=n))[0] for n in (0, 0.2))
    assert (noisy - clean).std() / clean.std() == pytest.approx(0.2, rel=0.02)


def test_out_of_plane_decorrelation_is_gaussian():
    a, b = particle_pair(flows.uniform(0, 0), (512, 512), Optics(out_of_plane=0.3))
    assert np.corrcoef(a.ravel(), b.ravel())[0, 1] == pytest.approx(np.exp(-4 * 0.3**2), abs=0.02)


@given(st.integers(0, 10**6))
def test_scene_is_finite_and_deterministic(seed):
    first, second = generate_scene(seed, 64), generate_scene(seed, 64)
    assert np.isfinite([first.a, first.b]).all()
    assert_array_equal(first.b, second.b)


def test_shear_matches_published_equations():
    case, start = morrell.Case(shear=0.1, angle=30, u=3, v=-2), np.array([90.0, 20.0])
    cos, sin = np.cos(np.radians(30)), np.sin(np.radians(30))
    x, y = start - 63.5
    step = np.array([3, -2]) + (-x * sin + y * cos) * 0.1 * np.array([cos, sin])
    assert_allclose(case.create_flow()(*(start + step / 2)), step)


def test_morrell_tables_span_their_ranges():
    cases = np.array([morrell.sample_table_i_case(np.random.default_rng(n)) for n in range(300)])
    spans = np.array(list(morrell.TABLE_I.values()))
    assert_allclose(np.ptp(cases[:, :7], axis=0), np.ptp(spans, axis=1), rtol=0.05)
    assert morrell.create_table_ii_sweep("displacement", 3)[0] == morrell.Case(u=-5.2, v=-5.2)


def test_turbulence_has_requested_gradient_and_no_divergence():
    y, x = np.indices((256, 256))
    (uy, ux), (vy, vx) = (np.gradient(part) for part in flows.turbulence((256, 256), 0.05)(x, y))
    assert np.std([ux, uy, vx, vy]) == pytest.approx(0.05, rel=0.1)
    assert np.std(ux + vy) < 0.1 * np.std(vx - uy)


def test_turnovers_increase_vorticity_gradients():
    y, x = np.indices((256, 256), float)

    def compute_relative_gradient(turnovers):
        u, v = flows.turbulence((256, 256), smallest=40, turnovers=turnovers)(x, y)
        (uy, ux), (vy, vx) = np.gradient(u), np.gradient(v)
        assert np.std(ux + vy) < 0.1 * np.std(vx - uy)
        return np.std(np.gradient(vx - uy)) / np.std(vx - uy)

    assert compute_relative_gradient(8) > 1.3 * compute_relative_gradient(0)
