"""Notices the faults that had no effect, since a test of them passes without proving anything."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

from ibpy.lab.faults import Faults
from ibpy.lab.soft import PortSpec, SoftFabric, SoftPort
from ibpy.lab.soft._native import Trigger

SENT_NOTHING = "the port sent nothing meanwhile"
BY_CHANCE = "chance spared all {} that it could have hit"

_IMPAIRED = "dropped_by_fault", "duplicated_by_fault", "reordered_by_fault", "delayed_by_fault"
_AMOUNTS = "drop", "duplicate", "reorder", "delay"


class AuditedFaults(Faults):
    """Calls `report` with a sentence for each fault that ends without having touched anything."""

    def __init__(
        self, device: str, report: Callable[[str], None], fabric: SoftFabric | None = None
    ) -> None:
        super().__init__(device, fabric)
        self._name, self._report = device, report
        self._checks: dict[tuple[SoftPort, object], Callable[[], str | None]] = {}

    def on(self, device: str) -> Self:
        other = type(self)(device, self._report, self._fabric)
        other._undo, other._checks = self._undo, self._checks
        return other

    def impair(self, **options: Any) -> None:
        before = self.counters()
        super().impair(**options)
        self._settle("impair")
        if any(map(options.get, _AMOUNTS)):
            check = partial(self._check_impairment, impair_call(options), before)
            self._checks[self._port, "impair"] = check

    def port_down(self) -> None:
        check = partial(self._check_port_down, self.counters())
        self._checks.setdefault((self._port, "port_down"), check)
        super().port_down()

    def port_up(self) -> None:
        super().port_up()
        self._settle("port_down")

    def clear(self) -> None:
        for port, fault in list(self._checks):
            self._settle(fault, port)
        super().clear()

    def heal(self) -> None:
        for fault in "impair", "port_down", *Trigger:
            self._settle(fault)
        super().heal()

    def _arm(self, kind: Trigger, code: int, after: int, count: int, qp_num: int) -> None:
        self._settle(kind)
        super()._arm(kind, code, after, count, qp_num)
        self._checks[self._port, kind] = partial(self._check_trigger, kind, after, count, qp_num)

    def _settle(self, fault: object, port: SoftPort | None = None) -> None:
        check = self._checks.pop((port or self._port, fault), None)
        if check and (finding := check()):
            self._report(finding)

    def _check_impairment(self, call: str, before: dict[str, int]) -> str | None:
        moved = {name: count - before[name] for name, count in self.counters().items()}
        if any(moved[name] for name in _IMPAIRED):
            return None
        if moved["spared_by_fault"]:
            why = f"RC is spared ({moved['spared_by_fault']} sent) unless you pass reliable=True"
        elif moved["tx_packets"]:
            why = BY_CHANCE.format(moved["tx_packets"])
        elif moved["rx_packets"]:
            why = "it acts on what a port sends, and this one only received; use faults.on(SENDER)"
        else:
            why = SENT_NOTHING
        return untouched(call, self._name, why)

    def _check_port_down(self, before: dict[str, int]) -> str | None:
        if self.counters()["dropped_port_down"] > before["dropped_port_down"]:
            return None
        return untouched("port_down()", self._name, "none was sent to or from it meanwhile")

    def _check_trigger(self, kind: Trigger, after: int, count: int, qp_num: int) -> str | None:
        seen = after + count - self._port._trigger_remaining(kind)
        if seen > after:
            return None
        what = kind.name.lower().replace("_", " ")
        why = f"it waited for number {after + 1}, and {seen or 'none'} came"
        of_qp = f" of QP {qp_num:#x}" if qp_num else ""
        return f"the fault for a {what}{of_qp} on {self._name} never fired: {why}"


def impair_call(options: dict[str, Any]) -> str:
    return f"impair({', '.join(f'{name}={value}' for name, value in options.items() if value)})"


def untouched(call: str, device: str, why: str) -> str:
    return f"{call} on {device} touched no packet: {why}"


@contextmanager
def healed_afterwards(fabric: SoftFabric, specs: Sequence[PortSpec]) -> Iterator[None]:
    """Ends the faults made within the block, by whichever process, and restores `specs`.

    If there are faults at the start, they have an owner who outlasts the block, and all stay.
    """
    ports = list(zip(fabric.ports, specs, strict=True))
    was_healthy = all(_is_healthy(port, spec) for port, spec in ports)
    try:
        yield
    finally:
        for port, spec in ports:
            if was_healthy and not _is_healthy(port, spec):
                Faults(port.name, fabric).heal()
                port.configure(lid=spec.lid, gids=spec.gids, pkeys=spec.pkeys, mtu=spec.mtu)


def _is_healthy(port: SoftPort, spec: PortSpec) -> bool:
    settings = port._read()
    armed = any(map(port._trigger_remaining, Trigger))
    return not (settings.failed or settings.impairment.enabled or armed) and port.settings() == spec
