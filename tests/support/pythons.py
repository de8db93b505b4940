"""The interpreters that `scripts/setup.d/pythons` installs."""

import sys

from tests.support.needs import CACHE, missing

VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
THIS_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# Besides the running interpreter, only this one has numpy, pandas and the other libraries (but not PyTorch).
VERSION_WITH_LIBRARIES = "3.13"


def need_python(version):
    """The path of a Python of this version that has ipykernel and xxhash."""
    if version == THIS_VERSION:
        return sys.executable
    prefix = CACHE / f"python{version}"
    if not (prefix / "installed").exists():
        missing(f"Python {version}")
    return str(prefix / "bin" / "python")
