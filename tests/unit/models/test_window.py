import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from pivuq_lib.core.files import WEIGHTS_DIRECTORY
from pivuq_lib.models import window
from pivuq_lib.synthetic import morrell


@pytest.fixture(scope="module")
def samples():
    return morrell.render_samples(morrell.sample_table_i_cases(8, 0), 0)


@pytest.mark.parametrize(
    "path", sorted(WEIGHTS_DIRECTORY.glob("*cnn.*.npz")), ids=lambda path: path.stem
)
def test_shipped_network_has_published_shape_and_record(path):
    network = window.load_network(*path.stem.split("."))
    *hidden, head = (tuple(layer.kernel.shape) for layer in window.get_convolutions(network))
    assert [(*shape[:2], shape[3]) for shape in hidden] == [(3, 3, 16)] * 13
    assert head[:3] == (6, 6, 16)
    assert {"command", "seed", "hardware"} <= network.record.keys()


def test_folded_normalization_matches_network(samples):
    network = window.load_network("cm-iw-cnn")
    inputs = window.prepare_inputs(network.name, *samples.extract_windows())
    assert_allclose(
        window.predict_displacements(network, *samples.extract_windows()).mean,
        network(inputs),
        atol=1e-3,
    )


def test_shared_weight_samples_match_flipout_spread(samples):
    network = window.load_network("cm-bcnn")
    inputs = window.prepare_inputs(network.name, *samples.extract_windows())
    flipout_outputs = np.array([network.predict_on_batch(inputs) for _ in range(400)])
    prediction = window.predict_displacements(network, *samples.extract_windows(), sample_count=400)
    assert_allclose(prediction.sigma, flipout_outputs.std(0), rtol=0.2)
    assert (abs(prediction.mean - flipout_outputs.mean(0)) < 0.3 * prediction.sigma).all()


def test_pickled_weights_are_rejected(tmp_path):
    np.savez(tmp_path / "bad.npz", record=np.array({"network": "cm-cnn"}, object))
    with pytest.raises(ValueError, match="not a network saved"):
        window.load_network("cm-cnn", tmp_path / "bad.npz")


@pytest.mark.release
def test_jax_backend_matches_tensorflow(tmp_path, samples):
    np.save(tmp_path / "in.npy", samples.extract_windows())
    code = (
        "import numpy; from pivuq_lib.models import window;"
        "network = window.load_network('cm-bcnn');"
        "numpy.save('out.npy', window.predict_displacements(network, *numpy.load('in.npy')))"
    )
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, check=True)
    expected = window.predict_displacements(
        window.load_network("cm-bcnn"), *samples.extract_windows()
    )
    assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-3)
