import runpy

import pytest

KERNEL = """
from pivuq_lib.core.compilation import compile_kernel

@compile_kernel({signature!r}, nogil=True)
def add_one(value):
    return value + 1
"""


@pytest.mark.parametrize("signature", ["i8(i8)", None])
@pytest.mark.parametrize("is_writable", [True, False])
def test_kernel_is_cached_only_where_writable(signature, is_writable, tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (tmp_path / "kernel.py").write_text(KERNEL.format(signature=signature))
    if not is_writable:
        # A file where a directory is expected stops root too, which permissions do not.
        (tmp_path / "__pycache__").touch()
        for name in ("HOME", "XDG_CACHE_HOME"):
            monkeypatch.setenv(name, str(tmp_path / "__pycache__"))
    assert runpy.run_path(str(tmp_path / "kernel.py"), run_name=__name__)["add_one"](2) == 3
    assert any(tmp_path.rglob("*.nbi")) == is_writable
