"""Faults on demand for the embedded device, in this process or in any other on its fabric."""

from __future__ import annotations

import errno as _errno
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

from ibpy._errors import InvalidArgument
from ibpy._text import in_range, quoted
from ibpy._values import normalize_name, parse_name
from ibpy.lab.soft import SoftFabric, SoftPort
from ibpy.lab.soft._native import GID_TABLE, Impairment, Trigger
from ibpy.lab.soft._spec import NO_GID
from ibpy.verbs import EventType, Gid, Status
from ibpy.verbs._internal import GidLike

__all__ = ["Faults"]

_QUEUES = {"send": Trigger.SEND, "recv": Trigger.RECEIVE}
# In the order of enum connect_fault in native/soft/cm/cm.h, which starts at 1.
_CONNECT_FAULTS = ("no-address", "no-route", "rejected", "lost", "unreachable")
_MAX_DELAY = 60
_MAX_COUNT = 2**32 - 1


class Faults:
    """Makes one port misbehave. As a context manager, it undoes its own faults at the end.

    Args:
        device: a device such as "soft0", or a simulated host.
        fabric: by default, the one whose devices this process would open.
    """

    def __init__(self, device: str = "soft0", fabric: SoftFabric | None = None) -> None:
        self._fabric = fabric or SoftFabric.attach()
        self._owns_fabric = fabric is None
        self._port = self._fabric.port(device)
        self._undo: dict[tuple[SoftPort, object], Callable[[], None]] = {}

    def on(self, device: str) -> Faults:
        """The faults of another port of the fabric. They are undone together with these."""
        other = Faults(device, self._fabric)
        other._undo = self._undo
        return other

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
        """Sets what happens to the UD and UC packets that the port sends. `impair()` ends it.

        Args:
            drop, duplicate, reorder: the chance for each packet, from 0 to 1. A reordered packet
                arrives behind the next one for its QP.
            delay: seconds by which every packet is late.
            seed: with the same seed, the same packets of each open device suffer.
            reliable: RC packets suffer too, which RC then has to recover from.
        """
        self._set_impairment(_impairment(drop, duplicate, reorder, delay, seed, reliable))
        self._remember("impairment", partial(self._set_impairment, Impairment()))

    def fail_completion(
        self,
        status: Status | str,
        *,
        queue: Literal["send", "recv"] = "send",
        after: int = 0,
        qp_num: int | None = None,
    ) -> None:
        """Makes one request complete with `status`, and its QP fail as it then would.

        It is the next send to be posted, or the next receive to be filled, once `after` others
        have passed. With `qp_num`, only that QP's requests count.
        """
        if queue not in _QUEUES:
            raise InvalidArgument(f'queue must be "send" or "recv", not {quoted(queue)}')
        only = 0 if qp_num is None else in_range("qp_num", qp_num, 1, 0xFFFFFF)
        self._arm(_QUEUES[queue], _failure(status), after, 1, only)

    def fail_registration(
        self, errno: int = _errno.ENOMEM, *, after: int = 0, count: int = 1
    ) -> None:
        """Makes `count` memory registrations fail with `errno`, once `after` have succeeded."""
        self._arm(Trigger.REGISTRATION, in_range("errno", errno, 1, 4095), after, count, 0)

    def fail_connect(
        self,
        how: Literal["rejected", "lost", "unreachable", "no-route", "no-address"] = "rejected",
        *,
        after: int = 0,
        count: int = 1,
    ) -> None:
        """Makes `count` connects through rdma_cm fail, to or from this port, once `after` passed.

        Args:
            how: "rejected" gives REJECTED, as if by the server. "lost" gives nothing until the
                retries are used up, after more than a minute; "unreachable" gives that UNREACHABLE
                at once. "no-route" gives ROUTE_ERROR and "no-address" ADDR_ERROR.
        """
        fault = parse_name(how, _CONNECT_FAULTS, "the way in which a connect fails")
        self._arm(Trigger.CONNECT, 1 + _CONNECT_FAULTS.index(fault), after, count, 0)

    def delay_connect(self, seconds: float) -> None:
        """Holds back the request of every connect through rdma_cm, to or from this port."""
        microseconds = round(_between("seconds", seconds, _MAX_DELAY) * 1e6)
        self._arm(Trigger.CONNECT_DELAY, microseconds, 0, _MAX_COUNT, 0)

    def disconnect(self) -> None:
        """Ends every connection that rdma_cm has on this port.

        Both ends get DISCONNECTED, and the QP at this end is flushed.
        """
        with self._port._editing() as settings:
            settings.disconnects += 1

    def port_down(self) -> None:
        """Raises PORT_ERR. Nothing leaves or reaches the port until `port_up`."""
        self._change("active", False)

    def port_up(self) -> None:
        """Raises PORT_ACTIVE."""
        self._change("active", True)

    def change_gid(self, gid: GidLike, *, index: int | None = None) -> None:
        """Replaces a GID and raises GID_CHANGE: by default the first that is IPv4 if `gid` is."""
        new = Gid(gid)
        table = [Gid(entry) for entry in self._port.settings().gids]
        if index is None:
            alike = (i for i, old in enumerate(table) if old.ip.version == new.ip.version)
            index = next(alike, 0)
        table += [NO_GID] * (GID_TABLE - len(table))
        table[in_range("index", index, 0, GID_TABLE - 1)] = new
        self._change("gids", table)

    def change_lid(self, lid: int) -> None:
        """Raises LID_CHANGE. On InfiniBand, packets for the old LID no longer arrive."""
        self._change("lid", lid)

    def change_pkeys(self, pkeys: Sequence[int | str]) -> None:
        """Replaces the P_Key table and raises PKEY_CHANGE. A QP keeps its index into the table."""
        self._change("pkeys", pkeys)

    def reregister(self) -> None:
        """Raises CLIENT_REREGISTER, as a subnet manager does when it takes over."""
        self._port.raise_event(EventType.CLIENT_REREGISTER)

    def fail_device(self) -> None:
        """Raises DEVICE_FATAL. Wherever the device is open, its QPs are flushed and it can only be
        closed. It can be opened again once the fault is undone."""
        self._set_failed(True)
        self._remember("failed", partial(self._set_failed, False))

    def remove_device(self) -> None:
        """Unplugs the device: it fails as with `fail_device`, and is gone from the list of
        devices, /dev, /sys and the network interfaces until `add_device`."""
        self._set_removed(True)
        self._remember("removed", self.add_device)

    def add_device(self) -> None:
        """Plugs a removed device in again, with the same name and settings. It must be opened
        afresh."""
        self._set_removed(False)

    def counters(self, sl: int | None = None) -> dict[str, int]:
        """The port's counters. See `SoftPort.counters`."""
        return self._port.counters(sl)

    def clear(self) -> None:
        """Undoes the faults made here, latest first, with the events that this takes."""
        while self._undo:
            self._undo.popitem()[1]()

    def heal(self) -> None:
        """Ends this port's faults whoever made them. Its addresses and P_Keys stay as they are."""
        self._set_impairment(Impairment())
        for kind in Trigger:
            self._port._set_trigger(kind, 0)
        self.add_device()
        self._set_failed(False)
        self._port.configure(active=True)

    def close(self) -> None:
        try:
            self.clear()
        finally:
            if self._owns_fabric:
                self._fabric.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _change(self, setting: str, value: Any) -> None:
        before = getattr(self._port.settings(), setting)
        self._port.configure(**{setting: value})
        if getattr(self._port.settings(), setting) != before:  # else it is somebody else's to undo
            self._remember(setting, partial(self._port.configure, **{setting: before}))

    def _add_impairments(self, amounts: Mapping[str, float], seed: int, reliable: bool) -> None:
        """Like `impair`, but the port's other impairments stay, also when these are undone."""

        def merge(changes: Mapping[str, float], seed: int = 0, reliable: bool = False) -> None:
            with self._port._editing() as settings:
                now = settings.impairment
                kept = {
                    "drop": now.drop, "duplicate": now.duplicate, "reorder": now.reorder,
                    "delay": now.delay_us / 1e6,
                }  # fmt: skip
                if now.enabled:
                    seed, reliable = seed or now.seed, reliable or bool(now.reliable)
                merged = _impairment(**{**kept, **changes}, seed=seed, reliable=reliable)
                merged.serial = now.serial + 1
                settings.impairment = merged

        merge(amounts, seed, reliable)
        self._remember("impairment", partial(merge, dict.fromkeys(amounts, 0)))

    def _remember(self, fault: object, undo: Callable[[], None]) -> None:
        """The first way back is kept, so that undoing does not pass through the later faults."""
        self._undo.setdefault((self._port, fault), undo)

    def _arm(self, kind: Trigger, code: int, after: int, count: int, qp_num: int) -> None:
        after, count = (
            in_range("after", after, 0, _MAX_COUNT),
            in_range("count", count, 1, _MAX_COUNT),
        )
        self._port._set_trigger(kind, code, qp_num=qp_num, after=after, count=count)
        self._remember(kind, partial(self._port._set_trigger, kind, 0))

    def _set_impairment(self, impairment: Impairment) -> None:
        with self._port._editing() as settings:
            impairment.serial = settings.impairment.serial + 1
            settings.impairment = impairment

    def _set_failed(self, failed: bool) -> None:
        with self._port._editing() as settings:
            if settings.removed:
                return
            settings.incarnation += settings.failed and not failed
            settings.failed = failed
            if failed:
                settings.log_event(EventType.DEVICE_FATAL)

    def _set_removed(self, removed: bool) -> None:
        with self._port._editing() as settings:
            if settings.removed == removed:
                return
            settings.incarnation += 1
            settings.removed = settings.failed = removed
            if removed:
                settings.log_event(EventType.DEVICE_FATAL)


def _impairment(
    drop: float, duplicate: float, reorder: float, delay: float, seed: int, reliable: bool
) -> Impairment:
    return Impairment(
        drop=_between("drop", drop, 1),
        duplicate=_between("duplicate", duplicate, 1),
        reorder=_between("reorder", reorder, 1),
        delay_us=round(_between("delay", delay, _MAX_DELAY) * 1e6),
        seed=in_range("seed", seed, 0, 2**64 - 1),
        enabled=any((drop, duplicate, reorder, delay)),
        reliable=reliable,
    )


def _between(name: str, value: float, highest: float) -> float:
    if not 0 <= value <= highest:
        raise InvalidArgument(f"{name} must be from 0 to {highest}, not {quoted(value)}")
    return value


def _failure(status: Status | str) -> Status:
    failures = {normalize_name(s.name): s for s in Status if s is not Status.SUCCESS}
    if isinstance(status, str):
        found = failures.get(normalize_name(status).removeprefix("ibv-wc-"))
    else:
        found = next((member for member in failures.values() if member == status), None)
    if found is None:
        raise InvalidArgument(
            f"{quoted(status)} is not a failure; name a Status such as RETRY_EXC_ERR"
        )
    return found
