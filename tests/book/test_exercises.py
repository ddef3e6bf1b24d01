import subprocess
import sys
from pathlib import Path

import nbformat
import papermill
import pytest

from pivuq_lib.book.exercises import check_answer

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("answer", "expected", "verdict"),
    [
        (1.02, 1, "Correct."),
        (1.2, 1, "Not yet: that is too high."),
        (-1, 1, "Not yet: that is too low."),
        (float("nan"), 1, "Not yet: that is not it."),
        (..., 1, "Not answered yet."),
        ((1, 2), [1, 2], "Correct."),
        ((2, 1), [1, 2], "Not yet: that is not it."),
        (1, [1, 1], "Not yet: give 2 numbers."),
        ([], 1, "Not yet: give 1 number."),
        (" Shear", "shear", "Correct."),
        ("noise", "shear", "Not yet: that is not it."),
        ("two", 2, "Not yet: the exercise asks for another kind of answer."),
        (4, lambda n: n % 2 == 0, "Correct."),
        (4, lambda field: field.u, "Not yet: the exercise asks for another kind of answer."),
    ],
)
def test_check_answer_prints_verdict(answer, expected, verdict, capsys):
    check_answer(answer, expected)
    assert capsys.readouterr().out.strip() == verdict


def write_course(output_directory):
    subprocess.run(
        [sys.executable, ROOT / "tools" / "write_course.py", output_directory], check=True
    )


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("course")
    write_course(output_directory)
    return output_directory


def find_tagged_cells(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def test_course_replaces_only_solutions(course):
    chapters = sorted((ROOT / "notebooks").glob("*.ipynb"))
    assert [path.name for path in chapters] == sorted(path.name for path in course.iterdir())
    for path in chapters:
        book, student = nbformat.read(path, 4), nbformat.read(course / path.name, 4)
        nbformat.validate(student)
        assert len(student.cells) == len(book.cells)
        assert len(find_tagged_cells(student, "answer")) == len(find_tagged_cells(book, "solution"))
        assert all(" = ...  # " in cell.source for cell in find_tagged_cells(student, "answer"))
        assert not any(cell.get("outputs") for cell in student.cells)


def test_check_cells_use_no_names_from_solutions(course):
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", course]
    result = subprocess.run(ruff, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_course_does_not_overwrite_answers(tmp_path):
    answered = tmp_path / "01_synthetic_images.ipynb"
    answered.write_text("my answers")
    write_course(tmp_path)
    assert answered.read_text() == "my answers"


def test_course_notebook_runs_with_any_answer(course, tmp_path):
    notebook = nbformat.read(course / "01_synthetic_images.ipynb", 4)
    first, second, _ = find_tagged_cells(notebook, "answer")
    first.source, second.source = "total_light = 0.2513", "retained_fraction = 0.5"
    nbformat.write(notebook, tmp_path / "mine.ipynb")
    executed = papermill.execute_notebook(tmp_path / "mine.ipynb", None, progress_bar=False)
    verdicts = [cell.outputs[0].text.strip() for cell in find_tagged_cells(executed, "check")]
    assert verdicts == ["Correct.", "Not yet: that is too high.", "Not answered yet."]
