"""Write the students' notebooks: the chapters with a blank in place of each solution.

The argument is the output directory. Existing notebooks may contain answers, so they are
not overwritten.
"""

import ast
import sys
from itertools import pairwise
from pathlib import Path

import nbformat
from sources import NOTEBOOKS, read_source


def create_student_notebook(source: Path) -> nbformat.NotebookNode:
    """Read a chapter, and replace each solution by a blank answer.

    Parameters
    ----------
    source : Path
        The chapter's .py file.

    Returns
    -------
    nbformat.NotebookNode
        The notebook, with its check cells collapsed.
    """
    notebook = read_source(source)
    for solution, check in pairwise(notebook.cells):
        if "solution" in solution.metadata.get("tags", []):
            # A check cell ends in check_answer(answer, ...), which names the blank.
            answer = ast.parse(check.source).body[-1].value.args[0].id
            solution.source = f"{answer} = ...  # your answer; then run the folded check below"
            solution.metadata = {"tags": ["answer"]}
            check.source = f"# Check\n{check.source}"
            check.metadata = {"tags": ["check"], "jupyter": {"source_hidden": True}}
    return notebook


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True, exist_ok=True)
    for source in sorted(NOTEBOOKS.glob("[0-9]*.py")):
        target = output_directory / f"{source.stem}.ipynb"
        if target.exists():
            print(f"Kept {target}; remove it to regenerate it.")
        else:
            nbformat.write(create_student_notebook(source), target)
