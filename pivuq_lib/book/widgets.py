"""Sliders for a figure, with a static image wherever there is no kernel."""

from collections.abc import Callable

import ipywidgets
from matplotlib.figure import Figure

from pivuq_lib.book.figures import display_image, render_png


def show_sliders(
    draw: Callable[..., Figure],
    caption: str = "",
    alt: str = "A figure with sliders",
    **slider_ranges: tuple[float, float, float, float],
) -> ipywidgets.VBox:
    """Display a figure that is redrawn whenever a slider moves.

    Parameters
    ----------
    draw : callable
        Maps the sliders' values, as keyword arguments, to a figure.
    caption, alt : str
        The caption, and the alternative text.
    **slider_ranges : tuple of float
        Each slider's initial value, minimum, maximum and step.

    Returns
    -------
    ipywidgets.VBox
        The sliders, followed by the image.
    """
    sliders = {
        name: ipywidgets.FloatSlider(
            start, min=minimum, max=maximum, step=step, description=name.replace("_", " "),
            continuous_update=False, readout_format=".3g", style={"description_width": "8em"},
        )
        for name, (start, minimum, maximum, step) in slider_ranges.items()
    }  # fmt: skip
    image = ipywidgets.Image(format="png", layout={"max_width": "100%"})

    def redraw(_: object = None) -> None:
        image.value = render_png(draw(**{name: slider.value for name, slider in sliders.items()}))

    redraw()
    for slider in sliders.values():
        slider.observe(redraw, "value")
    panel = ipywidgets.VBox([*sliders.values(), image])
    display_image(image.value, caption, alt, panel._repr_mimebundle_())
    return panel
