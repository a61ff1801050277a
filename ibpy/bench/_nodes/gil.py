"""Times the engine's waits for the GIL, through native/gil, which a node is started with."""

import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ibpy.completion._internal import EngineThread

_LIBRARY = Path(__file__).parents[1] / "libibpy-gil.so"


@contextmanager
def preloading() -> Iterator[tuple[int, dict[str, str]]]:
    """A descriptor and an environment to start a node with. LD_PRELOAD cannot quote a path."""
    with _LIBRARY.open("rb") as library:
        preload = f"{os.environ.get('LD_PRELOAD', '')}:/proc/self/fd/{library.fileno()}"
        yield library.fileno(), os.environ | {"LD_PRELOAD": preload}


def keep_from_children() -> None:
    os.environ["LD_PRELOAD"] = os.environ.get("LD_PRELOAD", "").rpartition(":")[0]


def start_timing() -> None:
    if timer := _timer():
        engine = [t.ident or 0 for t in threading.enumerate() if isinstance(t, EngineThread)]
        timer.ibpy_gil_watch((ctypes.c_ulong * len(engine))(*engine), ctypes.c_size_t(len(engine)))


def seconds_waited() -> float | None:
    """By all of the engine's threads together. None if this Python takes no preloaded library."""
    return timer.ibpy_gil_waited_ns() / 1e9 if (timer := _timer()) else None


@cache
def _timer() -> ctypes.PyDLL | None:
    process = ctypes.PyDLL(None)  # its calls keep the GIL
    if not hasattr(process, "ibpy_gil_waited_ns"):
        return None
    process.ibpy_gil_waited_ns.restype = ctypes.c_uint64
    return process
