"""Builds the native parts. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

from setuptools import Extension, setup

# A newer compiler's new warning should stop our CI, not a user's install.
WARNINGS = ["-Wall", "-Wextra"] + (["-Werror"] if os.environ.get("IBPY_WERROR") else [])
MODULES = {"ring": "ibpy.verbs._ring", "packet": "ibpy.ipoib._packet"}


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path("native").glob(pattern))


def python_extension(folder: str, module: str) -> Extension:
    return Extension(
        module,
        sources=files(f"{folder}/*.c"),
        depends=files(f"{folder}/*.h") + files("ring/api.h"),
        include_dirs=["native"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        extra_compile_args=["-std=gnu11", "-O3", "-fvisibility=hidden", *WARNINGS],
    )


setup(
    ext_modules=[python_extension(*item) for item in MODULES.items() if files(f"{item[0]}/*.c")],
    cffi_modules=["native/shim/build.py:ffi"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
