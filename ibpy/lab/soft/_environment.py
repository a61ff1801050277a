"""The variables that put a program on a fabric, and taking them away again."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ibpy.lab.soft._native import LIBRARY

VARIABLE = "IBPY_SOFT_FABRIC"

_LINK = "libibverbs.so.1"
_SEPARATOR = re.compile("[: ]")
_ASAN_OPTION = "verify_asan_link_order=0"  # or it refuses to start behind a preloaded library


def environment_for(directory: Path) -> dict[str, str]:
    """The library comes first in LD_PRELOAD, and passes on the calls that are not for it."""
    with suppress(FileExistsError):
        (directory / _LINK).symlink_to(LIBRARY)
    before = without_fabric(os.environ)
    # LD_PRELOAD cannot quote. The link is second best, because it goes when the fabric does.
    library = directory / _LINK if _SEPARATOR.search(str(LIBRARY)) else LIBRARY
    first = {"LD_LIBRARY_PATH": directory, "LD_PRELOAD": library, "ASAN_OPTIONS": _ASAN_OPTION}
    return {VARIABLE: str(directory), "IBPY_DEVICE": "soft0"} | {
        name: f"{value}:{before[name]}" if before.get(name) else str(value)
        for name, value in first.items()
    }


def without_fabric(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy in which programs find the machine's own devices. IBPY_DEVICE is left as it is."""
    result = dict(environment)
    directory = result.pop(VARIABLE, None)
    added = {str(LIBRARY), _ASAN_OPTION}
    if directory:
        added |= {directory, f"{directory}/{_LINK}"}
    for name in {"LD_LIBRARY_PATH", "LD_PRELOAD", "ASAN_OPTIONS"} & result.keys():
        if kept := [entry for entry in result.pop(name).split(":") if entry not in added]:
            result[name] = ":".join(kept)
    return result
