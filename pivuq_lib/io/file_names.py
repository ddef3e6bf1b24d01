"""Select similarly named files, and parse the numbers and times in their names."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np

from pivuq_lib.io.images import IMAGE_SUFFIXES

# A field is a part of a name that may vary: a number, or a word's last letter if that is A or B.
_FIELD = r"(?i)(-?[-+]?\d+{fraction}|[ab](?![^\W\d_]))"
_DECIMAL_FIELD = _FIELD.format(fraction=r"(?:[.,p]\d+)?(?:e[-+]\d\d?(?!\d))?")
_CLOCK_TIME = (
    r"(?i)(?<!\d)(?:(\d{4})[-_.]?(0[1-9]|1[0-2])[-_.]?(0[1-9]|[12]\d|3[01])[-_ T]?)?"
    r"([01]\d|2[0-3])[-_.:h]?([0-5]\d)[-_.:m]?([0-5]\d)(?:[.,](\d+)|[-_]?(\d{3}|\d{6}))?(?!\d)"
)


def get_labels(files: Sequence[Path]) -> tuple[str, list[str]]:
    """Return the text that identifies each file among `files`.

    Parameters
    ----------
    files : sequence of Path
        Absolute paths.

    Returns
    -------
    root : str
        The common directory.
    labels : list of str
        Each path after `root`, without its suffix.
    """
    root = os.path.commonpath({os.path.dirname(path) for path in files})
    labels = [os.path.splitext(path)[0][len(root) :] for path in files]
    # pco (run, run@0001) and Micro-Manager (run.ome, run_1.ome) do not number the first segment.
    first_segments = {
        match[1] + match[3]: f"{match[1]}{match[2]}0{match[3]}"
        for label in labels
        if (match := re.fullmatch(r"(.*)(@0*|_(?=1\.ome))1(\.ome|)", label))
    }
    return root, [first_segments.get(label, label) for label in labels]


def group_files(files: Sequence[Path]) -> list[list[Path]]:
    """Group files whose names differ only in numbers, or in the letters A and B.

    Parameters
    ----------
    files : sequence of Path
        Absolute paths.

    Returns
    -------
    list of list of Path
        The groups, largest first.
    """
    groups = defaultdict(list)
    for path, label in zip(files, get_labels(files)[1], strict=True):
        template = re.sub(_DECIMAL_FIELD, lambda field: "?" if field[0].isalpha() else "#", label)
        groups[(template + path.suffix).lower()].append(path)
    return sorted(groups.values(), key=len, reverse=True)


def find_files(source: Path) -> list[Path]:
    """Find the files of one series.

    Parameters
    ----------
    source : Path
        Absolute path of a file, a directory or a glob pattern.

    Returns
    -------
    list of Path
        The largest group of similarly named files in an input format.
    """
    # The name of an existing directory may contain brackets, which are not wildcards.
    directory = glob.escape(str(source.parent)) if source.parent.is_dir() else source.parent
    matches = source.iterdir() if source.is_dir() else glob.iglob(str(Path(directory, source.name)))
    files = (
        [source]
        if source.is_file()
        else [
            path
            for path in map(Path, sorted(map(str, matches)))
            if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "." and not path.is_dir()
        ]
    )
    if not files:
        raise FileNotFoundError(f"no images or video in {source}")
    frames, *others = group_files(files)
    for group in others:
        if 2 * len(group) > len(frames):
            raise ValueError(
                f"{source} holds more than one set of files, such as {frames[0].name} and "
                f"{group[0].name}; select one camera or run with a pattern, such as 'run*.tif'"
            )
        logging.getLogger(__name__).warning(
            "ignoring %d differently named file(s), such as %s", len(group), group[0].name
        )
    return frames


def split_labels(labels: Sequence[str]) -> list[list[str]]:
    """Split the labels of one group into columns of text.

    Parameters
    ----------
    labels : sequence of str
        From `get_labels`.

    Returns
    -------
    list of list of str
        Literal text at even indices and fields at odd indices, each with one entry per label.
    """
    # In 1.9, 1.10 the point separates two counters: a decimal would be written 1.90 or 1.1.
    has_dotted_counter = any(
        len(set(map(len, fractions))) > 1 and any(re.fullmatch(r"\d+0", text) for text in fractions)
        for fractions in zip(*(re.findall(r"\d\.(\d+)", label) for label in labels), strict=False)
    )
    field = re.compile(_FIELD.format(fraction="") if has_dotted_counter else _DECIMAL_FIELD)
    columns = [list(column) for column in zip(*map(field.split, labels), strict=True)]
    for index in range(1, len(columns), 2):
        # A hyphen in every name is a separator, unless another separator precedes it.
        is_separated = columns[index - 1][0].endswith((*"_ =(", os.sep))
        if not is_separated and all(text.startswith("-") for text in columns[index]):
            columns[index - 1] = [text + "-" for text in columns[index - 1]]
            columns[index] = [text[1:] for text in columns[index]]
    return columns


def parse_field(text: str) -> Decimal:
    """Convert a field to a number.

    Parameters
    ----------
    text : str
        A field from `split_labels`.

    Returns
    -------
    Decimal
        Its exact value; 0 for A and 1 for B.
    """
    return Decimal(re.sub("^-(?=[-+])", "", text.lower()).translate(str.maketrans("ab,p", "01..")))


def parse_clock_times(labels: Sequence[str]) -> list[Decimal]:
    """Parse the last time of day in each label, with its ISO date and fraction if present.

    Parameters
    ----------
    labels : sequence of str
        Labels in ascending order of their fields.

    Returns
    -------
    list of Decimal
        Seconds from an arbitrary origin; empty unless every label has a valid time.
    """
    try:
        matches = [re.findall(_CLOCK_TIME, label)[-1] for label in labels]
        dates = [datetime(*(int(text or 1) for text in match[:6])) for match in matches]  # type: ignore[arg-type]
    except IndexError, ValueError:
        return []
    seconds = [(date - datetime.min).total_seconds() for date in dates]
    # Without a date, a time shortly after midnight belongs to the next day.
    return [
        int(whole) + Decimal(f"0.{match[6]}{match[7]}")
        for whole, match in zip(
            seconds if matches[0][0] else np.unwrap(seconds, period=86400), matches, strict=True
        )
    ]
