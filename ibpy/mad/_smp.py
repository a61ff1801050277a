"""Reads a port's set-up from the port itself, with subnet management packets."""

from __future__ import annotations

import struct
from typing import NamedTuple

from ibpy._errors import Error
from ibpy.mad._agent import Agent
from ibpy.mad._transports.base import state_name
from ibpy.mad._wire import PERMISSIVE_LID, Address, Mad, Method
from ibpy.verbs._internal import MTU_BY_CODE

LID_ROUTED, DIRECTED_ROUTE = (0x01, 1), (0x81, 1)
"""A class and its version."""
LOCAL = PERMISSIVE_LID
"""As a LID, the agent's own port. That takes a directed route, of no hops."""

_PORT_INFO, _PKEY_TABLE = 0x15, 0x16
_DIRECTION_BIT = 0x8000
_NO_HOPS = struct.pack(">8xHH", PERMISSIVE_LID, PERMISSIVE_LID)
_ATTRIBUTE = slice(40, 104)
_PORT_INFO_FIELDS = struct.Struct(">8xQHH12xBxBxB")
_PKEY_BLOCK = struct.Struct(">32H")


class PortInfo(NamedTuple):
    gid_prefix: int
    state: str
    lid: int
    lmc: int
    sm_lid: int
    sm_sl: int
    mtu: int


def port_info(agent: Agent, lid: int) -> PortInfo:
    prefix, own_lid, sm_lid, state, lmc, mtu_and_sl = _PORT_INFO_FIELDS.unpack_from(
        _get(agent, lid, _PORT_INFO)
    )
    mtu, sm_sl = MTU_BY_CODE.get(mtu_and_sl >> 4, 256), mtu_and_sl & 0xF
    return PortInfo(prefix, state_name(state & 0xF), own_lid, lmc & 0x7, sm_lid, sm_sl, mtu)


def pkeys(agent: Agent, lid: int) -> tuple[int, ...]:
    """The first block of 32, without the unused slots at its end."""
    table = list(_PKEY_BLOCK.unpack(_get(agent, lid, _PKEY_TABLE)))
    while table and not table[-1]:
        table.pop()
    return tuple(table)


def _get(agent: Agent, lid: int, attribute: int) -> bytes:
    kind, route = (DIRECTED_ROUTE, _NO_HOPS) if lid == LOCAL else (LID_ROUTED, b"")
    request = Mad(*kind, Method.GET, attribute, route)
    response = agent.request(request, Address(lid, qpn=0, qkey=0), timeout=0.05, retries=40)
    if response.status & ~_DIRECTION_BIT or len(response.data) < _ATTRIBUTE.stop:
        raise Error(f"SMP attribute {attribute:#x} was refused with status {response.status:#06x}")
    return response.data[_ATTRIBUTE]
