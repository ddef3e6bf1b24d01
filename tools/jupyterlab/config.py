"""JupyterLab's configuration for the book: `jupyter lab --config tools/jupyterlab/config.py`."""

import os
from pathlib import Path

CONFIG_DIRECTORY = Path(__file__).resolve().parent


def remove_widget_views(model, **_):
    """Save each widget as its static image, since its model does not outlive the kernel."""
    if model["type"] == "notebook":
        for cell in model["content"]["cells"]:
            for output in cell.get("outputs", []):
                if "image/png" in output.get("data", {}):
                    output["data"].pop("application/vnd.jupyter.widget-view+json", None)


c = get_config()  # noqa: F821
# The chapters link to ../book, and the students' copies are in ../course.
c.ServerApp.root_dir = str(CONFIG_DIRECTORY.parents[1])
c.LabApp.default_url = "/lab/tree/notebooks"
c.LabApp.app_settings_dir = str(CONFIG_DIRECTORY)
# Jupytext would write a reader's edits into the .py sources, from which the course is built.
c.ServerApp.jpserver_extensions = {"jupyterlab_jupytext": False}
c.ContentsManager.pre_save_hook = remove_widget_views
# An upload is one WebSocket message, and the default limit of 10 MiB is less than a typical pair.
c.ServerApp.tornado_settings = {"websocket_max_message_size": 2**29}
# Kernels inherit this. Some chapters import TensorFlow before `Chapter` can set it.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
