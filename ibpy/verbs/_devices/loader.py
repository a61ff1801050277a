"""Finds devices: in libibverbs, or in the embedded library, which has the same interface.

This is the only module that tells the two apart.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ibpy._errors import NoDevice, NotSupported, VerbsError
from ibpy._text import printable, quoted
from ibpy._values import respell
from ibpy.verbs import _shim
from ibpy.verbs._devices.hotplug import Hotplug
from ibpy.verbs._enums import Transport
from ibpy.verbs._failures import make
from ibpy.verbs._library import Library
from ibpy.verbs._shim import ffi, lib

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device

SYSFS = "/sys/class/infiniband"
HOW_TO_GET_A_DEVICE = (
    "name the embedded device (IBPY_DEVICE=soft0), or run under `ibpy lab run --on host` or "
    "`--on vm` for real rxe and siw"
)

_EMBEDDED_FILE = os.path.join(os.path.dirname(_shim.__file__), "libibpy-soft.so")  # noqa: PTH118, PTH120


@dataclass(frozen=True, slots=True)
class DeviceInfo:
    """A device that can be opened."""

    name: str
    guid: int
    transport: Transport


def is_embedded(name: str) -> bool:
    return name.lower().startswith("soft") and name[4:].isdigit()


@cache
def system_library() -> Library:
    library = Library(
        "libibverbs.so.1",
        "ibpy_verbs",
        package="libibverbs1 and ibverbs-providers (Debian, Ubuntu) or libibverbs (Fedora, RHEL)",
    )
    # Old kernels let a fork detach registered pages from the device, unless this comes first.
    if library.has("ibv_is_fork_initialized") and (
        library.ibv_is_fork_initialized() == lib.IBV_FORK_DISABLED
    ):
        library.ibv_fork_init()
    return library


@cache
def _embedded_library() -> Library:
    return Library(_EMBEDDED_FILE, "ibpy_verbs", package="ibpy again")


def hides_pages_from_children(library: Library) -> bool:
    return library.has("ibv_is_fork_initialized") and bool(
        library.ibv_is_fork_initialized() == lib.IBV_FORK_ENABLED
    )


@contextmanager
def _listed(library: Library) -> Iterator[dict[DeviceInfo, Any]]:
    count, listing = ffi.new("int *"), SimpleNamespace(_native=None)
    try:
        try:
            natives = make(listing, library, "ibv_get_device_list", "this host", count)[
                0 : count[0]
            ]
        except VerbsError as error:
            if ffi.errno not in (0, errno.ENOSYS):  # ENOSYS: the kernel has no RDMA support
                cause = os.strerror(error.errno or errno.EIO)
                raise NoDevice(error.errno, f"cannot list RDMA devices: {cause}") from None
            natives = []
        yield {_describe(library, native): native for native in natives}
    finally:
        if listing._native:
            library.ibv_free_device_list(listing._native)


def _describe(library: Library, native: Any) -> DeviceInfo:
    guid = int.from_bytes(ffi.buffer(ffi.new("__be64 *", library.ibv_get_device_guid(native))))
    return DeviceInfo(os.fsdecode(ffi.string(native.name)), guid, Transport(native.transport_type))


def devices() -> list[DeviceInfo]:
    """The devices that libibverbs offers, by name. The embedded ones are there only in a lab.

    Raises:
        NotSupported: libibverbs is not installed.
    """
    with _listed(system_library()) as listed:
        return sorted(listed, key=lambda info: info.name)


def _libraries_for(name: str) -> Iterator[Library]:
    try:
        yield system_library()
    except NotSupported:
        if not is_embedded(name):
            raise
    if is_embedded(name):
        yield _embedded_library()


def open_context(device: Device, name: str) -> DeviceInfo:
    """Sets the device's library, its native context, and the watch for its removal."""
    known: set[str] = set()
    for library in _libraries_for(name):
        with _listed(library) as listed:
            for info, native in listed.items():
                if info.name == name:
                    device._library = library
                    node = b"" if is_embedded(name) else ffi.string(native.dev_path)
                    device._hotplug = Hotplug(node)
                    make(device, library, "ibv_open_device", name, native)
                    return info
                known.add(printable(info.name))
    spelled = name.lower() if is_embedded(name) else respell(name, known)
    if spelled != name:
        return open_context(device, spelled)
    if os.path.isdir(f"{SYSFS}/{name}/ports"):  # noqa: PTH112
        raise NoDevice(
            errno.ENODEV,
            f"the kernel has {quoted(name)}, but libibverbs does not list it: its node in "
            "/dev/infiniband is missing or closed to this user, as in a container that was not "
            "given it, or its provider is not installed (ibverbs-providers)",
        )
    choices = f"choose from {', '.join(sorted(known))}" if known else HOW_TO_GET_A_DEVICE
    raise NoDevice(errno.ENODEV, f"there is no RDMA device {quoted(name)}; {choices}")
