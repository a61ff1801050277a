"""A port and its tables. They change while a program runs, so nothing here is remembered."""

from __future__ import annotations

import errno
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ibpy._errors import StateError
from ibpy.verbs._enums import GidType, LinkLayer, PortState, Transport
from ibpy.verbs._failures import call, verb_error
from ibpy.verbs._identifiers import (
    DEFAULT_PKEY,
    FULL_MEMBER,
    Gid,
    GidLike,
    parse_pkey,
    same_partition,
)
from ibpy.verbs._path import MTU_BY_CODE
from ibpy.verbs._shim import ffi, lib

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device

_LANES = {1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
_LANE_GBPS = {1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, 128: 100, 256: 200}
_NDR = 128  # also stands for all that is faster
_GRH_REQUIRED = 1
_USUAL_GID_COUNT = 32


@dataclass(frozen=True, slots=True, kw_only=True)
class PortInfo:
    """A port at one moment. MTUs are in bytes."""

    state: PortState
    link_layer: LinkLayer
    active_mtu: int
    max_mtu: int
    max_message: int
    rate_gbps: float
    lid: int
    lmc: int
    sm_lid: int
    sm_sl: int
    grh_required: bool


@dataclass(frozen=True, slots=True)
class GidEntry:
    """One row of a port's GID table. `ifindex` is that of its network device, or 0."""

    index: int
    gid: Gid
    type: GidType
    ifindex: int

    def __str__(self) -> str:
        return f"{self.index}: {self.gid} ({self.type})"


@dataclass(frozen=True, slots=True)
class Port:
    """One port of an open device. Every call asks the device afresh."""

    device: Device
    number: int

    def __str__(self) -> str:
        return f"{self.device} port {self.number}"

    @property
    def state(self) -> PortState:
        """Short for `query().state`."""
        return PortState(self._attributes().state)

    def query(self) -> PortInfo:
        """Its state, addresses and MTU."""
        port, device = self._attributes(), self.device
        if (speed := port.active_speed) == _NDR:
            with device._hold():
                speed = lib.shim_lane_speed(device._native, self.number) or speed
        # Old kernels name no link layer for InfiniBand. Nor does EFA, which has GIDs and no LIDs.
        efa = device.transport == Transport.UNSPECIFIED
        unnamed = LinkLayer.ETHERNET if efa else LinkLayer.INFINIBAND
        return PortInfo(
            state=PortState(port.state),
            link_layer=LinkLayer(port.link_layer or unnamed),
            active_mtu=MTU_BY_CODE.get(port.active_mtu, 256),
            max_mtu=MTU_BY_CODE.get(port.max_mtu, 256),
            max_message=port.max_msg_sz,
            rate_gbps=_LANES.get(port.active_width, 0) * _LANE_GBPS.get(speed, 0),
            lid=port.lid,
            lmc=port.lmc,
            sm_lid=port.sm_lid,
            sm_sl=port.sm_sl,
            grh_required=bool(port.flags & _GRH_REQUIRED),
        )

    def require_active(self) -> PortInfo:
        """Like `query`, but raises StateError unless the port can carry data."""
        info = self.query()
        if info.state in (PortState.ACTIVE, PortState.ACTIVE_DEFER):
            return info
        if info.link_layer == LinkLayer.ETHERNET:
            fix = "bring its network interface up"
        elif info.state == PortState.DOWN:
            fix = "check its cable and switch"
        else:
            fix = "start a subnet manager such as opensm"
        raise StateError(errno.ENETDOWN, f"{self} is {info.state}, not ACTIVE; {fix}")

    def gids(self) -> list[GidEntry]:
        """The rows of its GID table that are in use."""
        count, rows = self._gid_rows(_USUAL_GID_COUNT)
        if count == -errno.EINVAL:  # they did not fit
            count, rows = self._gid_rows(
                sum(p._attributes().gid_tbl_len for p in self.device.ports)
            )
        if count < 0:
            raise verb_error("ibv_query_gid_table", self, -count)
        return [
            GidEntry(
                row.gid_index, Gid(bytes(row.gid.raw)), GidType(row.gid_type), row.ndev_ifindex
            )
            for row in rows[0:count]
            if row.port_num == self.number
        ]

    def select_gid(
        self,
        *,
        address: GidLike | None = None,
        peer: GidLike | None = None,
        index: int | None = None,
    ) -> GidEntry:
        """The GID to send from: row `index`, or the one for `address`, or the best for `peer`.

        RoCE v2 goes before v1, and IPv4 before global IPv6 before link-local. An address in
        another network namespace goes last. The `gid_index` of `ibpy.open` overrides that order.

        Raises:
            StateError: the table has no such entry.
        """
        table = self.gids()
        if self.device.transport == Transport.IWARP:
            address = None  # its one GID is the MAC address
        gid = None if address is None else Gid(address)
        fitting = [entry for entry in table if gid in (None, entry.gid)]
        if index is None and (gid is None or any(map(self._is_pinned, fitting))):
            index = self.device._gid_index
        fitting = [entry for entry in fitting if index in (None, entry.index)]
        if not fitting:
            wanted = "GID" if gid is None else f"GID {gid}"
            wanted += "" if index is None else f" at index {index}"
            rows = ", ".join(map(str, table))
            fix = f"its table holds {rows}" if table else "give its network interface an address"
            raise StateError(errno.EADDRNOTAVAIL, f"{self} has no {wanted}; {fix}")
        return best_gid(fitting, None if peer is None else Gid(peer))

    def pkeys(self) -> list[int]:
        """Its P_Key table, by index. An unused row is 0."""
        return list(self._pkeys())

    def pkey_index(self, pkey: int | str) -> int:
        """The row for that partition, whichever kind of member `pkey` names. Full goes first.

        Raises:
            StateError: the port is not in the partition.
        """
        wanted, table = parse_pkey(pkey), []
        for index, entry in enumerate(self._pkeys()):
            if entry == wanted | FULL_MEMBER:
                return index
            table.append(entry)
        for index, entry in enumerate(table or [DEFAULT_PKEY]):  # iWARP has no table
            if same_partition(entry, wanted):
                return index
        rows = ", ".join(f"{entry:#06x}" for entry in table if entry & ~FULL_MEMBER)
        raise StateError(
            errno.ENOENT,
            f"{self} is not in partition {wanted:#06x}; its P_Key table holds {rows or 'nothing'}",
        )

    def _pkey_at(self, index: int) -> int:
        entry = next((pkey for i, pkey in enumerate(self._pkeys()) if i == index), 0)
        return entry if entry & ~FULL_MEMBER else DEFAULT_PKEY

    def _is_pinned(self, entry: GidEntry) -> bool:
        return entry.index == self.device._gid_index

    def _attributes(self) -> Any:
        attributes = ffi.new("struct ibv_port_attr *")
        self._call("ibv_query_port", ffi.cast("struct _compat_ibv_port_attr *", attributes))
        return attributes

    def _gid_rows(self, room: int) -> tuple[int, Any]:
        device, rows = self.device, ffi.new("struct ibv_gid_entry[]", room)
        with device._hold():
            query = device._library._ibv_query_gid_table
            return query(device._native, rows, room, 0, ffi.sizeof(rows[0])), rows

    def _pkeys(self) -> Iterator[int]:
        entry = ffi.new("__be16 *")
        for index in range(self._attributes().pkey_tbl_len):
            self._call("ibv_query_pkey", index, entry)
            yield socket.ntohs(entry[0])

    def _call(self, verb: str, *arguments: object) -> None:
        with self.device._hold():
            call(self.device._library, verb, self, self.device._native, self.number, *arguments)


def can_reach(source: Gid, peer: Gid) -> bool:
    """Whether RoCE can send between the two: one IP version, and link-local only to its like."""
    ours, theirs = source.ip, peer.ip
    return ours.version == theirs.version and (
        theirs.is_multicast or ours.version == 4 or ours.is_link_local == theirs.is_link_local
    )


def is_foreign(entry: GidEntry) -> bool:
    """Whether its address is in another network namespace. The table lists those of all."""
    if not entry.ifindex or entry.type == GidType.IB:
        return False
    ip = entry.gid.ip
    family, scope = (
        (socket.AF_INET, ()) if ip.version == 4 else (socket.AF_INET6, (0, entry.ifindex))
    )
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((str(ip), 0, *scope))
    except OSError as error:
        return error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV)
    return False


def best_gid(entries: Sequence[GidEntry], peer: Gid | None) -> GidEntry:
    def flaws(entry: GidEntry) -> tuple[int, ...]:
        if entry.type == GidType.IB:
            return (entry.index,)
        ip = entry.gid.ip
        distance = (int.from_bytes(entry.gid) ^ int.from_bytes(peer)).bit_length() if peer else 0
        return (
            peer is not None and not can_reach(entry.gid, peer),
            entry.type != GidType.ROCE_V2,
            ip.is_link_local,
            ip.version,
            distance,
            entry.index,
        )

    best, *others = sorted(entries, key=flaws)
    if not others or not is_foreign(best):
        return best
    usable = (entry for entry in others if peer is None or can_reach(entry.gid, peer))
    return next((entry for entry in usable if not is_foreign(entry)), best)
