"""Execute each chapter's .py source into its .ipynb, without timings or standard error.

Arguments are prefixes of the chapters to run, such as 00 12; the default is all.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import papermill
from sources import NOTEBOOKS, read_source


def _clean_streams(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """Drop standard error, and join standard output that a busy kernel sent in several chunks."""
    cleaned = []
    for output in outputs:
        if output.get("name") == "stdout" and cleaned and cleaned[-1].get("name") == "stdout":
            cleaned[-1].text += output.text
        elif output.get("name") != "stderr":
            cleaned.append(output)
    return cleaned


def refresh_notebook(source: Path) -> None:
    """Execute a chapter in a temporary directory, and write its .ipynb file.

    Parameters
    ----------
    source : Path
        The chapter's .py file.
    """
    notebook = read_source(source)
    with TemporaryDirectory() as working_directory:
        temporary_path = Path(working_directory) / "draft.ipynb"
        nbformat.write(notebook, temporary_path)
        executed = papermill.execute_notebook(
            temporary_path, None, cwd=working_directory, progress_bar=False
        )
    for cell, executed_cell in zip(notebook.cells, executed.cells, strict=True):
        if cell.cell_type == "code":
            cell.execution_count = executed_cell.execution_count
            cell.outputs = _clean_streams(executed_cell.outputs)
            for output in cell.outputs:
                # A slider needs a kernel; its static image is kept.
                output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    nbformat.write(notebook, source.with_suffix(".ipynb"))
    print(f"{source.stem}: {executed.metadata.papermill['duration']:.0f} s")


if __name__ == "__main__":
    for source in sorted(NOTEBOOKS.glob("[0-9]*.py")):
        if source.name.startswith(tuple(sys.argv[1:]) or ""):
            refresh_notebook(source)
