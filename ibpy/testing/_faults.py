"""What the `faults` fixture gives: the embedded device's faults, or those of rxe and siw."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import NoReturn

import pytest

import ibpy
from ibpy.lab._internal import (
    BY_CHANCE,
    SENT_NOTHING,
    AuditedFaults,
    RxeWire,
    Wire,
    checked_impairment,
    impair_call,
    untouched,
    wait_until,
    wire_of,
)
from ibpy.lab.faults import Faults
from ibpy.testing._evidence import counters
from ibpy.verbs import Device, PortState, QPState, QueuePair


class _QueuePairFaults:
    def fail_qp(self, qp: QueuePair) -> None:
        """Puts a QP in the error state, which flushes its requests."""
        qp.modify(QPState.ERR)


class EmbeddedFaults(AuditedFaults, _QueuePairFaults):
    """Every fault, on a soft device."""


class RealFaults(_QueuePairFaults):
    """The methods of `Faults`. Those that this device cannot offer skip the test."""

    def __init__(self, device: Device, report: Callable[[str], None], stack: ExitStack) -> None:
        self._device, self._report, self._stack = device, report, stack
        self._undo: dict[str, Callable[[], None]] = {}
        self._by_device = {device.name: self}

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("_") or not hasattr(Faults, name):
            raise AttributeError(f"there is no fault called {name!r}")
        return lambda *_, **__: self._skip(name, "only the embedded device can")

    def on(self, device: str) -> RealFaults:
        if device not in self._by_device:
            opened = self._stack.enter_context(ibpy.open(device))
            self._by_device[device] = other = RealFaults(opened, self._report, self._stack)
            other._by_device = self._by_device
        return self._by_device[device]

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
        checked_impairment(drop, duplicate, reorder, delay, seed, reliable)
        amounts = {"drop": drop, "duplicate": duplicate, "delay": delay}
        wire = self._require_wire("impair")
        self._end("impair")
        if any(amounts.values()):
            sent = self._packets_sent()
            wire.impair(**amounts)
            self._undo["impair"] = partial(self._end_impairment, wire, amounts, sent)

    def port_down(self) -> None:
        """On rxe the other end loses its carrier too, and every QP of this end may fail."""
        wire, port = self._require_wire("port_down"), self._device.port

        def up() -> None:
            wire.up()
            wait_until(lambda: port.state == PortState.ACTIVE, f"bringing {port} up")

        self._undo["port_down"] = up
        wire.down()
        wait_until(lambda: port.state != PortState.ACTIVE, f"taking {port} down")

    def port_up(self) -> None:
        self._end("port_down")

    def counters(self, sl: int | None = None) -> dict[str, int]:
        """The kernel's counters for the port, under the driver's own names."""
        if sl is not None:
            self._skip("counters for one SL", "only the embedded device has them")
        return counters(self._device)

    def clear(self) -> None:
        for faults in self._by_device.values():
            for fault in reversed(list(faults._undo)):
                faults._end(fault)

    @cached_property
    def _wire(self) -> Wire | None:
        wire = wire_of(self._device.name)
        if wire:
            self._stack.callback(wire.close)
            self._stack.callback(self.clear)
        return wire

    def _require_wire(self, fault: str) -> Wire:
        return self._wire or self._skip(fault, "that takes rxe or siw made by `ibpy lab run`")

    def _end(self, fault: str) -> None:
        if undo := self._undo.pop(fault, None):
            undo()

    def _end_impairment(self, wire: Wire, amounts: dict[str, float], sent_before: int) -> None:
        met, dropped = wire.end_impairment()
        # What rxe did not count is the kernel's own traffic, such as IPv6's.
        if isinstance(wire, RxeWire) and self._packets_sent() == sent_before:
            why = SENT_NOTHING
        elif not met:
            why = "nothing crossed the wire meanwhile; use `rdma_hosts` or a pair for the two ends"
        elif not (dropped or amounts["duplicate"] or amounts["delay"]):
            why = BY_CHANCE.format(met)
        else:
            return
        self._report(untouched(impair_call(amounts), self._device.name, why))

    def _packets_sent(self) -> int:
        found = counters(self._device)
        return found.get("sent_pkts", 0) + found.get("send_err", 0)

    def _skip(self, fault: str, reason: str) -> NoReturn:
        pytest.skip(f"no {fault} on {self._device.name}: {reason}")
