"""Network weights on disk: arrays in an .npz file, with a JSON record of their provenance."""

import hashlib
import json
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from pivuq_lib.core.files import WEIGHTS_DIRECTORY, PathLike, expand_path, write_atomically


def find_weights(name: str, weights: PathLike = "paper") -> Path:
    """Resolve the name of shipped weights, or a path.

    Parameters
    ----------
    name : str
        Network name, such as "cm-bcnn".
    weights : str or path-like
        Variant of the shipped weights, such as "paper", or a file.

    Returns
    -------
    Path
        An existing file.
    """
    shipped = {
        path.suffixes[0][1:]: path for path in sorted(WEIGHTS_DIRECTORY.glob(f"{name}.*.npz"))
    }
    path = shipped.get(str(weights), expand_path(weights))
    if not path.is_file():
        raise ValueError(f"weights for {name} are {', '.join(shipped)} or a file; got {weights!r}")
    return path


@lru_cache(4)
def _load_by_digest(load: Callable[..., Any], arguments: tuple[Any, ...], digest: str) -> Any:
    """Call `load`; `digest` invalidates the cache entry when the file changes."""
    return load(*arguments)


def load_cached(load: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    """Load a network, or reuse the one that was loaded from the same file contents.

    Parameters
    ----------
    load : callable
        Function that loads the network.
    *arguments
        Hashable arguments of `load`; the last is the `Path` of the weights.

    Returns
    -------
    network : object
        The result of `load(*arguments)`.
    digest : str
        SHA-256 of the file.
    """
    digest = hashlib.sha256(arguments[-1].read_bytes()).hexdigest()
    return _load_by_digest(load, arguments, digest), digest


def write_weights(path: PathLike, arrays: dict[str, Any], record: dict[str, Any]) -> None:
    """Write weights atomically.

    Parameters
    ----------
    path : path-like
        Output .npz file.
    arrays : dict of str to ndarray
        The weights.
    record : dict
        JSON-serializable provenance; "network" is the network name.
    """
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
    ):
        np.savez(file, record=json.dumps(record), **arrays)


def read_weights(name: str, weights: PathLike) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Read weights without unpickling.

    Parameters
    ----------
    name : str
        Expected network name.
    weights : str or path-like
        Variant of the shipped weights, or a file.

    Returns
    -------
    arrays : dict of str to ndarray
        The weights.
    record : dict
        Their provenance.
    """
    path = find_weights(name, weights)
    try:
        with np.load(path) as stored:
            arrays = dict(stored)
        record = json.loads(str(arrays.pop("record")))
        stored_name = record["network"]
    except (ValueError, KeyError, TypeError, EOFError, BadZipFile) as error:
        raise ValueError(f"{path} is not a network saved as chapters 3, 4 and 10 do") from error
    if stored_name != name:
        raise ValueError(f"{path} holds a {stored_name}, not a {name}")
    return arrays, record
