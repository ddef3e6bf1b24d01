"""The book's one figure style: colors, captions and box diagrams."""

from base64 import b64encode
from io import BytesIO
from itertools import pairwise
from typing import Any

import matplotlib.pyplot as plt
from IPython.display import Markdown, display
from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE = {
    "figure.figsize": (7.5, 3.2),
    "figure.dpi": 100,
    "figure.constrained_layout.use": True,
    "figure.labelsize": 9.5,
    "font.size": 9.5,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.min_exponent": 4,
    # Okabe and Ito's colors, which most color-blind readers can tell apart.
    "axes.prop_cycle": plt.cycler(
        color=["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
    ),
    "image.cmap": "gray",
    "image.interpolation": "nearest",
    "legend.frameon": False,
}
# A method keeps its color throughout the book. A CNN shares its BCNN's, and differs by marker.
_METHODS_BY_COLOR = {
    "C0": ("bayes", "iw-cnn", "iw-bcnn"),
    "C1": ("cm-iw-cnn", "cm-iw-bcnn", "Table V", "image-matching", "bayes, spacing 8"),
    "C2": ("cm-cnn", "cm-bcnn", "paper BCNN"),
    "C3": ("calibrated", "calibrated BCNN", "fine-tuned, double"),
    "C4": ("correlation", "correlation-statistics", "Table V corrected"),
    "C5": ("liteflownet", "dropout"),
    "k": ("openpiv", "OpenPIV", "Table IV"),
    "0.6": ("peak-ratio",),
}
COLORS = {name: color for color, names in _METHODS_BY_COLOR.items() for name in names}


def render_png(figure: Figure) -> bytes:
    """Render a figure and close it.

    Parameters
    ----------
    figure : matplotlib.figure.Figure
        The figure.

    Returns
    -------
    bytes
        A PNG image.
    """
    png = BytesIO()
    figure.savefig(png, format="png", bbox_inches="tight")
    plt.close(figure)
    return png.getvalue()


def display_image(
    png: bytes, caption: str, alt: str, widget_bundle: dict[str, Any] | None = None
) -> None:
    """Display an image above its caption.

    Parameters
    ----------
    png : bytes
        A PNG image.
    caption, alt : str
        The caption, and the alternative text.
    widget_bundle : dict, optional
        MIME bundle of a widget that replaces the image if a kernel is running.
    """
    static_bundle = {"image/png": b64encode(png).decode(), "text/plain": alt}
    display((widget_bundle or {}) | static_bundle, metadata={"image/png": {"alt": alt}}, raw=True)
    if caption:
        display(Markdown(f"*{caption}*"))


def show_figure(caption: str, alt: str) -> None:
    """Display the current figure above its caption.

    Parameters
    ----------
    caption, alt : str
        The caption, and the alternative text.
    """
    display_image(render_png(plt.gcf()), caption, alt)


def draw_diagram(
    boxes: dict[str, tuple[float, float, str, str]], paths: list[str], size: tuple[float, float]
) -> Axes:
    """Draw a diagram of labeled boxes and arrows.

    Parameters
    ----------
    boxes : dict of str to tuple
        Each box's name and (x, y, label, color), with y down.
    paths : list of str
        Space-separated box names to connect in sequence, such as "a b c".
    size : tuple of float
        Figure width and height in inches.

    Returns
    -------
    matplotlib.axes.Axes
        The diagram's axes.
    """
    ax = plt.subplots(figsize=size)[1]
    labels = {}
    for name, (x, y, label, color) in boxes.items():
        box = {"boxstyle": "round,pad=0.5", "color": color, "alpha": 0.25}
        labels[name] = ax.text(x, y, label, ha="center", va="center", bbox=box)
        ax.update_datalim([(x - 0.45, y - 0.45), (x + 0.45, y + 0.45)])
    for path in paths:
        for start, end in pairwise(labels[name] for name in path.split()):
            ends = {"patchA": start.get_bbox_patch(), "patchB": end.get_bbox_patch()}
            arrow = {"arrowstyle": "->", "color": "0.3", **ends}
            ax.annotate("", end.get_position(), start.get_position(), arrowprops=arrow)
    ax.margins(0)
    ax.invert_yaxis()
    ax.set_axis_off()
    return ax
