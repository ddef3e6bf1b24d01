import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from pivuq_lib.book.answer_guard import install_answer_guard

BOOK = {"cell_id": "cell-1", "cell_meta": {}}
SOLUTION = {"cell_id": "cell-2", "cell_meta": {"tags": ["solution"]}}
READER = {"cell_id": "7f3a", "cell_meta": {}}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([READER, SOLUTION], 0),
        ([READER, SOLUTION, SOLUTION], 0),
        ([READER, SOLUTION, READER, SOLUTION], 2),
        ([SOLUTION, READER], 1),
        ([SOLUTION, SOLUTION], 1),
        ([BOOK, SOLUTION], 1),
        ([READER, BOOK, SOLUTION], 2),
        ([{}, {}], 1),
    ],
)
def test_solution_overwrites_every_value_but_the_readers(cells, expected, tmp_path, monkeypatch):
    # A shell replaces the main module.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell(config=config, ipython_dir=str(tmp_path))
    install_answer_guard(shell)
    for index, cell in enumerate(cells):
        shell.run_cell(f"answer = {index}", **cell)
    assert shell.user_ns["answer"] == expected
