"""The CPU time that a device takes within a node: in its verbs, and on threads of its own."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ibpy.bench import _load
from ibpy.verbs import Device
from ibpy.verbs._internal import ffi

_SOFT_DEVICES_THREAD = b"ibpy-soft\n"


class Used(NamedTuple):
    in_verbs: float
    in_timing: float  #: what the profile itself cost
    in_threads: float


class DeviceProfile:
    """Runs from when it is made. It slows every verb, so nothing else is measured meanwhile."""

    def __init__(self, device: Device) -> None:
        self._context = int(ffi.cast("uintptr_t", device._native))
        self._threads_before = _seconds_of_device_threads()
        _load.start_profile(self._context)

    def stop(self) -> Used:
        in_verbs, in_timing = _load.stop_profile(self._context)
        return Used(in_verbs, in_timing, _seconds_of_device_threads() - self._threads_before)


def _seconds_of_device_threads() -> float:
    nanoseconds = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # the thread has just ended
            if (task / "comm").read_bytes() == _SOFT_DEVICES_THREAD:
                nanoseconds += int((task / "schedstat").read_bytes().split()[0])
    return nanoseconds / 1e9
