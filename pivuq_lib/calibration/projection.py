"""The camera model: a map from world coordinates in m to pixel coordinates.

Coordinates are on the first axis of every array: (x, y, z) in the world, (x, y) in the frame.
"""

from typing import NamedTuple

import numpy as np

# Soloff, Adrian and Liu (1997): 19 terms, cubic in x and y and quadratic in z.
SOLOFF_EXPONENTS = np.array([powers for powers in np.ndindex(4, 4, 3) if sum(powers) <= 3])
NEWTON_ITERATION_COUNT = 12
FINITE_DIFFERENCE_STEP = 1e-4  # in normalized world coordinates


class Camera(NamedTuple):
    """A projective camera, followed by radial distortion and a polynomial correction.

    Attributes
    ----------
    model : str
        "homography", "projective", "pinhole" or "soloff".
    transform : ndarray, shape (4, 4)
        From world coordinates in m to normalized ones. Its z row is zero if the calibration
        has no depth.
    matrix : ndarray, shape (3, 4)
        From normalized coordinates to homogeneous pixel coordinates.
    distortion : ndarray, shape (6,)
        Center x, center y and unit radius in px, then the coefficients of r², r⁴ and r⁶.
    polynomial : ndarray, shape (2, 19)
        Coefficients in px of the terms in `SOLOFF_EXPONENTS`.
    bounds : ndarray, shape (2, 2)
        Minimum and maximum (x, y) in px between which the model is used.
    residual_px : float
        RMS distance between held-out calibration points and their projections.
    """

    model: str
    transform: np.ndarray
    matrix: np.ndarray
    distortion: np.ndarray = np.array([0.0, 0, 1, 0, 0, 0])
    polynomial: np.ndarray = np.zeros((2, len(SOLOFF_EXPONENTS)))
    bounds: np.ndarray = np.array([[-1e9, -1e9], [1e9, 1e9]])
    residual_px: float = 0.0

    def project(self, x: np.ndarray, y: np.ndarray, z: np.ndarray | float = 0.0) -> np.ndarray:
        """Project world points into the frame.

        Parameters
        ----------
        x, y, z : array_like
            World coordinates in m, broadcast against each other.

        Returns
        -------
        ndarray, shape (2, ...)
            Pixel coordinates x and y.
        """
        world = np.array(np.broadcast_arrays(x, y, z, 1.0))
        points = np.einsum("ij,jn->in", self.transform, world.reshape(4, -1))
        homogeneous = np.einsum("ij,jn->in", self.matrix, points)
        pixels = homogeneous[:2] / homogeneous[2]
        if self.distortion[3:].any():
            offset = pixels - self.distortion[:2, None]
            radius_squared = (offset**2).sum(0) / self.distortion[2] ** 2
            pixels += offset * np.polyval([*self.distortion[:2:-1], 0], radius_squared)
        if self.polynomial.any():
            pixels += np.einsum("ij,jn->in", self.polynomial, compute_soloff_terms(points))
        return np.asarray(pixels.reshape(2, *world.shape[1:]))

    def compute_jacobian(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Differentiate the projection on the plane z = 0.

        Parameters
        ----------
        x, y : ndarray
            World coordinates in m.

        Returns
        -------
        ndarray, shape (2, 3, ...)
            Derivatives of pixel x and y with respect to world x, y and z, in px/m.
        """
        step = FINITE_DIFFERENCE_STEP / np.linalg.norm(self.transform[0, :3])
        shifted = [self.project(x + dx, y + dy, dz) for dx, dy, dz in step * np.eye(3)]
        return np.asarray((np.stack(shifted, 1) - self.project(x, y)[:, None]) / step)

    def back_project(self, pixels: np.ndarray) -> np.ndarray:
        """Find the points on the plane z = 0 that project to `pixels`, by Newton's method.

        Parameters
        ----------
        pixels : ndarray, shape (2, n)
            Pixel coordinates x and y.

        Returns
        -------
        ndarray, shape (2, n)
            World x and y in m; NaN where the iteration does not converge.
        """
        homography = (self.matrix @ self.transform)[:, [0, 1, 3]]
        homogeneous = np.linalg.solve(homography, np.vstack([pixels, np.ones(pixels.shape[1])]))
        with np.errstate(all="ignore"):
            points = homogeneous[:2] / homogeneous[2]
            for _ in range(NEWTON_ITERATION_COUNT):
                error = pixels - self.project(*points)
                if not (abs(error) > 1e-4).any():
                    break
                inverse = invert_matrices(self.compute_jacobian(*points)[:, :2])
                points += np.einsum("ijn,jn->in", inverse, error)
            return np.where(np.hypot(*error) < 1e-3, points, np.nan)


def compute_soloff_terms(points: np.ndarray) -> np.ndarray:
    """Evaluate the monomials in `SOLOFF_EXPONENTS`.

    Parameters
    ----------
    points : ndarray, shape (4, n)
        Normalized homogeneous coordinates.

    Returns
    -------
    ndarray, shape (19, n)
        One row for each monomial.
    """
    x, y, z = ((points[3], p, p * p, p * p * p) for p in points[:3])
    return np.array([x[i] * y[j] * z[k] for i, j, k in SOLOFF_EXPONENTS])


def invert_matrices(matrices: np.ndarray) -> np.ndarray:
    """Invert 2 x 2 or 3 x 3 matrices by cofactors, which is much faster than LAPACK for many.

    Parameters
    ----------
    matrices : ndarray, shape (k, k, ...)
        One matrix for each trailing index.

    Returns
    -------
    ndarray, shape (k, k, ...)
        Not finite where a matrix is singular.
    """
    m = matrices
    if len(m) == 2:
        adjugate = np.array([[m[1, 1], -m[0, 1]], [-m[1, 0], m[0, 0]]])
    else:
        adjugate = np.stack([np.cross(m[i - 2], m[i - 1], axis=0) for i in range(3)], 1)
    return np.asarray(adjugate / (m[0] * adjugate[:, 0]).sum(0))
