"""The methods, test sets and plots of Morrell et al. (2021), shared by chapters 5 to 8."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pivuq_lib import scores
from pivuq_lib.methods.openpiv import run_openpiv
from pivuq_lib.models.window import DEFAULT_SAMPLE_COUNT, load_network, predict_displacements
from pivuq_lib.synthetic import morrell

INPUTS = ("iw", "cm-iw", "cm")
METHODS = (*(f"{i}-{kind}" for i in INPUTS for kind in ("cnn", "bcnn")), "calibrated", "openpiv")
SWEEP_POINT_COUNT, SWEEP_SAMPLE_COUNT = 11, 100
SPURIOUS_THRESHOLD = 1.0  # px

# Displacement and sigma, each (n, 2) in px; sigma is NaN for a method that has none.
Estimate = tuple[np.ndarray, np.ndarray]
Estimator = Callable[[morrell.Samples], dict[str, Estimate]]
_load_cached_network = cache(load_network)


def estimate_displacements(
    method: str, a: np.ndarray, b: np.ndarray, sample_count: int = DEFAULT_SAMPLE_COUNT
) -> Estimate:
    """Estimate the displacement of window pairs with one method.

    Parameters
    ----------
    method : str
        "openpiv", a network name, or the CM-BCNN weights "calibrated" or "second-pass".
    a, b : ndarray, shape (n, 32, 32)
        Windows of the first and the second frame.
    sample_count : int
        Number of weight samples of a BCNN.

    Returns
    -------
    mean : ndarray, shape (n, 2)
        Displacement in px.
    sigma : ndarray, shape (n, 2)
        Standard deviation in px; NaN for a method that has none.
    """
    undefined = np.full((len(a), 2), np.nan)
    if method == "openpiv":
        # Stacked into one column, the windows form a frame with one window per row.
        flow, _ = run_openpiv(a.reshape(-1, 32), b.reshape(-1, 32), (32,), 32)
        return flow.values[:, :, 0].T, undefined
    network = (
        _load_cached_network(method)
        if method.endswith("cnn")
        else _load_cached_network("cm-bcnn", method)
    )
    prediction = predict_displacements(network, a, b, sample_count)
    return prediction.mean, prediction.sigma if prediction.sigma.any() else undefined


def estimate_with_all_methods(samples: morrell.Samples) -> dict[str, Estimate]:
    """Apply each of the `METHODS`.

    Parameters
    ----------
    samples : Samples
        The pairs.

    Returns
    -------
    dict of str to tuple
        Each method's result of `estimate_displacements`.
    """
    return {
        method: estimate_displacements(method, *samples.extract_windows()) for method in METHODS
    }


def evaluate_cases(estimator: Estimator, cases: list[morrell.Case], seed: int) -> pd.DataFrame:
    """Render cases and estimate their displacements.

    Parameters
    ----------
    estimator : callable
        Maps `Samples` to named estimates, as `estimate_with_all_methods` does.
    cases : list of Case
        Parameters of the pairs.
    seed : int
        Seed of the rendering.

    Returns
    -------
    pandas.DataFrame
        One row per component of each pair: the truth, and each estimate and its sigma, in px.
    """
    samples = morrell.render_samples(cases, seed)
    columns = {"component": ["u", "v"] * len(cases), "truth": samples.truth.ravel()}
    for name, (mean, sigma) in estimator(samples).items():
        columns |= {name: mean.ravel(), f"{name} sigma": sigma.ravel()}
    return pd.DataFrame(columns).dropna(axis=1, how="all")


def summarize_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Compute each method's scores.

    Parameters
    ----------
    table : pandas.DataFrame
        Rows of `evaluate_cases`.

    Returns
    -------
    pandas.DataFrame
        One row per method: errors and sigma in px, R squared, and fractions spurious and covered.
    """
    rows = {}
    for name in (name for name in table.columns[2:] if not name.endswith(" sigma")):
        error = table[name] - table.truth
        rows[name] = {
            "RMS error": np.sqrt((error**2).mean()),
            "median error": error.abs().median(),
            "R squared": 1 - (error**2).mean() / (table.truth.var(ddof=0) or np.nan),
            "spurious": (~(error.abs() < SPURIOUS_THRESHOLD)).mean(),
        }
        if f"{name} sigma" in table:
            pair = error.to_numpy(), table[f"{name} sigma"].to_numpy()
            rows[name] |= {
                "mean sigma": pair[1].mean(),
                "in 1 sigma": scores.coverage(*pair, level=0.6827),
                "in 1.96 sigma": scores.coverage(*pair),
            }
    return pd.DataFrame(rows).T.rename_axis("method")


def run_sweep(
    estimator: Estimator, name: str, points: slice = slice(None), seed: int = 0
) -> pd.DataFrame:
    """Run one parameter sweep of Test Set II.

    Parameters
    ----------
    estimator : callable
        As for `evaluate_cases`.
    name : str
        Key of `morrell.TABLE_II`.
    points : slice
        Which of the sweep's points to run.
    seed : int
        Seed of the sweep's first point.

    Returns
    -------
    pandas.DataFrame
        The rows of `summarize_scores` at each point.
    """
    values = np.linspace(*morrell.TABLE_II[name], SWEEP_POINT_COUNT)
    cases, tables = morrell.create_table_ii_sweep(name, SWEEP_POINT_COUNT), []
    for point in range(SWEEP_POINT_COUNT)[points]:
        table = summarize_scores(
            evaluate_cases(estimator, [cases[point]] * SWEEP_SAMPLE_COUNT, seed + point)
        )
        table = table.drop(columns="R squared").reset_index()
        tables.append(table.assign(sweep=name, value=values[point]))
    return pd.concat(tables, ignore_index=True)


def plot_against_truth(ax: Axes, table: pd.DataFrame, name: str, color: str = "C0") -> None:
    """Plot one method's estimates against the truth, with error bars of one sigma.

    Parameters
    ----------
    ax : matplotlib.axes.Axes
        The axes to draw on.
    table : pandas.DataFrame
        Rows of `evaluate_cases`.
    name, color : str
        The method, and its Matplotlib color.
    """
    sigma = table.get(f"{name} sigma")
    ax.errorbar(table.truth, table[name], sigma, fmt=".", ms=2, elinewidth=0.3, color=color)
    ax.axline((0, 0), slope=1, color="k", lw=0.5)
    ax.set_title(name)
