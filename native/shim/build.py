"""Builds `ibpy.verbs._shim` from the declarations in this folder.

Each `*.h` here is cffi syntax. Its `#include` lines name the real headers, against which the
compiler lays out the structures and constants. A `struct ibpy_*` is the function table of one
library, filled with dlsym on first use, so nothing links against rdma-core. The compiler checks
each entry of a table against the real prototype. `inline.c` wraps what has no symbol.
"""

import os
import re
from pathlib import Path

from cffi import FFI

HERE = Path("native/shim")
INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)
TABLE = re.compile(r"^struct (ibpy_\w+) \{.*?^\};", re.MULTILINE | re.DOTALL)


def checked_table(table: re.Match[str]) -> str:
    checks = (
        f"_Static_assert(__builtin_types_compatible_p(__typeof__(&{name}), "
        f'__typeof__(((struct {table[1]} *)0)->{name})), "{name} differs from its header");'
        for name in re.findall(r"\(\*(\w+)\)", table[0])
    )
    return "\n".join([table[0], *checks])


# The others build on the types of verbs.h.
headers = sorted(HERE.glob("*.h"), key=lambda path: (not path.name.startswith("verbs"), path.name))
declarations = "\n".join(path.read_text() for path in headers)
source = [
    *INCLUDE.findall(declarations),
    *map(checked_table, TABLE.finditer(declarations)),
    *(path.read_text() for path in sorted(HERE.glob("*.c"))),
]

ffi = FFI()
ffi.cdef(INCLUDE.sub("", declarations))
ffi.set_source(
    "ibpy.verbs._shim",
    "\n".join(source),
    libraries=["dl"],
    py_limited_api=True,
    extra_compile_args=["-O1", "-Wall", "-Wextra"] + ["-Werror"] * ("IBPY_WERROR" in os.environ),
)
