"""One port of a fabric, seen from outside: its settings, events and counters."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from ipaddress import IPv4Address
from typing import Any

from ibpy._errors import InvalidArgument
from ibpy._text import in_range, quoted
from ibpy.lab.soft._handle import Handle
from ibpy.lab.soft._native import SERVICE_LEVELS, Settings, Trigger, controls
from ibpy.lab.soft._spec import PortSpec, load, store
from ibpy.verbs import EventType
from ibpy.verbs._internal import GidLike

_TRAFFIC = ("tx_packets", "tx_bytes", "rx_packets", "rx_bytes")
_EVENT_FOR_CHANGE = {
    EventType.LID_CHANGE: ("lid",),
    EventType.SM_CHANGE: ("sm_lid", "sm_sl"),
    EventType.PKEY_CHANGE: ("pkeys",),
    EventType.GID_CHANGE: ("gids",),
}
_PORT_EVENTS = (
    *_EVENT_FOR_CHANGE,
    EventType.PORT_ACTIVE,
    EventType.PORT_ERR,
    EventType.CLIENT_REREGISTER,
)


class SoftPort:
    """A port, for every process that has it open. A change holds from the moment it returns.

    Attributes:
        name: that of its simulated host, or else of its device.
    """

    def __init__(self, handle: Handle, index: int, name: str) -> None:
        self._handle = handle
        self._index = index
        self.name = name

    def __repr__(self) -> str:
        return f"<SoftPort {self.name} of {self._handle.directory}>"

    def settings(self) -> PortSpec:
        return load(self._read())

    def configure(
        self,
        *,
        lid: int | None = None,
        sm_lid: int | None = None,
        sm_sl: int | None = None,
        pkeys: Sequence[int | str] | None = None,
        gids: Sequence[GidLike] | None = None,
        mtu: int | None = None,
        active: bool | None = None,
    ) -> None:
        """Changes what is given, and raises the event for each thing that really changed."""
        given: dict[str, Any] = {
            "lid": lid,
            "sm_lid": sm_lid,
            "sm_sl": sm_sl,
            "pkeys": pkeys,
            "gids": gids,
            "mtu": mtu,
            "active": active,
        }
        changes = {name: value for name, value in given.items() if value is not None}
        with self._editing() as settings:
            before = load(settings)
            store(replace(before, **changes), settings)
            for event in _events_between(before, load(settings)):
                settings.log_event(event)

    def raise_event(self, event: EventType) -> None:
        """Raises a port event without changing anything."""
        if event not in _PORT_EVENTS:
            names = ", ".join(known.name for known in _PORT_EVENTS)
            raise InvalidArgument(f"{quoted(event)} is not a port's event; choose from {names}")
        with self._editing() as settings:
            settings.log_event(event)

    def counters(self, sl: int | None = None) -> dict[str, int]:
        """What all processes have counted on this port. With `sl`, only that level's traffic."""
        names = controls().counter_names().decode().split()
        events = (ctypes.c_uint64 * len(names))()
        by_sl = (ctypes.c_uint64 * len(_TRAFFIC) * SERVICE_LEVELS)()
        with self._handle.reading() as handle:
            controls().counters(handle, self._index, events, by_sl)
        if sl is not None:
            return dict(zip(_TRAFFIC, by_sl[in_range("sl", sl, 0, 15)], strict=True))
        totals = map(sum, zip(*by_sl, strict=True))
        return dict(zip([*_TRAFFIC, *names], [*totals, *events], strict=True))

    @property
    def _address(self) -> str | None:
        """Its first IPv4 address."""
        return self._ipv4_addresses()[0]

    @property
    def _loopback_address(self) -> str | None:
        """Where a process outside the lab reaches a socket that is bound to `_address`."""
        return self._ipv4_addresses()[1]

    def _ipv4_addresses(self) -> tuple[str, str] | tuple[None, None]:
        pair = ctypes.create_string_buffer(8)
        with self._handle.reading() as handle:
            if not controls().port_ipv4(handle, self._index, pair):
                return None, None
        return str(IPv4Address(pair.raw[:4])), str(IPv4Address(pair.raw[4:]))

    def _read(self) -> Settings:
        with self._handle.reading() as handle:
            return read_settings(handle, self._index)

    @contextmanager
    def _editing(self) -> Iterator[Settings]:
        """Publishes the settings as the block leaves them, unless it raises."""
        with self._handle.writing() as handle:
            settings = read_settings(handle, self._index)
            yield settings
            controls().write_port(handle, self._index, settings)

    def _trigger_remaining(self, kind: Trigger) -> int:
        with self._handle.reading() as handle:
            return int(controls().trigger_remaining(handle, self._index, kind))

    def _set_trigger(
        self, kind: Trigger, code: int, *, qp_num: int = 0, after: int = 0, count: int = 0
    ) -> None:
        with self._handle.writing() as handle:
            controls().set_trigger(handle, self._index, kind, code, qp_num, after, count)


def read_settings(handle: ctypes.c_void_p, index: int) -> Settings:
    settings = Settings()
    controls().read_port(handle, index, settings)
    return settings


def _events_between(before: PortSpec, after: PortSpec) -> Iterator[EventType]:
    if before.active and not after.active:
        yield EventType.PORT_ERR
    for event, fields in _EVENT_FOR_CHANGE.items():
        if any(getattr(before, field) != getattr(after, field) for field in fields):
            yield event
    if after.active and not before.active:
        yield EventType.PORT_ACTIVE
