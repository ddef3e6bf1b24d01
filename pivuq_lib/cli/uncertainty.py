"""Add sigma to the vectors of another program."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import pivuq_lib as piv
from pivuq_lib.cli._output import add_pair_arguments, run_on_pair

_READER_OPTIONS = ("units", "scale", "dt", "y_up", "origin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of this subcommand.

    Parameters
    ----------
    parser : argparse.ArgumentParser
        The parser of this subcommand.
    """
    add_pair_arguments(parser)
    add_option = parser.add_argument
    add_option("vectors", help="from DaVis, Insight, PIVlab, Tecplot, OpenPIV or pivuq")
    add_option("--method", help="correlation-statistics (the default), image-matching, peak-ratio")
    add_option("--window", type=int, metavar="PX", help="of the last pass of the other program")
    add_option("--mask", metavar="IMAGE", help="non-zero where there is no fluid")
    add_option("--stacked", action="store_true", help="A has one exposure above the other")
    add_option("--units", nargs=2, metavar=("POSITION", "VELOCITY"), help="in the file: mm m/s")
    add_option("--scale", type=float, metavar="M_PER_PX", help="of the frames")
    add_option("--dt", type=float, metavar="SECONDS", help="between the two exposures")
    add_option("--y-up", action="store_true", help="y and v in the file point up the image")
    add_option("--y-down", action="store_false", dest="y_up", help="they point down the image")
    add_option("--origin", type=float, nargs=2, metavar=("COLUMN", "ROW"), help="of x = y = 0")
    add_option("--pair", type=int, metavar="INDEX", help="in a file of several fields, from 0")


def run_command(vectors: str, pair: int | None = None, **options: Any) -> int:
    """Read the vectors, estimate their sigma from the frames, and save the field.

    Parameters
    ----------
    vectors : str
        The path of the vector file.
    pair : int, optional
        The index of the field, if the file holds several.
    **options
        The other parsed arguments.

    Returns
    -------
    int
        The exit status.
    """
    reader_options = {name: options.pop(name) for name in _READER_OPTIONS if name in options}
    if reader_options and Path(vectors).suffix.lower() in (".nc", ".zarr"):
        raise ValueError(f"{vectors} records its calibration; omit {', '.join(reader_options)}")
    field = piv.read_vectors(vectors, **reader_options) if reader_options else piv.load(vectors)
    count = field.sizes.get("t", 1)
    if pair not in range(count) and (pair is not None or count > 1):
        raise ValueError(f"{vectors} holds {count} field(s); pass --pair from 0 to {count - 1}")
    field = field.isel(t=pair or 0, missing_dims="ignore").compute()
    return run_on_pair(partial(piv.uncertainty, field=field), [vectors], **options)
