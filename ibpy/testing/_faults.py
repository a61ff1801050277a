"""What the `faults` fixture gives: the embedded device's faults, or the few that rxe can have."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import pytest

import ibpy
from ibpy.lab import current
from ibpy.lab._internal import PREFIX
from ibpy.lab.faults import Faults, _between
from ibpy.testing._evidence import counters
from ibpy.testing._selection import peer_of
from ibpy.verbs import Device, PortState, QPState, QueuePair

_SETTLE_TIMEOUT = 30
_NETEM = 0x10000  # the handle of the queueing discipline
_STALE, _PERMANENT = 0x04, 0x80  # states of a neighbour


class _QueuePairFaults:
    def fail_qp(self, qp: QueuePair) -> None:
        """Puts a QP in the error state, which flushes its requests."""
        qp.modify(QPState.ERR)


class EmbeddedFaults(Faults, _QueuePairFaults):
    """Every fault, on a soft device."""


class RealFaults(_QueuePairFaults):
    """The methods of `Faults`. Those that this device cannot offer skip the test."""

    def __init__(self, device: Device, undo: ExitStack) -> None:
        self._device, self._undo = device, undo
        self._repairs: dict[str, Callable[[], None]] = {}
        self._others: list[RealFaults] = []
        undo.callback(self.clear)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_") or not hasattr(Faults, name):
            raise AttributeError(f"there is no fault called {name!r}")
        return lambda *_, **__: self._skip(name, "only the embedded device can")

    def on(self, device: str) -> RealFaults:
        self._others.append(RealFaults(self._undo.enter_context(ibpy.open(device)), self._undo))
        return self._others[-1]

    def impair(
        self,
        *,
        drop: float = 0,
        duplicate: float = 0,
        reorder: float = 0,
        delay: float = 0,
        seed: int = 0,
        reliable: bool = False,
    ) -> None:
        """With netem, which takes no seed and does not spare RC."""
        if reorder:
            self._skip("reorder", "only the embedded device can")
        settings = {
            "loss": 100 * _between("drop", drop, 1),
            "duplicate": 100 * _between("duplicate", duplicate, 1),
            "delay": round(1e6 * _between("delay", delay, 60)),
        }
        index = self._interface("impair")
        self._repair("impair")
        if any(settings.values()):
            self._pin_neighbours(index)
            _netlink("tc", "add", "netem", index, _NETEM, **settings)
            self._repairs["impair"] = lambda: _netlink("tc", "del", "netem", index, _NETEM)

    def port_down(self) -> None:
        """The other end of the wire loses its carrier too, and rxe may fail every QP of this."""
        index, port = self._interface("port_down"), self._device.port

        def up() -> None:
            _netlink("link", "set", index=index, state="up")
            # Until both ends are running, a send fails and takes its QP with it.
            _wait_for(lambda: all(end.get_attr("IFLA_OPERSTATE") == "UP" for end in _ends(index)))
            _wait_for(lambda: port.state == PortState.ACTIVE)

        self._repairs["port_down"] = up
        _netlink("link", "set", index=index, state="down")
        _wait_for(lambda: port.state != PortState.ACTIVE)

    def port_up(self) -> None:
        self._repair("port_down")

    def counters(self, sl: int | None = None) -> dict[str, int]:
        """The kernel's counters for the port, under the driver's own names."""
        if sl is not None:
            self._skip("counters for one SL", "only the embedded device has them")
        return counters(self._device)

    def clear(self) -> None:
        for other in self._others:
            other.clear()
        for fault in reversed(list(self._repairs)):
            self._repair(fault)

    def _repair(self, fault: str) -> None:
        if repair := self._repairs.pop(fault, None):
            repair()

    def _pin_neighbours(self, index: int) -> None:
        """Takes ARP off the wire. Were it lost too, no address handle could be made."""
        if "neighbours" in self._repairs:
            return
        near, far = _ends(index)
        entries = [
            {"ifindex": own["index"], "dst": address.get_attr("IFA_ADDRESS")}
            | {"lladdr": other.get_attr("IFLA_ADDRESS"), "state": _PERMANENT}
            for own, other in ((near, far), (far, near))
            for address in _netlink("get_addr", socket.AF_INET, index=other["index"])
        ]
        for entry in entries:
            _netlink("neigh", "replace", **entry)

        def unpin() -> None:
            for entry in entries:
                _netlink("neigh", "replace", **entry | {"state": _STALE})

        self._repairs["neighbours"] = unpin

    def _interface(self, fault: str) -> int:
        if not on_lab_wire(self._device):
            self._skip(fault, "that takes an rxe link made by `ibpy lab run`")
        return self._device.port.gids()[0].ifindex

    def _skip(self, fault: str, reason: str) -> NoReturn:
        pytest.skip(f"no {fault} on {self._device.name}: {reason}")


def on_lab_wire(device: Device) -> bool:
    """Whether the device is rxe on a veth pair of the lab's own, which a test may disturb."""
    lab = current()
    if not (lab and device.name.startswith("rxe") and peer_of(device.name)):
        return False
    interface = socket.if_indextoname(device.port.gids()[0].ifindex)
    return lab.name == "vm" or interface.startswith(PREFIX)


def _netlink(method: str, *arguments: object, **options: object) -> Any:
    from pyroute2 import IPRoute

    with IPRoute(groups=0) as route:
        return getattr(route, method)(*arguments, **options)


def _ends(index: int) -> tuple[Any, Any]:
    (near,) = _netlink("get_links", index)
    (far,) = _netlink("get_links", near.get_attr("IFLA_LINK"))
    return near, far


def _wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _SETTLE_TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"the port did not follow its interface within {_SETTLE_TIMEOUT} s")
        time.sleep(0.01)
