"""Split work into parts, and run those that release the interpreter lock on all cores."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import lru_cache
from itertools import chain, product

import cv2


def get_thread_count() -> int:
    """Get OpenCV's thread count, which respects container limits and `cv2.setNumThreads`.

    Returns
    -------
    int
        The number of threads that a measurement may use; at least 1.
    """
    return max(cv2.getNumThreads(), 1)


@lru_cache(1)
def _get_pool(worker_count: int, process_id: int) -> ThreadPoolExecutor:
    """Get the pool that all maps share. A forked process has no threads, so needs its own."""
    return ThreadPoolExecutor(worker_count, "pivuq")


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], parallel: bool = True
) -> list[Result]:
    """Apply a function to each item, on the calling thread and a shared pool.

    Unlike `ThreadPoolExecutor.map`, calls may be nested: the caller takes items too, and never
    waits for a task that has not started.

    Parameters
    ----------
    function : callable
        Takes one item. It should release the interpreter lock.
    items : iterable
        The arguments.
    parallel : bool, optional
        If false, use only the calling thread, which is faster for small items.

    Returns
    -------
    list
        The results, in the order of `items`.
    """
    items = list(items)
    worker_count = min(get_thread_count(), len(items)) - 1
    if not parallel or worker_count < 1:
        return [function(item) for item in items]
    results, pending = {}, enumerate(items)

    def consume(queue: Iterable[tuple[int, Item]]) -> None:
        for index, item in queue:
            results[index] = function(item)

    first, pool = next(pending), _get_pool(get_thread_count() - 1, os.getpid())
    futures = [pool.submit(consume, pending) for _ in range(worker_count)]
    try:
        consume(chain([first], pending))
    finally:
        started = [future for future in futures if not future.cancel()]
        wait(started)
    for future in started:
        future.result()
    return [results[index] for index in range(len(items))]


def split_range(length: int, size: int) -> list[slice]:
    """Split `range(length)` into consecutive slices.

    Parameters
    ----------
    length : int
        The number of indices.
    size : int
        The length of every slice but the last, which may be shorter.

    Returns
    -------
    list of slice
        The slices, in order.
    """
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def iterate_tiles(
    shape: tuple[int, ...], size: int, halo: int
) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """Iterate over the overlapping tiles of an array.

    Parameters
    ----------
    shape : tuple of int
        The shape of the array.
    size : int
        The side of a tile without its halo, in elements.
    halo : int
        The overlap on each side, in elements.

    Yields
    ------
    tile_index : tuple of slice
        The tile in the array.
    padded_index : tuple of slice
        The tile and its halo in the array.
    inner_index : tuple of slice
        The tile in the padded tile.
    """
    for tile_index in product(*(split_range(length, size) for length in shape)):
        padded_index = tuple(
            slice(max(axis.start - halo, 0), axis.stop + halo) for axis in tile_index
        )
        inner_index = tuple(
            slice(axis.start - padded.start, axis.stop - padded.start)
            for axis, padded in zip(tile_index, padded_index, strict=True)
        )
        yield tile_index, padded_index, inner_index
