from pathlib import Path

import pytest

from pivuq_lib.core.files import expand_path, validate_output_path, write_atomically


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert validate_output_path("~/field.nc", (".nc",)) == tmp_path / "field.nc"
    with write_atomically("~/field.nc") as temporary_path:
        temporary_path.write_text("data")
    assert (tmp_path / "field.nc").read_text() == "data"


def test_tilde_of_unknown_user_is_kept():
    assert expand_path("~backup of a.tif") == Path("~backup of a.tif")


def test_failed_write_keeps_previous_file(tmp_path):
    path = tmp_path / "field.nc"
    path.write_text("previous")
    with (
        pytest.raises(OSError, match=r"cannot write .*field.nc: No space left"),
        write_atomically(path) as temporary_path,
    ):
        temporary_path.write_text("partial")
        raise OSError(28, "full")
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["previous"]
