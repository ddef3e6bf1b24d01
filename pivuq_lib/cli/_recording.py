"""Options of the subcommands that read a whole recording."""

import argparse
from typing import Any

from pivuq_lib.cli._options import add_analysis_options


def add_recording_options(parser: argparse.ArgumentParser) -> None:
    """Add the source, the options of its pairing, and those of `analyze`.

    Parameters
    ----------
    parser : argparse.ArgumentParser
        The subcommand's parser.
    """
    add_analysis_options(parser)
    option = parser.add_argument
    option("source", nargs="+", help="a directory, a pattern, a video or several files")
    option("--pairing", help="ab (1-2, 3-4) or sequence (1-2, 2-3)")
    option("--frame-step", type=int, metavar="K", help="pair frame n with frame n + K")


def parse_recording_options(options: dict[str, Any]) -> dict[str, Any]:
    """Convert parsed arguments to keyword arguments of `analyze_series`.

    Parameters
    ----------
    options : dict
        The parsed arguments.

    Returns
    -------
    dict
        The same, with a single source or background out of its list, and "none" as None.
    """
    single = {n: options[n][0] for n in ("source", "background") if len(options.get(n, ())) == 1}
    return (
        options
        | single
        | ({"background": None} if str(single.get("background", "")).lower() == "none" else {})
    )
