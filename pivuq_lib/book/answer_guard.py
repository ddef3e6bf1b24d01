"""Keep a solution cell from overwriting the answer that a reader assigned in a cell above it."""

from functools import cache
from typing import Any

# The prefix of the book's own cell IDs. A cell that a reader inserts has a random ID.
BOOK_CELL_PREFIX = "cell-"


@cache
def install_answer_guard(shell: Any) -> None:
    """Restore a reader's variables after each cell tagged "solution" that reassigns them.

    It needs a front end that sends each cell's ID and tags, as JupyterLab does.

    Parameters
    ----------
    shell : IPython.core.interactiveshell.InteractiveShell
        The kernel's shell. A second call with the same shell does nothing.
    """
    namespace, reader_names = shell.user_ns, set[str]()
    previous_values: dict[str, Any] = {}

    def record_values(_: Any) -> None:
        previous_values.update(namespace)

    def restore_answers(result: Any) -> None:
        if previous_values and result and result.info.cell_id:
            assigned_names = {
                name
                for name, value in namespace.items()
                if not name.startswith("_") and value is not previous_values.get(name, object())
            }
            if "solution" in result.info.cell_meta.get("tags", []):
                for name in sorted(assigned_names & reader_names & previous_values.keys()):
                    namespace[name] = previous_values[name]
                    print(f"Kept your value of {name} for the check.")
            elif result.info.cell_id.startswith(BOOK_CELL_PREFIX):
                reader_names.difference_update(assigned_names)
            else:
                reader_names.update(assigned_names)
        previous_values.clear()

    shell.events.register("pre_run_cell", record_values)
    shell.events.register("post_run_cell", restore_answers)
