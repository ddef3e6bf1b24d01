"""The experimental sample images that the OpenPIV package installs."""

from importlib.util import find_spec
from pathlib import Path


def get_openpiv_sample(name: str) -> Path:
    """Locate one of OpenPIV's samples.

    Parameters
    ----------
    name : str
        Path relative to OpenPIV's `data` directory, such as "test1/exp1_001_a.bmp".

    Returns
    -------
    Path
        The file or directory.
    """
    package = find_spec("openpiv")
    if package is None or package.origin is None:
        raise ImportError("the sample images come with OpenPIV: pip install openpiv")
    return Path(package.origin).parent / "data" / name
