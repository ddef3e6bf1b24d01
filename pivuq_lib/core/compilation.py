"""Compile Numba kernels, with a disk cache where one is writable."""

from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(signature: Any = None, **options: Any) -> Callable[[Callable], Any]:
    """Create a decorator that is `numba.njit`, cached on disk if possible.

    Numba raises an error for `cache=True` if neither the installation nor the user's cache
    directory is writable. The kernel is then compiled in memory, once for each process.

    Parameters
    ----------
    signature : str or list of str, optional
        Numba signatures to compile at once. The default compiles on the first call.
    **options
        Options of `numba.njit`. The option `cache` is ignored.

    Returns
    -------
    callable
        A decorator that returns the compiled function.
    """
    options.pop("cache", None)

    def compile_function(function: Callable) -> Any:
        try:
            return numba.njit(signature, cache=True, **options)(function)
        except (RuntimeError, OSError):
            return numba.njit(signature, **options)(function)

    return compile_function
