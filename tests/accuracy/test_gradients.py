import numpy as np
import pytest

import pivuq_lib as piv
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair

SHAPE = (384, 384)
FLOWS = (
    flows.rotation(0.01, (190, 190)),
    flows.vortex(3, 50, (190, 190)),
    flows.turbulence(SHAPE, 0.02, smallest=40),
)


def test_vorticity_is_positive_anticlockwise_with_y_up(method):
    pair = particle_pair(flows.rotation(0.01, (128, 128)))
    up = piv.vorticity(piv.analyze(*pair, method=method, y_up=True))
    down = piv.vorticity(piv.analyze(*pair, method=method, scale=1e-4, dt=0.002))
    assert up.vorticity.median() == pytest.approx(0.02, abs=5e-4)
    assert down.vorticity.median() == pytest.approx(-10, abs=0.25)
    assert (up.vorticity.units, down.sigma_vorticity.units) == ("1/frame", "1/s")


def test_divergence_is_independent_of_y_direction():
    pair = particle_pair(lambda x, y: 0.01 * np.stack([x - 128, 2 * (y - 128)]))
    for y_up in (False, True):
        assert piv.divergence(piv.analyze(*pair, y_up=y_up)).divergence.median() == pytest.approx(
            0.03, abs=5e-4
        )


def test_vorticity_excludes_invalid_vectors(base):
    field = piv.analyze(*base)
    field.valid[10, 20], field.u[10, 20] = False, 1e3
    result = piv.vorticity(field)
    assert np.argwhere(~result.valid.values[1:-1, 1:-1]).tolist() == [
        [8, 19],
        [9, 18],
        [9, 19],
        [9, 20],
        [10, 19],
    ]
    assert abs(result.vorticity).max() < 0.01


def compute_coverage(flow, optics, **options):
    field = piv.analyze(*particle_pair(flow, SHAPE, optics), **options)
    x, y = np.meshgrid(field.x, field.y)
    (ux, vx), (uy, vy) = flow(x + 0.5, y) - flow(x - 0.5, y), flow(x, y + 0.5) - flow(x, y - 0.5)
    fractions = []
    for name, truth in (("vorticity", vx - uy), ("divergence", ux + vy)):
        result = getattr(piv, name)(field)
        inside = abs(result[name] - truth) < 1.96 * result[f"sigma_{name}"]
        fractions.append(float(inside.where(result.valid).mean()))
    return np.array(fractions)


# The turbulence has waves down to `smallest` px, which the vectors must be able to sample.
@pytest.mark.parametrize(
    ("options", "smallest"),
    [({}, 16), ({"spacing": 8}, 32), ({"method": "correlation"}, 16)],
    ids=str,
)
def test_intervals_cover_true_gradients(options, smallest):
    cameras = Optics(noise=0.15, out_of_plane=0.05), Optics(0.03, 2.5, 0.15, 0.4)
    cases = *FLOWS, flows.turbulence(SHAPE, 0.05, smallest=smallest, divergence=0.4)
    fractions = np.mean(
        [compute_coverage(flow, optics, **options) for flow in cases for optics in cameras], 0
    )
    assert ((fractions > 0.9) & (fractions < 0.98)).all(), fractions
