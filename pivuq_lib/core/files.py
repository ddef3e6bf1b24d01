"""Expand and validate paths, and write files atomically."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PathLike = str | os.PathLike[str]
WEIGHTS_DIRECTORY = Path(__file__).parents[1] / "weights"


def expand_path(path: PathLike) -> Path:
    """Expand a leading `~` to the home directory.

    Unlike `Path.expanduser`, this leaves a name such as `~old.tif` unchanged.

    Parameters
    ----------
    path : path-like
        A path as the user gave it.

    Returns
    -------
    Path
        The expanded path.
    """
    return Path(os.path.expanduser(path))


def validate_output_path(path: PathLike, suffixes: tuple[str, ...]) -> Path:
    """Check the suffix and the directory of an output path, before any computation.

    Parameters
    ----------
    path : path-like
        The file to write.
    suffixes : tuple of str
        Accepted suffixes in lower case, each with its dot.

    Returns
    -------
    Path
        The path, with `~` expanded.
    """
    target = expand_path(path)
    if target.suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {target}: the name must end in {', '.join(suffixes)}")
    if not target.parent.is_dir():
        raise FileNotFoundError(
            f"cannot write {target}: output directory '{target.parent}' does not exist"
        )
    return target


@contextmanager
def wrap_write_errors(path: PathLike) -> Iterator[None]:
    """Re-raise an `OSError` as one line that names the output, not a temporary file.

    Parameters
    ----------
    path : path-like
        The output path to name.

    Yields
    ------
    None
        Control, for the block that writes.
    """
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise OSError(f"cannot write {path}: {cause}") from error


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Provide a temporary path that replaces the output if the block raises no error.

    Parameters
    ----------
    path : path-like
        The file or directory to write.

    Yields
    ------
    Path
        A path with the same name, on the same file system.
    """
    target = expand_path(path)
    with (
        wrap_write_errors(target),
        TemporaryDirectory(prefix=".tmp-", dir=target.parent) as temporary_directory,
    ):
        temporary_path = Path(temporary_directory) / target.name
        yield temporary_path
        temporary_path.replace(target)
