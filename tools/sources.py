"""Read the notebooks' .py sources, from which the book and the course are both built."""

from pathlib import Path

import jupytext
import nbformat

from pivuq_lib.book.answer_guard import BOOK_CELL_PREFIX

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def read_source(source: Path) -> nbformat.NotebookNode:
    """Read a percent-format script as an unexecuted notebook with reproducible cell IDs.

    Parameters
    ----------
    source : Path
        The .py file.

    Returns
    -------
    nbformat.NotebookNode
        The notebook.
    """
    notebook = jupytext.read(source)
    notebook.metadata = {"kernelspec": KERNEL, "language_info": {"name": "python"}}
    for index, cell in enumerate(notebook.cells):
        cell.id = f"{BOOK_CELL_PREFIX}{index}"
    return notebook
