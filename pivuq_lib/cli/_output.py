"""The output options of the subcommands that produce one field."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

import pivuq_lib as piv
from pivuq_lib.core.files import expand_path, validate_output_path, write_atomically

_FIGURE_OPTIONS = ("color", "limits", "streamlines", "arrows", "reference")


def add_pair_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the two frames, the output file and the figure options to a subcommand.

    Parameters
    ----------
    parser : argparse.ArgumentParser
        The subcommand's parser.
    """
    add_option = parser.add_argument
    add_option("a", help="the first frame, or a file with both")
    add_option("b", nargs="?", default=None, help="the second frame")
    add_option("-o", "--output", required=True, help=".nc, .zarr, .csv, .txt, .mat, .vtk or .dat")
    add_option("--plot", metavar="FIGURE", help=".png, .pdf or .svg")
    colors = ("speed", "vorticity", "divergence", "sigma", "status", "u", "v")
    add_option("--color", choices=colors, help="plot the vectors over a map of this quantity")
    add_option("--limits", type=float, nargs=2, metavar=("LOW", "HIGH"), help="of the color scale")
    add_option("--streamlines", action="store_true", help="plot streamlines instead of arrows")
    add_option("--arrows", type=int, metavar="COUNT", help="along the longer side; 28 by default")
    add_option("--reference", type=float, metavar="SPEED", help="add a reference arrow")


def run_on_pair(
    measure: Callable[..., Any],
    inputs: Iterable[str | None],
    a: str,
    b: str | None,
    output: str,
    plot: str | None = None,
    stacked: bool = False,
    **options: Any,
) -> int:
    """Measure a pair, save the field and its figure, and print a summary.

    Parameters
    ----------
    measure : callable
        Takes the two frames and the options that are not for the figure; returns a field.
    inputs : iterable of str or None
        The paths of the other inputs, which no output may overwrite.
    a, b : str
        The paths of the frames; `b` is None if `a` holds both.
    output, plot : str
        The paths of the field and, unless None, of the figure.
    stacked : bool, optional
        `a` has one exposure above the other.
    **options
        The other command-line options.

    Returns
    -------
    int
        The exit status.
    """
    from pivuq_lib.io.storage import validate_result_path

    figure_options = {name: options.pop(name) for name in _FIGURE_OPTIONS if name in options}
    if figure_options and plot is None:
        raise ValueError(f"--{next(iter(figure_options))} needs --plot FIGURE")
    targets = [validate_result_path(output)]
    targets += [] if plot is None else [validate_output_path(plot, (".png", ".pdf", ".svg"))]
    sources = {expand_path(name).resolve() for name in (a, b, options.get("mask"), *inputs) if name}
    if conflicts := sources & {target.resolve() for target in targets}:
        raise ValueError(f"an output would overwrite the input {conflicts.pop()}")
    frames = piv.read_pair(a, b, stacked)
    field = measure(*frames, **options)
    if plot is not None:
        import matplotlib

        matplotlib.use("agg")
        # Drawn first, so that an invalid figure option leaves no output.
        figure = piv.plot(field, frames[0], **figure_options)
    piv.save(field, output)
    if plot is not None:
        with write_atomically(plot) as temporary_path:
            figure.savefig(temporary_path, dpi=200)
    summary = f"{field.x.size} x {field.y.size} vectors, {float(field.valid.mean()):.1%} valid"
    if field.sigma_u.notnull().any():
        sigma = float(field[["sigma_u", "sigma_v"]].to_dataarray().median())
        summary += f", median sigma {sigma:.2g} {field.u.units}"
    print(f"{output}: {summary}")
    return 0
