"""Validate arguments, and format values for error messages."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


def format_shape(shape: tuple[int, ...]) -> str:
    """Format the size of an image as "width x height px".

    Parameters
    ----------
    shape : tuple of int
        Height and width in pixels.

    Returns
    -------
    str
        The size, for an error message.
    """
    return f"{shape[1]} x {shape[0]} px"


def validate_shape(name: str, image: np.ndarray, frame_shape: tuple[int, ...]) -> np.ndarray:
    """Check that an image has the size of the frames.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    image : ndarray, shape (height, width)
        A mask or a background.
    frame_shape : tuple of int
        Height and width of the frames in pixels.

    Returns
    -------
    ndarray, shape (height, width)
        The same image.
    """
    if image.shape != frame_shape:
        sizes = f"{format_shape(image.shape)}; the frames are {format_shape(frame_shape)}"
        raise ValueError(f"the {name} is {sizes}")
    return image


def validate_positive(name: str, value: Any) -> float | None:
    """Check that an optional argument is a finite number above zero.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : object
        The argument's value.

    Returns
    -------
    float or None
        The value as a float, or None if it is None.
    """
    if value is not None and not (isinstance(value, Real) and 0 < float(value) < np.inf):
        raise ValueError(f"{name} must be a finite number > 0; got {value!r}")
    return None if value is None else float(value)


def validate_integer(name: str, value: Any, minimum: int, maximum: int, unit: str = " px") -> int:
    """Check that an argument is an integer in a closed range.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : object
        The argument's value.
    minimum, maximum : int
        Inclusive bounds.
    unit : str, optional
        Text that follows the bounds in the error message.

    Returns
    -------
    int
        The value as a Python integer.
    """
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and minimum <= value <= maximum):
        bounds = f"from {minimum} to {maximum}{unit}"
        raise ValueError(f"{name} must be an integer {bounds}; got {value!r}")
    return int(value)


def validate_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Check that an argument is one of several strings.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : object
        The argument's value.
    choices : collection of str
        The accepted values.

    Returns
    -------
    str
        The same value.
    """
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return value
