"""Make nbval run each chapter in a temporary directory, and then move its sliders."""

import nbformat
import pytest
from nbval.plugin import IPyNbCell, IPyNbFile

ENTER_TEMPORARY_DIRECTORY = """
import os as _os, tempfile as _tempfile
_working_directory = _tempfile.TemporaryDirectory()
_os.chdir(_working_directory.name)
"""
# A chapter keeps its sliders in `panel`.
MOVE_EVERY_SLIDER = """
*sliders, image = panel.children
assert sliders
for slider in sliders:
    for value in (slider.max, slider.min, slider.value):
        previous_image, moved = image.value, value != slider.value
        slider.value = value
        assert not moved or image.value != previous_image, slider.description
"""


def create_cell_item(notebook, name, source):
    """Create an nbval test that fails if `source` raises an error."""
    options = {"skip": False, "check": False, "check_exception": False}
    cell = nbformat.v4.new_code_cell(source)
    return IPyNbCell.from_parent(notebook, name=name, cell_num=-1, cell=cell, options=options)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if isinstance(collector, IPyNbFile) and report.passed:
        # Standard error carries progress bars and machine-specific startup messages.
        collector.skip_compare += ("stderr",)
        if any("show_sliders(" in item.cell.source for item in report.result):
            report.result.append(create_cell_item(collector, "Sliders", MOVE_EVERY_SLIDER))
        report.result.insert(0, create_cell_item(collector, "Setup", ENTER_TEMPORARY_DIRECTORY))
    return report
