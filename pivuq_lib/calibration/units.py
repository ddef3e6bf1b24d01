"""Convert the units of other programs to m and s, or to px and frames."""

from collections.abc import Mapping, Sequence
from typing import Any

from pivuq_lib.calibration.field import UNKNOWN_UNIT, Calibration

METERS_PER_UNIT = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "\u00b5m": 1e-6, "\u03bcm": 1e-6}
_SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3}
_PIXEL_UNITS = ("px", "pix", "pixel", "pixels")
_FRAME_UNITS = ("", "frame", "deltat")


def resolve_units(
    units: Sequence[str], stored: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[Calibration, float, float]:
    """Find the calibration of imported vectors, and the factors that convert them to its units.

    Parameters
    ----------
    units : sequence of str
        The units of position and velocity, such as ("mm", "m/s").
    stored : mapping
        Fields of `Calibration` that the file states. Its `scale` and `dt` convert nothing.
    overrides : mapping
        Fields of `Calibration` from the caller. Its `scale` and `dt` convert px and frames.

    Returns
    -------
    calibration : Calibration
        The units and axes of the converted vectors.
    position_factor, velocity_factor : float
        Multipliers of the file's values.
    """
    length, _, velocity = " ".join(units).lower().partition(" ")
    displacement, _, time = velocity.partition("/")
    is_applied = {"scale": length not in _PIXEL_UNITS, "dt": time not in _FRAME_UNITS}
    applied = {name: value for name, value in stored.items() if is_applied.get(name, True)}
    calibration = Calibration(0, 0)._replace(**applied | dict(overrides))
    if length == UNKNOWN_UNIT:
        return calibration._replace(scale=None, dt=None, units=(UNKNOWN_UNIT,) * 2), 1, 1
    lengths = dict.fromkeys(_PIXEL_UNITS, calibration.scale or 1) | METERS_PER_UNIT
    times = dict.fromkeys(_FRAME_UNITS, calibration.dt or 1) | _SECONDS_PER_UNIT
    if not ({length, displacement} <= lengths.keys() and time in times):
        raise ValueError(f"expected units such as ('mm', 'm/s') or ('px', 'px/frame'); got {units}")
    if is_applied["scale"] == (displacement in _PIXEL_UNITS) and not calibration.scale:
        raise ValueError(f"the units {units} mix pixels and lengths; pass scale")
    base_units = "m" if is_applied["scale"] else "px", "s" if is_applied["dt"] else "frame"
    return (
        calibration._replace(units=base_units),
        lengths[length],
        lengths[displacement] / times[time],
    )
