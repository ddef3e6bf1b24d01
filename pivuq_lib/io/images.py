"""Read frames and frame pairs from files and arrays."""

import importlib
import itertools
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pivuq_lib.core.arguments import format_shape, validate_integer
from pivuq_lib.core.files import PathLike, expand_path
from pivuq_lib.io.frame_formats.recording import Recording, validate_frame_shape
from pivuq_lib.io.storage import wrap_read_errors

# The module in `frame_formats` that opens each suffix. It is imported on first use.
FORMATS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".pgm", ".webp", ".jp2"), "pillow"),
    **dict.fromkeys((".tif", ".tiff", ".btf", ".tf8"), "tiff"),
    **dict.fromkeys((".mp4", ".avi", ".mov", ".mkv"), "video"),
    **dict.fromkeys((".mraw", ".cih", ".cihx"), "mraw"),
    ".cine": "cine",
    ".b16": "b16",
    ".im7": "davis",
}
# The suffixes that a directory is searched for. A Photron header only accompanies its frames.
IMAGE_SUFFIXES = FORMATS.keys() - {".cih", ".cihx"}
MIN_FRAME_SIDE = 32
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class Page(NamedTuple):
    """One frame of a file: its index, and its address in the `Recording`."""

    path: Path
    number: int
    address: Any


Source = np.ndarray | PathLike | Page


def convert_to_gray(pixels: np.ndarray) -> np.ndarray:
    """Convert pixels to floating-point luma, ignoring alpha.

    Parameters
    ----------
    pixels : ndarray, shape (y, x) or (y, x, channel)
        Gray, gray and alpha, RGB or RGBA values. Masked elements become NaN.

    Returns
    -------
    ndarray, shape (y, x)
        Gray levels: float32 if that represents the input type exactly, and otherwise float64.
    """
    if pixels.ndim == 3 and (
        pixels.shape[2] < 3 or all(np.array_equal(pixels[..., 0], pixels[..., n]) for n in (1, 2))
    ):
        pixels = pixels[..., 0]
    dtype = np.float32 if np.can_cast(pixels.dtype, np.float32) else np.float64
    levels = np.asarray(np.ma.filled(pixels.astype(dtype, order="C", copy=False), np.nan))
    return levels if levels.ndim == 2 else levels[..., :3] @ _LUMA_WEIGHTS


class Reader(ExitStack):
    """A context manager that reads frames, and keeps the last file open and its last frame."""

    _file: tuple[Path, Recording] | None = None
    _frame: tuple[Any, np.ndarray] | None = None

    def _open(self, path: Path) -> Recording:
        """Return the recording at `path`, closing any other."""
        if self._file is None or self._file[0] != path:
            self.close()
            self._file = None
            if not path.is_file():
                raise FileNotFoundError(
                    f"{path} is {'a directory' if path.is_dir() else 'missing'}"
                )
            module_name = "pivuq_lib.io.frame_formats." + FORMATS.get(path.suffix.lower(), "pillow")
            self._file = path, importlib.import_module(module_name).open_recording(path, self)
        return self._file[1]

    def list_pages(self, path: PathLike, start: int = 0, stop: int | None = None) -> list[Page]:
        """List the frames of a file.

        Parameters
        ----------
        path : path-like
            The file.
        start, stop : int, optional
            Range of frame indices; by default all.

        Returns
        -------
        list of Page
            At least one frame.
        """
        path = expand_path(path)
        with wrap_read_errors(path):
            addresses = self._open(path).list_addresses()
            addresses = (
                addresses[start:stop]
                if isinstance(addresses, range)
                else itertools.islice(addresses, start, stop)
            )
            if pages := [Page(path, *item) for item in enumerate(addresses, start)]:
                return pages
            raise ValueError(f"it has no frame with index {start}")

    def read_timeline(self, path: Path) -> tuple[np.ndarray, float] | None:
        """Read the frame times of a file of two or more frames.

        Parameters
        ----------
        path : Path
            The file.

        Returns
        -------
        tuple or None
            As `Recording.read_timeline`; None if the format has no time axis.
        """
        with wrap_read_errors(path):
            return self._open(path).read_timeline()

    def _expect_pages(self, path: PathLike, count: int, advice: str) -> list[Page]:
        """List the frames of a file that must hold exactly `count`."""
        if len(pages := self.list_pages(path, stop=3)) != count:
            actual = f"{len(pages)}: {advice}" if len(pages) < 3 else "more: analyze it as a series"
            raise ValueError(f"expected {count} frame(s) in {path}; got {actual}")
        return pages

    def read_pixels(self, source: Source) -> np.ndarray:
        """Read a frame with its own data type and channels.

        Parameters
        ----------
        source : path-like, ndarray or Page
            A file must hold exactly one frame.

        Returns
        -------
        ndarray, shape (y, x) or (y, x, channel)
            Real numbers.
        """
        if isinstance(source, str | os.PathLike):
            (source,) = self._expect_pages(
                source, 1, "give a double-frame file without a second file"
            )
        if isinstance(source, Page):
            with wrap_read_errors(source.path):
                return self.read_pixels(self._open(source.path).decode(source.address))
        pixels = np.asanyarray(source)
        if pixels.dtype.kind not in "biuf":
            raise ValueError(
                f"a frame must be a path or an array of real numbers; got {pixels.dtype}"
            )
        validate_frame_shape(pixels.shape)
        return pixels

    def read_frame(self, source: Source) -> np.ndarray:
        """Read a frame as gray levels. The last is cached, since consecutive pairs share it.

        Parameters
        ----------
        source : path-like, ndarray or Page
            A file must hold exactly one frame.

        Returns
        -------
        ndarray, shape (y, x)
            Floating-point gray levels.
        """
        key = source if isinstance(source, str | os.PathLike | Page) else object()
        if self._frame is None or self._frame[0] != key:
            self._frame = key, convert_to_gray(self.read_pixels(source))
        return self._frame[1]

    def read_pair(
        self, a: Source, b: Source | None, stacked: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Read two frames of equal size.

        Parameters
        ----------
        a, b : path-like, ndarray or Page
            The two exposures; `b` is None if `a` holds both.
        stacked : bool
            Whether `a` has the first exposure above the second.

        Returns
        -------
        tuple of two ndarray, shape (y, x)
            Floating-point gray levels.
        """
        advice = "give a second frame, or declare the exposures stacked (--stacked)"
        if stacked and b is not None:
            raise ValueError("a stacked image holds both exposures, so b must be omitted")
        if b is None and not stacked:
            if not isinstance(a, str | os.PathLike):
                raise ValueError(f"one array is not a pair; {advice}")
            a, b = self._expect_pages(a, 2, advice)
        first = self.read_frame(a)
        first, second = np.array_split(first, 2) if b is None else (first, self.read_frame(b))
        if first.shape != second.shape:
            raise ValueError(
                f"the frames differ in size: {format_shape(first.shape)} and "
                f"{format_shape(second.shape)}"
                + ("; a stacked image needs an even height" if stacked else "")
            )
        if min(first.shape) < MIN_FRAME_SIDE:
            raise ValueError(
                f"frames must be at least {MIN_FRAME_SIDE} x {MIN_FRAME_SIDE} px; "
                f"got {format_shape(first.shape)}"
            )
        return first, second


def read_frame(source: Source, index: int = 0) -> np.ndarray:
    """Read one frame as gray levels.

    Parameters
    ----------
    source : path-like or ndarray
        A file in any input format, or an array of shape (y, x) or (y, x, channel).
    index : int, optional
        Which frame of a file to read, counted from 0.

    Returns
    -------
    ndarray, shape (y, x)
        Floating-point gray levels on the scale of the source.

    Raises
    ------
    ValueError
        If the file is damaged, exceeds the size limit or has no frame `index`.
    OSError
        If the file is missing or inaccessible.
    ImportError
        If the format needs an extra that is not installed.

    Examples
    --------
    >>> import numpy as np
    >>> import pivuq_lib as piv
    >>> piv.read_frame(np.full((2, 3, 3), 7, np.uint8))
    array([[7., 7., 7.],
           [7., 7., 7.]], dtype=float32)
    """
    validate_integer("index", index, 0, 0 if isinstance(source, np.ndarray) else 2**31, "")
    with Reader() as reader:
        if isinstance(source, str | os.PathLike):
            (source,) = reader.list_pages(source, index, index + 1)
        return reader.read_frame(source)


def read_pair(
    a: Source, b: Source | None = None, stacked: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Read the two frames that `analyze` would measure.

    Parameters
    ----------
    a, b : path-like or ndarray
        The two exposures. Omit `b` if `a` is a double-frame file or a stacked image.
    stacked : bool, optional
        Whether `a` has the first exposure above the second.

    Returns
    -------
    tuple of two ndarray, shape (y, x)
        Floating-point gray levels on the scale of the source.

    Raises
    ------
    ValueError
        If the sources are not two readable frames of equal size, at least 32 x 32 px.
    OSError
        If a file is missing or inaccessible.
    ImportError
        If the format needs an extra that is not installed.

    Examples
    --------
    >>> import numpy as np
    >>> import pivuq_lib as piv
    >>> first, second = piv.read_pair(np.zeros((80, 64)), stacked=True)
    >>> first.shape
    (40, 64)
    """
    with Reader() as reader:
        return reader.read_pair(a, b, stacked)
