"""NetCDF-4, written so that a full disk raises an error instead of crashing HDF5."""

from io import FileIO
from pathlib import Path
from typing import Any

import dask
import numpy as np
import xarray as xr

MAX_METADATA_BYTES = 2**16


class _DeferredErrorFile(FileIO):
    """A file that keeps write errors from HDF5, which crashes on closing after a failed write."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self.error: OSError | None = None
        # HDF5 reads its metadata back, and crashes unless it finds what it wrote.
        self.unwritten: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        offset = self.tell()
        remaining = view = memoryview(data).cast("B")
        try:
            while remaining and not self.error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.error = error
        if self.error:
            self.unwritten.append((offset, bytes(view[:MAX_METADATA_BYTES])))
        return len(view)

    def readinto(self, buffer: Any) -> int:
        offset, target = self.tell(), np.frombuffer(buffer, np.uint8)
        target[super().readinto(buffer) :] = 0
        for start, data in self.unwritten:
            part = np.frombuffer(data, np.uint8)[max(offset - start, 0) :]
            overlap = target[max(start - offset, 0) :][: part.size]
            overlap[:] = part[: overlap.size]
        return target.size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0


def write_netcdf(result: xr.Dataset, path: Path) -> None:
    """Write a result whole; a lazy one is written chunk by chunk.

    Parameters
    ----------
    result : xarray.Dataset
        Any result.
    path : Path
        The output file.
    """
    # The workers of a cluster could not share the open file.
    with _DeferredErrorFile(path) as file, dask.config.set(scheduler="threads"):
        try:
            result.to_netcdf(file, engine="h5netcdf")
        finally:
            if file.error:
                raise file.error
