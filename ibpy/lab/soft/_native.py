"""The controls of native/soft/control.c, and the structures of native/soft/fabric.h."""

from __future__ import annotations

import ctypes
import errno
import os
from ctypes import (
    POINTER,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

from ibpy.lab._errors import LabError

LIBRARY = Path(__file__).parents[2] / "verbs" / "libibpy-soft.so"

MAX_PORTS = 256
GID_TABLE = 8
PKEY_TABLE = 64
HOST_NAME = 64
EVENT_LOG = 64
SERVICE_LEVELS = 16
PATH_MAX = 4096

_REASONS = {
    errno.EACCES: "it must be a folder of this user's, with mode 0700",
    errno.EPROTO: "it was not made by this version of ibpy; end the programs that use it",
    errno.ENOENT: "there is no fabric there; has its lab ended?",
}


class Trigger(IntEnum):
    SEND = 0
    RECEIVE = 1
    REGISTRATION = 2
    CONNECT = 3
    CONNECT_DELAY = 4


class Impairment(ctypes.Structure):
    _fields_ = (
        ("drop", c_double),
        ("duplicate", c_double),
        ("reorder", c_double),
        ("seed", c_uint64),
        ("delay_us", c_uint32),
        ("serial", c_uint32),
        ("enabled", c_bool),
        ("reliable", c_bool),
    )


class Profile(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 16),
        ("traits", c_uint64),
        ("vendor_id", c_uint32),
        ("vendor_part_id", c_uint32),
        ("max_qp_wr", c_uint32),
        ("max_sge", c_uint32),
        ("max_sge_rd", c_uint32),
        ("max_inline", c_uint32),
        ("max_cqe", c_uint32),
        ("max_srq_wr", c_uint32),
        ("max_srq_sge", c_uint32),
        ("max_message", c_uint32),
        ("lane_speed", c_uint32),
    )


class Settings(ctypes.Structure):
    _fields_ = (
        ("host", c_char * HOST_NAME),
        ("gids", c_uint8 * 16 * GID_TABLE),
        ("guid", c_uint64),
        ("pkeys", c_uint16 * PKEY_TABLE),
        ("lid", c_uint16),
        ("sm_lid", c_uint16),
        ("mtu", c_uint16),
        ("sm_sl", c_uint8),
        ("lmc", c_uint8),
        ("infiniband", c_bool),
        ("active", c_bool),
        ("failed", c_bool),
        ("removed", c_bool),
        ("incarnation", c_uint32),
        ("disconnects", c_uint32),
        ("impairment", Impairment),
        ("profile", Profile),
        ("event_count", c_uint32),
        ("events", c_uint8 * EVENT_LOG),
    )

    def log_event(self, event: int) -> None:
        self.events[self.event_count % EVENT_LOG] = event
        self.event_count += 1


_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "settings_size": (c_size_t,),
    "counter_names": (c_char_p,),
    "trait_names": (c_char_p,),
    "home": (c_int, c_char_p),
    "locate": (c_int, c_char_p),
    "port_defaults": (None, c_uint, POINTER(Settings)),
    "create": (c_int, c_char_p, POINTER(Settings), c_uint, c_char_p),
    "attach": (c_int, c_char_p, POINTER(c_void_p)),
    "detach": (None, c_void_p),
    "port_count": (c_uint, c_void_p),
    "default_host": (c_char_p, c_void_p),
    "lock": (c_int, c_void_p, c_bool),
    "read_port": (None, c_void_p, c_uint, POINTER(Settings)),
    "write_port": (None, c_void_p, c_uint, POINTER(Settings)),
    "port_ipv4": (c_bool, c_void_p, c_uint, c_char_p),
    "set_trigger": (None, c_void_p, c_uint, c_int, c_uint32, c_uint32, c_uint32, c_uint32),
    "trigger_remaining": (c_int64, c_void_p, c_uint, c_int),
    "counters": (None, c_void_p, c_uint, c_void_p, c_void_p),
    "start_capture": (c_int, c_void_p, c_int, c_char_p),
    "stop_capture": (None, c_void_p, c_char_p),
}


@cache
def controls() -> Any:
    """The library. Each function above is an attribute of it, without the prefix."""
    try:
        library = ctypes.CDLL(os.fspath(LIBRARY))
    except OSError as error:
        raise LabError(f"cannot load the embedded device: {error}; install ibpy again") from None
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = library[f"ibpy_soft_{name}"]
        function.restype, function.argtypes = result, arguments
        setattr(library, name, function)
    if library.settings_size() != ctypes.sizeof(Settings):
        raise LabError(f"{LIBRARY} belongs to another version of ibpy; install ibpy again")
    return library


def check(code: int, action: str, directory: Path) -> None:
    if code:
        reason = _REASONS.get(code) or os.strerror(code)
        raise LabError(f"cannot {action} the fabric {directory}: {reason}")


def read_path(function: Any) -> Path:
    buffer = ctypes.create_string_buffer(PATH_MAX)
    code = function(buffer)
    path = Path(os.fsdecode(buffer.value))
    check(code, "use", path)
    return path
