"""Builds the native parts. Everything else about the package is in pyproject.toml."""

import os
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# A newer compiler's new warning should stop our CI, not a user's install.
WARNINGS = ["-Wall", "-Wextra"] + (["-Werror"] if os.environ.get("IBPY_WERROR") else [])
FLAGS = ["-std=gnu11", "-O3", "-flto", "-fvisibility=hidden", *WARNINGS]
MODULES = {"ring": "ibpy.verbs._ring", "packet": "ibpy.ipoib._packet", "load": "ibpy.bench._load"}
SOFT_DEVICE, GIL_TIMER = "libibpy-soft", "libibpy-gil"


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
        extra_compile_args=[*FLAGS, "-fno-plt"],
        extra_link_args=["-flto=auto"],
    )


def soft_device() -> Extension:
    """A plain shared library that can be preloaded in place of libibverbs, or loaded beside it."""
    return Extension(
        f"ibpy.verbs.{SOFT_DEVICE}",
        sources=files("soft/**/*.c"),
        depends=files("soft/**/*.h") + files("soft/*.map"),
        libraries=["dl"],
        extra_compile_args=[*FLAGS, "-pthread", "-fno-semantic-interposition"],
        extra_link_args=[
            "-pthread",
            "-flto=auto",
            f"-Wl,-soname,{SOFT_DEVICE}.so",
            "-Wl,--version-script=native/soft/libibverbs.map",
            "-Wl,-Bsymbolic",  # its calls to its own verbs must not reach the real library's
            "-Wl,-z,nodelete",  # it leaves signal and fork handlers behind
            "-Wl,-z,defs",
        ],
    )


def gil_timer() -> Extension:
    """A plain shared library that the benchmark preloads."""
    return Extension(
        f"ibpy.bench.{GIL_TIMER}",
        sources=files("gil/*.c"),
        libraries=["dl"],
        extra_compile_args=FLAGS,
    )


class BuildExtensions(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        """A plain library is no Python module, so its name has no ABI tag."""
        if fullname.endswith((SOFT_DEVICE, GIL_TIMER)):
            return f"{Path(*fullname.split('.'))}.so"
        return str(super().get_ext_filename(fullname))  # type: ignore[no-untyped-call]


setup(
    ext_modules=[
        *(python_extension(*item) for item in MODULES.items()),
        soft_device(),
        gil_timer(),
    ],
    cmdclass={"build_ext": BuildExtensions},
    cffi_modules=["native/shim/build.py:ffi"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
