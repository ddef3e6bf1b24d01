"""Fill the gaps in a field by thin-plate interpolation, with a sigma for each filled vector."""

import numpy as np
import xarray as xr
from scipy import ndimage, sparse
from scipy.sparse.linalg import splu

from pivuq_lib.calibration.field import STATUS_ATTRIBUTES, get_components
from pivuq_lib.core.measurement import Status

# The order of each penalized difference along y and x, and its weight. The first differences
# add a little tension, which bounds the extrapolation toward an edge.
_PENALTIES = ((2, 0, 1), (0, 2, 1), (1, 1, 2**0.5), (1, 0, 0.03), (0, 1, 0.03))
_STENCILS = ([1.0], [-1.0, 1.0], [1.0, -2.0, 1.0])
# A filled vector's error, relative to the RMS second difference at its distance from the data.
_ERROR_FACTORS = (0.4, 0.6)  # next to a valid vector, and farther


def _create_difference_matrix(size: int, order: int) -> sparse.sparray:
    """Create the operator for differences of this order along one axis."""
    padded = sparse.diags_array(
        _STENCILS[order], offsets=range(order + 1), shape=(size, size + order)
    )
    return padded.tocsr()[: max(size - order, 0), :size]


def _interpolate(velocity: np.ndarray, valid: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """Solve for the (component, gap) values that minimize the bending energy of the field."""
    rows, columns = valid.shape
    operator = sparse.vstack(
        [
            weight
            * sparse.kron(_create_difference_matrix(rows, i), _create_difference_matrix(columns, j))
            for i, j, weight in _PENALTIES
        ],
        "csr",
    )
    # No difference reaches into or across a mask.
    operator = operator[abs(operator) @ ~(valid | gaps).ravel() == 0]
    residual = operator @ np.where(valid, velocity, 0).reshape(len(velocity), -1).T
    unknown = operator[:, gaps.ravel()]
    return np.asarray(splu((unknown.T @ unknown).tocsc()).solve(-unknown.T @ residual).T)


def _average_locally(values: np.ndarray, radius: int) -> np.ndarray:
    """Average the finite (..., y, x) values within a radius, or all of them where none is near."""
    finite = np.isfinite(values)
    total, weight = (
        ndimage.uniform_filter(layer, 2 * radius + 1, axes=(-2, -1))
        + 1e-6 * layer.mean((-2, -1), keepdims=True)
        for layer in (np.where(finite, values, 0.0), finite * 1.0)
    )
    return np.asarray(abs(total) / np.where(weight > 0, weight, np.nan))


def _estimate_variance(velocity: np.ndarray, distance: np.ndarray) -> np.ndarray:
    """Estimate the interpolation error from second differences at lags near `distance`."""
    level = np.log2(distance.clip(min=1))
    variance, power = np.zeros(velocity.shape), np.nan
    for octave in range(int(np.ceil(level.max())) + 1):
        lag = 2**octave
        padded = np.pad(velocity, ((0, 0), (lag, lag), (lag, lag)), constant_values=np.nan)
        along_y = padded[:, 2 * lag :, lag:-lag] + padded[:, : -2 * lag, lag:-lag]
        along_x = padded[:, lag:-lag, 2 * lag :] + padded[:, lag:-lag, : -2 * lag]
        squares = _average_locally((np.stack([along_y, along_x]) - 2 * velocity) ** 2, 3 * lag + 1)
        # Past the largest lag that the data span, the error grows linearly.
        power = np.fmax(np.fmax(*squares), np.where(np.isnan(squares).all(0), 4 * power, 0))
        variance += (
            (1 - abs(level - octave)).clip(min=0) * _ERROR_FACTORS[min(octave, 1)] ** 2 * power
        )
    return variance


def _fill_pair(
    velocity: np.ndarray, sigma: np.ndarray, status: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fill the (component, y, x) velocity and sigma of one pair."""
    valid, fluid = status == Status.VALID, status != Status.MASKED
    gaps = ndimage.binary_propagation(valid, mask=fluid) & ~valid
    if not gaps.any():
        return velocity, sigma, status
    known_velocity, known_sigma = (np.where(valid, layer, np.nan) for layer in (velocity, sigma))
    distance, (rows, columns) = ndimage.distance_transform_edt(~valid, return_indices=True)
    variance = _estimate_variance(known_velocity, distance * gaps)
    variance += np.nan_to_num(known_sigma[:, rows, columns]) ** 2
    velocity, sigma = velocity.copy(), sigma.copy()
    velocity[:, gaps], sigma[:, gaps] = (
        _interpolate(velocity, valid, gaps),
        variance[:, gaps] ** 0.5,
    )
    return velocity, sigma, np.where(gaps, Status.INTERPOLATED, status).astype(status.dtype)


def fill_gaps(field: xr.Dataset) -> xr.Dataset:
    """Interpolate the missing vectors, for streamlines and modal analysis.

    A filled vector has the status `interpolated` and is not `valid`, so statistics and
    gradients ignore it. Masked vectors, and regions with no valid vector, stay NaN.

    Parameters
    ----------
    field : xarray.Dataset
        A field or a series. A lazy series stays lazy.

    Returns
    -------
    xarray.Dataset
        A copy with `u`, `v`, any `w` and their sigmas filled, in the same units.

    Raises
    ------
    ValueError
        If `field` has no `status` to tell gaps from masks.

    Examples
    --------
    >>> import pivuq_lib as piv
    >>> from pivuq_lib.synthetic import flows, particles
    >>> a, b = particles.particle_pair(flows.uniform(2, 1), (128, 128))
    >>> a[40:80, 40:80] = 0
    >>> vector = piv.fill_gaps(piv.analyze(a, b)).sel(x=60, y=60, method="nearest")
    >>> round(float(vector.u)), bool(vector.valid)
    (2, False)
    """
    if "status" not in field:
        raise ValueError("fill_gaps needs the variable status, which tells gaps from masks")
    groups = [[prefix + name for name in get_components(field)] for prefix in ("", "sigma_")]
    # A vector that the caller has marked as not valid is a gap too.
    status = field.status.where(field.valid | (field.status != Status.VALID), int(Status.OUTLIER))
    dimensions = [["variable", "y", "x"]] * 2 + [["y", "x"]]
    *layers, status = xr.apply_ufunc(
        _fill_pair,
        *(field[names].to_dataarray().drop_vars("variable") for names in groups),
        status,
        input_core_dims=dimensions,
        output_core_dims=dimensions,
        vectorize=True,
        dask="parallelized",
        output_dtypes=[field.u.dtype, field.u.dtype, status.dtype],
        dask_gufunc_kwargs={"allow_rechunk": True},
    )
    variables = {
        name: (status.dims, layer.data[..., index, :, :], field[name].attrs)
        for names, layer in zip(groups, layers, strict=True)
        for index, name in enumerate(names)
    }
    return field.assign(variables | {"status": (status.dims, status.data, STATUS_ATTRIBUTES)})
