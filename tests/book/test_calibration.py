"""The calibration of sigma in chapters 4 and 10."""

import numpy as np
import pytest

import pivuq_lib as piv
from pivuq_lib import scores
from pivuq_lib.kernels.interpolation import shift_flow_anchor
from pivuq_lib.models import window
from pivuq_lib.models.liteflownet_files import load_network, save_network
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.dense import generate_example
from pivuq_lib.training.window import generate_windows


def test_window_calibration_covers_its_own_windows(load_definitions):
    network = window.load_network("cm-bcnn", "calibrated")
    # Make the noise term five times too large.
    window.get_convolutions(network)[-1].bias.assign_add(np.float32([0, 0, 1.6, 1.6]))
    a, b, truth = generate_windows("table-i", 4, np.random.default_rng(0))

    def compute_coverage():
        prediction = window.predict_displacements(network, a, b, sample_count=32)
        return scores.coverage(prediction.mean - truth, prediction.sigma)

    assert compute_coverage() > 0.99
    load_definitions("04_bayesian_cnns").calibrate_noise(network, a, b, truth)
    assert compute_coverage() == pytest.approx(0.95, abs=0.01)


def test_liteflownet_calibration_covers_its_own_pairs(load_definitions, tmp_path):
    network, rng = load_network("p1")[0], np.random.default_rng(3)
    examples = [generate_example(rng, 96)._replace(mask=None) for _ in range(3)]
    law = load_definitions("10_training_liteflownet").calibrate_network(network, examples)
    save_network(network, tmp_path / "own.npz", {"sigma_law": law._asdict()})
    results = []
    for a, b, truth, _ in examples:
        field = piv.analyze(a, b, method="liteflownet", weights=tmp_path / "own.npz")
        results.append(scores.compare(field, flows.from_array(shift_flow_anchor(truth, 0.5)), 0))
    assert scores.coverage(*np.swapaxes(results, 0, 1)) == pytest.approx(0.95, abs=0.01)
    assert 1 > law.transverse[0] > law.transverse[4]
