import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from PIL import Image

from pivuq_lib.methods.registry import METHODS
from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import particle_pair, render_particles

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def base():
    """A pair with 3 px particles at 0.05 per px, displaced 2.3 px right and 1.4 px down."""
    return particle_pair(flows.uniform(2.3, 1.4))


# The window networks share an entry point, and the last one without sampling represents it.
@pytest.fixture(
    params=list(
        {spec.entry_point: name for name, spec in METHODS.items() if "bcnn" not in name}.values()
    )
)
def method(request):
    """One method for each entry point in the table."""
    return request.param


@pytest.fixture(scope="session")
def external_data_directory():
    """Third-party images, which the project may not redistribute."""
    directory = Path(os.environ.get("PIVUQ_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("set PIVUQ_DATA to a directory of external data")
    return directory


@pytest.fixture
def write_frames(tmp_path):
    """Save one frame for each name, displaced 1 px to the right of the previous frame."""

    def write(names, size=96, directory="frames", seed=0):
        x, y = np.random.default_rng(seed).uniform(-40, size, (2, (size + 40) ** 2 // 20))
        (tmp_path / directory).mkdir(exist_ok=True)
        for n, name in enumerate(names):
            frame = np.clip(200 * render_particles((size, size), x + n, y), 0, 255).astype(np.uint8)
            Image.fromarray(frame).save(tmp_path / directory / name)
        return tmp_path / directory

    return write
