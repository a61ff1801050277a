"""What a test left on its device: states and counters after a failure, leaks after a pass."""

from __future__ import annotations

import gc
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ibpy._errors import Error, NotSupported
from ibpy.testing._selection import is_embedded

if TYPE_CHECKING:
    from ibpy.verbs import Device, QueuePair
    from ibpy.verbs._internal import Resource

_MAX_QPS_SHOWN = 20
_RELEASE_TIMEOUT = 1.0  # a thread that handles a disconnect holds its connection for a moment


class LeakWarning(pytest.PytestWarning):
    """A test kept a reference to a verbs object that it did not close."""


class Evidence:
    """Watches one device during one test."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._counters = counters(device)
        self.fixture_owned: weakref.WeakSet[Resource] = weakref.WeakSet()
        self._left_open: list[weakref.ref[Resource]] = []

    def describe(self) -> Iterator[str]:
        from ibpy.verbs import QueuePair

        device = self._device
        try:
            yield f"{device.port}: {device.port.state.name}"
            qps = [each for each in _open_objects(device) if isinstance(each, QueuePair)]
            yield from at_most(list(map(_describe_qp, qps)))
            changes = {n: v - self._counters.get(n, 0) for n, v in counters(device).items()}
            moved = ", ".join(f"{name} {change:+}" for name, change in changes.items() if change)
            yield f"counters: {moved or 'none moved'}"
        except Error as error:
            yield f"{device} cannot be queried: {error}"

    def note_open_objects(self) -> None:
        """Call this before the device closes them."""
        left_open = (each for each in _open_objects(self._device) if each not in self.fixture_owned)
        self._left_open = list(map(weakref.ref, left_open))

    def leaks(self) -> list[str]:
        """Those of them that something still refers to. Dropping an object is not a leak."""
        deadline = time.monotonic() + _RELEASE_TIMEOUT
        while any(r() is not None for r in self._left_open) and time.monotonic() < deadline:
            if not gc.collect():
                time.sleep(0.02)
        return [str(each) for reference in self._left_open if (each := reference()) is not None]


EVIDENCE = pytest.StashKey[Evidence]()


def at_most(qps: list[str]) -> Iterator[str]:
    yield from qps[:_MAX_QPS_SHOWN]
    if len(qps) > _MAX_QPS_SHOWN:
        yield f"and {len(qps) - _MAX_QPS_SHOWN} more QPs"


def counters(device: Device) -> dict[str, int]:
    if is_embedded(device.name):
        from ibpy.lab.soft import SoftFabric

        with suppress(Error), SoftFabric.attach() as fabric:
            return fabric.port(device.name).counters()
    port = Path("/sys/class/infiniband", device.name, "ports", str(device.port.number))
    found = {}
    for file in sorted(port.glob("*counters/*")):
        with suppress(OSError, ValueError):
            found[file.name] = int(file.read_text())
    return found


def _open_objects(parent: Resource) -> list[Resource]:
    found: dict[Resource, None] = {}
    for child in parent._living_children():
        if not child.closed:
            found |= dict.fromkeys([child, *_open_objects(child)])
    return list(found)


def _describe_qp(qp: QueuePair) -> str:
    peer = ""
    with suppress(NotSupported):  # mana cannot be asked
        if number := qp.query().dest_qp_num:
            peer = f", peer QP {number:#x}"
    sends = qp.max_send_wr - qp.send_room
    return f"{qp}: {qp.state.name}{peer}, {sends} of {qp.max_send_wr} send slots in use"
