"""Arrange a result for other programs: the parts that the writers share, and pivpy's dataset."""

from collections.abc import Iterator

import pandas as pd
import xarray as xr

from pivuq_lib.calibration.field import get_components


def list_layers(result: xr.Dataset) -> list[str]:
    """List the variables that have a value at each grid point.

    Parameters
    ----------
    result : xarray.Dataset
        Any result.

    Returns
    -------
    list of str
        Names of the variables with the dimensions y and x, velocity components first.
    """
    names = [str(name) for name, layer in result.items() if {"x", "y"} <= set(layer.dims)]
    return list(dict.fromkeys(get_components(result) + names))


def format_units(result: xr.Dataset) -> str:
    """Describe the axes and units in one line.

    Parameters
    ----------
    result : xarray.Dataset
        Any result.

    Returns
    -------
    str
        For example "x right, y up; x y [m]; u v sigma_u sigma_v [m/s]".
    """
    names = [name for name in "xyt" if name in result.dims] + list_layers(result)
    units = pd.Series({name: result[name].attrs.get("units") for name in names})
    groups = units[units != "1"].groupby(units, sort=False)
    labels = [f"{' '.join(group.index)} [{unit}]" for unit, group in groups]
    return "; ".join([result.attrs.get("axes", "x right, y down"), *labels])


def iterate_time_steps(result: xr.Dataset) -> Iterator[xr.Dataset]:
    """Load one time step at a time, so that memory does not grow with the length of a series.

    Parameters
    ----------
    result : xarray.Dataset
        Any result.

    Yields
    ------
    xarray.Dataset
        One time step on (y, x).
    """
    for index in range(result.sizes.get("t", 1)):
        yield result.isel(t=index, missing_dims="ignore").transpose("y", "x", ...).compute()


def iterate_tables(result: xr.Dataset) -> Iterator[tuple[xr.Dataset, pd.DataFrame]]:
    """Convert each time step to a table.

    Parameters
    ----------
    result : xarray.Dataset
        Any result.

    Yields
    ------
    step : xarray.Dataset
        One time step on (y, x).
    table : pandas.DataFrame
        The columns x, y and `list_layers`, with x varying first.
    """
    names = list_layers(result)
    for step in iterate_time_steps(result):
        yield step, step[names].to_dataframe(["y", "x"]).reset_index()[["x", "y", *names]]


def to_pivpy(result: xr.Dataset) -> xr.Dataset:
    """Convert a field or series to the dataset that pivpy takes.

    Parameters
    ----------
    result : xarray.Dataset
        A field or a series.

    Returns
    -------
    xarray.Dataset
        The velocity and its sigma on (y, x, t), in the same units, with `chc` = 1 where valid.

    Raises
    ------
    KeyError
        If `result` has no sigma for a component.

    Examples
    --------
    >>> import pivuq_lib as piv
    >>> from pivuq_lib.synthetic import flows, particles
    >>> field = piv.analyze(*particles.particle_pair(flows.uniform(2, 1), (64, 64)))
    >>> piv.to_pivpy(field).chc.dims
    ('y', 'x', 't')
    """
    if "t" not in result.dims:
        result = result.drop_vars("t", errors="ignore").expand_dims(t=[0])
    names = [prefix + name for prefix in ("", "sigma_") for name in get_components(result)]
    dataset = result[names].assign(chc=result.valid.astype(float)).reset_coords(drop=True)
    return dataset.transpose("y", "x", "t").assign_attrs(
        delta_t=result.attrs.get("dt", 1.0), files=[]
    )
