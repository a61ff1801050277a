"""Loads a library of rdma-core at run time, into the function table that the shim declares."""

from __future__ import annotations

import errno
import os
from typing import Any

from ibpy._errors import NotSupported
from ibpy.verbs._shim import ffi, lib


class Library:
    """The functions of one shared library, as attributes.

    Raises:
        NotSupported: the library cannot be loaded, or (on use) it lacks a function.
    """

    def __init__(self, file: str, table: str, *, package: str) -> None:
        """`table` names a `struct ibpy_*` of the shim, and `package` what to install."""
        self._file = file
        handle = lib.dlopen(os.fsencode(file), lib.RTLD_NOW | lib.RTLD_LOCAL)
        if not handle:
            reason = lib.dlerror()
            detail = os.fsdecode(ffi.string(reason)) if reason else file
            raise NotSupported(errno.ELIBACC, f"cannot load {detail}; install {package}")
        for name, field in ffi.typeof(f"struct {table}").fields:
            if address := lib.dlsym(handle, name.encode()):
                setattr(self, name, ffi.cast(field.type, address))

    def has(self, function: str) -> bool:
        return function in vars(self)

    def __getattr__(self, function: str) -> Any:
        if function.startswith("__"):
            raise AttributeError(function)
        raise NotSupported(
            errno.EOPNOTSUPP, f"{self._file} has no {function}; install a newer rdma-core"
        )
