"""Controls that upload an image pair, and analyze it again whenever an option changes."""

from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from natsort import natsorted

import pivuq_lib as piv
from pivuq_lib.book.figures import display_image, render_png


def _render_field(field: xr.Dataset, frame: np.ndarray) -> bytes:
    """Render a field's vectors, sigma and status as one PNG image."""
    axes = plt.subplot_mosaic("vv;ms", figsize=(7.5, 7), height_ratios=(3, 2))[1]
    piv.plot_vectors(field, frame, axes["v"])
    axes["v"].set_title(f"{float(field.valid.mean()):.0%} of vectors are valid")
    piv.plot_map(field, "sigma", axes["m"])
    piv.plot_map(field, "status", axes["s"]).set(ylabel="", yticklabels=[])
    return render_png(plt.gcf())


class PairExplorer:
    """Upload controls and sliders for the options of `piv.analyze`, above its result.

    Parameters
    ----------
    a, b : ndarray, shape (y, x)
        The pair to analyze until another is uploaded.
    field : xarray.Dataset
        The result of `piv.analyze(a, b, **options)`, which is displayed first.
    **options
        Initial options of `piv.analyze`. Those that have no control stay fixed.

    Attributes
    ----------
    field : xarray.Dataset or None
        The displayed result; None while the input or an option is invalid.
    controls : dict of str to ipywidgets.Widget
        The controls, by name.
    """

    def __init__(self, a: np.ndarray, b: np.ndarray, field: xr.Dataset, **options: Any) -> None:
        self.field: xr.Dataset | None = field
        self._frames: list[Any] = [a, b]
        self._roi_shape: tuple[int, ...] | None = None
        self._options = options
        self._upload_directory, self._is_updating = TemporaryDirectory(), False
        method, spacing = options.get("method", "bayes"), options.get("spacing") or 0
        spacings = sorted({0, 4, 8, 16, 32, spacing})
        slider = {"continuous_update": False, "layout": {"width": "26em", "max_width": "95%"}}
        uploads = {
            name: ipywidgets.FileUpload(description=name.title(), multiple=name == "frames")
            for name in ("frames", "mask", "background")
        }
        self.controls = uploads | {
            "method": ipywidgets.Dropdown(
                options=sorted({"bayes", "correlation", method}), value=method, description="method"
            ),
            "spacing": ipywidgets.SelectionSlider(
                options=[(f"{n} px" if n else "default", n) for n in spacings],
                value=spacing, description="spacing", **slider,
            ),
            "roi_x": ipywidgets.IntRangeSlider(description="roi x (px)", **slider),
            "roi_y": ipywidgets.IntRangeSlider(description="roi y (px)", **slider),
            "invert": ipywidgets.Checkbox(bool(options.get("invert")), description="invert"),
            "stacked": ipywidgets.Checkbox(description="stacked", disabled=True),
        }  # fmt: skip
        self._message = ipywidgets.HTML()
        self._image = ipywidgets.Image(value=_render_field(field, a), layout={"max_width": "100%"})
        self._reset_roi(a.shape, options.get("roi"))
        for name, control in self.controls.items():
            control.observe(lambda _, name=name: self._handle_change(name), "value")
        upload_row = ipywidgets.HBox([*uploads.values()], layout={"flex_flow": "row wrap"})
        others = [control for name, control in self.controls.items() if name not in uploads]
        self._panel = ipywidgets.VBox([upload_row, *others, self._message, self._image])

    def show(self, caption: str, alt: str) -> None:
        """Display the controls, or a static image wherever there is no kernel.

        Parameters
        ----------
        caption, alt : str
            The caption, and the alternative text.
        """
        display_image(self._image.value, caption, alt, self._panel._repr_mimebundle_())

    def _reset_roi(self, shape: tuple[int, ...], roi: Any = None) -> None:
        """Fit the ROI sliders to a frame's shape, and select `roi` or else the whole frame."""
        height, width = shape
        x0, y0, x1, y1 = (0, 0, width, height) if roi is None else roi
        self._roi_shape = shape
        self.controls["roi_x"].max, self.controls["roi_y"].max = width, height
        self.controls["roi_x"].value, self.controls["roi_y"].value = (x0, x1), (y0, y1)

    def _store_upload(self, name: str) -> None:
        """Write a control's files to the upload directory, and make them the current input."""
        directory, paths = Path(self._upload_directory.name, name), []
        directory.mkdir(exist_ok=True)
        for file in natsorted(self.controls[name].value, key=lambda file: file["name"]):
            paths.append(directory / Path(file["name"]).name)
            paths[-1].write_bytes(file["content"])
        if name == "frames":
            # The previous ROI, mask and background describe another scene.
            self._frames, self._roi_shape = paths, None
            self._options |= {"mask": None, "background": None}
            for key in ("mask", "background"):
                self.controls[key].value = ()
            self.controls["stacked"].value = False
            self.controls["stacked"].disabled = len(paths) > 1
        else:
            self._options[name] = paths[0]

    def _analyze_pair(self) -> None:
        """Analyze the current input, and update the image and the message."""
        values = {name: control.value for name, control in self.controls.items()}
        if len(self._frames) > 2:
            raise ValueError(f"expected one or two files as frames; got {len(self._frames)}")
        first, second, *_ = *self._frames, None
        a, b = piv.read_pair(first, second, values["stacked"])
        if a.shape != self._roi_shape:
            self._reset_roi(a.shape)
        (x0, x1), (y0, y1) = self.controls["roi_x"].value, self.controls["roi_y"].value
        selected = {
            "method": values["method"],
            "spacing": values["spacing"] or None,
            "roi": (x0, y0, x1, y1),
            "invert": values["invert"],
        }
        self.field = piv.analyze(a, b, **self._options | selected)
        self._image.value = _render_field(self.field, a)
        names = " → ".join(frame.name for frame in self._frames if isinstance(frame, Path))
        arguments = ", ".join(f"{name}={value!r}" for name, value in selected.items())
        self._show_message(names, arguments, self.field.attrs.get("note", ""))

    def _show_message(self, *lines: str) -> None:
        """Display lines of plain text, and hide the image if there is no current result."""
        self._message.value = "<br>".join(escape(line) for line in lines if line)
        self._image.layout.display = "none" if self.field is None else None

    def _handle_change(self, name: str) -> None:
        """Update the result after a reader's change, ignoring the changes that this causes."""
        if self._is_updating:
            return
        self._is_updating, self._message.value = True, "Analyzing…"
        try:
            if isinstance(self.controls[name], ipywidgets.FileUpload) and self.controls[name].value:
                self._store_upload(name)
            self._analyze_pair()
        except (ValueError, OSError, ImportError) as error:
            self.field = None
            self._show_message(f"Error: {error}")
        finally:
            self._is_updating = False
