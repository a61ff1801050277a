"""Compiles on the host what a guest is likely to import, since compiling is slow there."""

import compileall
import sysconfig
from importlib.util import find_spec

_PACKAGES = "ibpy", "cffi", "click", "pyroute2", "rich", "_pytest", "pluggy"
_STANDARD_PACKAGES = (
    "asyncio",
    "collections",
    "ctypes",
    "email",
    "importlib",
    "json",
    "logging",
    "re",
)


def compile_missing() -> None:
    """Files that are up to date or cannot be written are passed over."""
    compileall.compile_dir(sysconfig.get_path("stdlib"), maxlevels=0, quiet=2)
    for name in _PACKAGES + _STANDARD_PACKAGES:
        spec = find_spec(name)
        for folder in (spec and spec.submodule_search_locations) or ():
            compileall.compile_dir(folder, quiet=2)
