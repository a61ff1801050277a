"""Asks the kernel's rdma_cm for a RoCE route, without librdmacm.

librdmacm opens the device that a route leads to, and never closes it. A program that only called
`qp.connect` could then not delete its rxe link, since that waits until the device is closed.
"""

from __future__ import annotations

import io
import os
import struct
from enum import IntEnum
from typing import Literal, NamedTuple

from ibpy._errors import Timeout, system_errors
from ibpy._rdmacm import identifier
from ibpy._rdmacm.address import GidAddress, IpAddress
from ibpy._rdmacm.identifier import Event, EventType, Option, PortSpace, milliseconds
from ibpy._runtime import NO_SOURCE, WaitQueue
from ibpy.verbs import QPType
from ibpy.verbs._internal import ffi


class _Command(IntEnum):
    CREATE_ID = 0
    RESOLVE_ROUTE = 4
    GET_EVENT = 12
    SET_OPTION = 14
    QUERY = 19
    RESOLVE_ADDR = 21


# The structures of <rdma/rdma_user_cm.h>.
_HEADER = struct.Struct("=IHH")
_CREATE_ID, _CREATED = struct.Struct("=QQHB5x"), struct.Struct("=I")
_SET_OPTION = struct.Struct("=QI4xII")
_RESOLVE_ADDR = struct.Struct("=IIHH4x128s128s")
_RESOLVE_ROUTE = struct.Struct("=II")
_GET_EVENT, _EVENT = struct.Struct("=Q"), struct.Struct("=12xIi316x")
_QUERY, _QUERY_ADDR, _QUERY_PATH = struct.Struct("=QII"), 0, 1
_ADDRESSES, _PATH = struct.Struct(">QB271x"), struct.Struct("=63xBB4xB2xB7x")


class RoceRoute(NamedTuple):
    node_guid: int
    port_number: int
    hop_limit: int
    traffic_class: int
    sl: int
    packet_lifetime: int
    sl_source: Literal["route"] = "route"


class RouteQuery(io.FileIO):
    """An identifier that can only resolve, with the methods of an `Id`."""

    _source = NO_SOURCE

    def __init__(self, local: IpAddress) -> None:
        self._local, self._waiters = local, WaitQueue()
        with system_errors("rdma_cm cannot make an identifier"):
            super().__init__(identifier.DEVICE_NODE, "r+")
        os.set_blocking(self.fileno(), False)
        self._source = self._waiters.watch(self.fileno())
        reply = ffi.new("char[]", _CREATED.size)
        context = id(self)  # any but 0, for which the kernel drops the events
        request = _CREATE_ID.pack(context, _at(reply), PortSpace.TCP, QPType.RC)
        self._send(_Command.CREATE_ID, request, reply)
        (self._id,) = _CREATED.unpack(ffi.buffer(reply))

    def set_type_of_service(self, value: int) -> None:
        byte = ffi.new("uint8_t *", value)
        request = _SET_OPTION.pack(_at(byte), self._id, Option.TYPE_OF_SERVICE, 1)
        self._send(_Command.SET_OPTION, request)

    def resolve_address(self, destination: IpAddress | GidAddress, timeout: float) -> None:
        ends = self._local.pack(), destination.pack()
        request = _RESOLVE_ADDR.pack(self._id, milliseconds(timeout), *map(len, ends), *ends)
        self._send(_Command.RESOLVE_ADDR, request)

    def resolve_route(self, timeout: float) -> None:
        self._send(_Command.RESOLVE_ROUTE, _RESOLVE_ROUTE.pack(self._id, milliseconds(timeout)))

    async def next_event(self, deadline: float, what: str) -> Event:
        if event := await self._waiters.until(self._poll, deadline):
            return event
        raise Timeout(f"rdma_cm did not {what} in time")

    def route(self) -> RoceRoute:
        guid, port_number = self._query(_QUERY_ADDR, _ADDRESSES)
        hop_limit, traffic_class, sl, lifetime = self._query(_QUERY_PATH, _PATH)
        return RoceRoute(guid, port_number, hop_limit, traffic_class, sl & 0xF, lifetime & 0x3F)

    def close(self) -> None:
        self._source.close()
        super().close()

    __del__ = close

    def _poll(self) -> Event | None:
        reply = ffi.new("char[]", _EVENT.size)
        try:
            self._send(_Command.GET_EVENT, _GET_EVENT.pack(_at(reply)), reply)
        except BlockingIOError:
            return None
        kind, status = _EVENT.unpack(ffi.buffer(reply))
        return Event(EventType(kind), status)

    def _query(self, option: int, layout: struct.Struct) -> tuple[int, ...]:
        reply = ffi.new("char[]", layout.size)
        self._send(_Command.QUERY, _QUERY.pack(_at(reply), self._id, option), reply)
        return layout.unpack(ffi.buffer(reply))

    def _send(self, command: _Command, request: bytes, reply: bytes = b"") -> None:
        """The kernel writes the reply to the address that the request holds."""
        with system_errors(f"rdma_cm refuses {command.name}"):
            os.write(self.fileno(), _HEADER.pack(command, len(request), len(reply)) + request)


def _at(pointer: object) -> int:
    return int(ffi.cast("uintptr_t", pointer))
