from pathlib import Path

import jupytext
import numpy as np
import papermill
import pytest

import pivuq_lib as piv

SOURCE_PATH = Path(__file__).parents[2] / "notebooks" / "00_measure_a_flow.py"


def test_chapter_0_accepts_arrays_as_mask_and_background(write_frames, tmp_path):
    directory = write_frames(["a.png", "b.png"])
    notebook = jupytext.read(SOURCE_PATH)
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "", "language": "python"}
    # Stop after saving; the later cells use only the sample.
    cell_count = next(n for n, cell in enumerate(notebook.cells) if "## A failure" in cell.source)
    del notebook.cells[cell_count:]
    # Papermill passes an array as nested lists; a reader who edits the cell passes it as it is.
    notebook.cells[1].source += "\nimport numpy\nbackground = numpy.zeros((96, 96))"
    jupytext.write(notebook, tmp_path / "input.ipynb")
    parameters = {
        "frame_a": str(directory / "a.png"),
        "frame_b": str(directory / "b.png"),
        "mask": (np.indices((96, 96))[0] < 48).tolist(),
        "output": "field.nc",
    }
    papermill.execute_notebook(
        tmp_path / "input.ipynb", None, parameters, cwd=tmp_path, progress_bar=False
    )
    field = piv.load(tmp_path / "field.nc")
    assert not field.valid.sel(y=slice(0, 47)).any()
    assert field.u.median() == pytest.approx(1, abs=0.03)
