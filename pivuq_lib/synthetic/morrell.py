"""The data sets of Morrell, Hickmann and Wilson (2021), Tables I to III.

The paper gives no sheet thickness. Here it is 1 px, so its out-of-plane displacement in
px is also a fraction of the sheet. Its noise level is read as a ratio of standard deviations.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pivuq_lib.synthetic import flows
from pivuq_lib.synthetic.particles import Optics, particle_pair


class Case(NamedTuple):
    """Parameters of one pair; the defaults are those of Table II.

    Lengths are in px, `density` in particles/px, `shear` in px/px and `angle` in degrees.
    """

    diameter: float = 3.0
    density: float = 0.098
    shear: float = 0.0
    angle: float = 0.0
    u: float = -1.0
    v: float = 1.0
    out_of_plane: float = 0.0
    noise: float = 0.0

    def create_flow(self, size: int = 128) -> flows.Flow:
        """Create the case's flow.

        Parameters
        ----------
        size : int
            Side of the frames in px; the shear is centered on them.

        Returns
        -------
        Flow
            A translation plus shear, in px.
        """
        center = (size - 1) / 2
        return flows.shear(self.u, self.v, self.shear, self.angle, (center, center))

    def render_pair(
        self, seed: int | np.random.Generator = 0, size: int = 128
    ) -> tuple[np.ndarray, np.ndarray]:
        """Render the case's frames.

        Parameters
        ----------
        seed : int or numpy.random.Generator
            Source of randomness.
        size : int
            Side of the frames in px.

        Returns
        -------
        a : ndarray, shape (size, size)
            The first frame.
        b : ndarray, shape (size, size)
            The second frame.
        """
        optics = Optics(self.density, self.diameter, self.out_of_plane, self.noise)
        return particle_pair(self.create_flow(size), (size, size), optics, seed)


TABLE_I = {
    "diameter": (1.0, 5.0),
    "density": (0.012, 0.117),
    "shear": (0.0, 0.02),
    "angle": (0.0, 360.0),
    "u": (-4.0, 4.0),
    "v": (-4.0, 4.0),
    "out_of_plane": (0.0, 0.3),
}
TABLE_II = {
    "diameter": (0.5, 5.0),
    "density": (0.0098, 0.146),
    "shear": (0.0, 0.1),
    "displacement": (-5.2, 5.2),
    "out_of_plane": (0.0, 0.4),
    "noise": (0.0, 0.2),
}


def sample_table_i_case(rng: np.random.Generator) -> Case:
    """Sample each parameter uniformly from its range in Table I.

    Parameters
    ----------
    rng : numpy.random.Generator
        Source of randomness.

    Returns
    -------
    Case
        A case of the training set or of Test Set I.
    """
    return Case(**{name: rng.uniform(*bounds) for name, bounds in TABLE_I.items()})


def create_table_ii_sweep(name: str, point_count: int) -> list[Case]:
    """Create one parameter sweep of Test Set II.

    Parameters
    ----------
    name : str
        Key of `TABLE_II`; "displacement" varies u and v together.
    point_count : int
        Number of equally spaced values.

    Returns
    -------
    list of Case
        One case for each value.
    """
    changed = ("u", "v") if name == "displacement" else (name,)
    return [
        Case(**dict.fromkeys(changed, value)) for value in np.linspace(*TABLE_II[name], point_count)
    ]


class Samples(NamedTuple):
    """Frames (n, 64, 64) around one window each, and its true displacement (n, 2) in px."""

    frames_a: np.ndarray
    frames_b: np.ndarray
    truth: np.ndarray

    def extract_windows(
        self, offset_a: np.ndarray | int = 0, offset_b: np.ndarray | int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Extract the 32 px window of each pair.

        Parameters
        ----------
        offset_a, offset_b : int or ndarray of int, shape (n, 2)
            Offset (x, y) from the frame's center, up to 16 px.

        Returns
        -------
        a : ndarray, shape (n, 32, 32)
            Windows of the first frame.
        b : ndarray, shape (n, 32, 32)
            Windows of the second frame.
        """

        def extract(frames: np.ndarray, offset: np.ndarray | int) -> np.ndarray:
            left, top = (16 + np.broadcast_to(offset, self.truth.shape)).T
            return sliding_window_view(frames, (32, 32), (1, 2))[np.arange(top.size), top, left]

        return extract(self.frames_a, offset_a), extract(self.frames_b, offset_b)


def render_samples(cases: list[Case], seed: int) -> Samples:
    """Render one pair for each case; a prefix of `cases` gives a prefix of the samples.

    Parameters
    ----------
    cases : list of Case
        The parameters.
    seed : int
        Seed of the particle positions and the noise.

    Returns
    -------
    Samples
        The frames and their true displacements in px.
    """
    rng, center = np.random.default_rng(seed), np.array(31.5)
    a, b = np.array([case.render_pair(rng, 64) for case in cases]).swapaxes(0, 1)
    return Samples(a, b, np.array([case.create_flow(64)(center, center) for case in cases]))


def sample_table_i_cases(count: int, seed: int) -> list[Case]:
    """Sample the first cases of Test Set I.

    Parameters
    ----------
    count, seed : int
        Number of cases, and the test set's seed.

    Returns
    -------
    list of Case
        The cases.
    """
    rng = np.random.default_rng(seed).spawn(1)[0]
    return [sample_table_i_case(rng) for _ in range(count)]
