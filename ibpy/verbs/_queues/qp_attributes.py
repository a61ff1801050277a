"""The attributes of a queue pair, named as in `struct ibv_qp_attr`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from ibpy._errors import NotSupported
from ibpy._text import in_range
from ibpy.verbs._addressing.routing import fill_address
from ibpy.verbs._devices.port import Port
from ibpy.verbs._enums import Access, QPState
from ibpy.verbs._failures import call
from ibpy.verbs._identifiers import Gid
from ibpy.verbs._path import MTU_BY_CODE, Path, mtu_code
from ibpy.verbs._resource import expect
from ibpy.verbs._shim import ffi

STATE, PKEY_INDEX = 1 << 0, 1 << 4
# For each attribute, its bit in `enum ibv_qp_attr_mask` and its largest value.
_FIELDS = {
    "cur_qp_state": (1 << 1, QPState.ERR),
    "en_sqd_async_notify": (1 << 2, 1),
    "qp_access_flags": (1 << 3, 0xF),
    "pkey_index": (1 << 4, 0xFFFF),
    "port_num": (1 << 5, 0xFF),
    "qkey": (1 << 6, 2**32 - 1),
    "path": (1 << 7, 0),
    "path_mtu": (1 << 8, 0),
    "timeout": (1 << 9, 31),
    "retry_cnt": (1 << 10, 7),
    "rnr_retry": (1 << 11, 7),
    "rq_psn": (1 << 12, 2**24 - 1),
    "max_rd_atomic": (1 << 13, 0xFF),
    "alt_path": (1 << 14, 0),
    "alt_pkey_index": (1 << 14, 0xFFFF),
    "alt_port_num": (1 << 14, 0xFF),
    "alt_timeout": (1 << 14, 31),
    "min_rnr_timer": (1 << 15, 31),
    "sq_psn": (1 << 16, 2**24 - 1),
    "max_dest_rd_atomic": (1 << 17, 0xFF),
    "path_mig_state": (1 << 18, 2),
    "dest_qp_num": (1 << 20, 2**24 - 1),
    "rate_limit": (1 << 25, 2**32 - 1),
}
_EVERYTHING = (1 << 21) - 1
_OF_ANY_QP = STATE | sum(_FIELDS[name][0] for name in ("pkey_index", "port_num", "qkey", "sq_psn"))


class Changes(TypedDict, total=False):
    """What `QueuePair.modify` can set. `path` is the address vector; `path_mtu` is in bytes."""

    cur_qp_state: QPState
    en_sqd_async_notify: bool
    qp_access_flags: Access
    pkey_index: int
    port_num: int
    qkey: int
    path: Path
    path_mtu: int
    timeout: int
    retry_cnt: int
    rnr_retry: int
    rq_psn: int
    max_rd_atomic: int
    alt_path: Path
    alt_pkey_index: int
    alt_port_num: int
    alt_timeout: int
    min_rnr_timer: int
    sq_psn: int
    max_dest_rd_atomic: int
    path_mig_state: int
    dest_qp_num: int
    rate_limit: int


@dataclass(frozen=True, slots=True, kw_only=True)
class QPAttributes:
    """What the device says of a queue pair. `path_mtu` is in bytes, and 0 before it is set."""

    state: QPState
    qp_access_flags: Access
    path_mtu: int
    dgid: Gid
    sgid_index: int
    traffic_class: int
    hop_limit: int
    dlid: int
    sl: int
    port_num: int
    pkey_index: int
    qkey: int
    dest_qp_num: int
    rq_psn: int
    sq_psn: int
    timeout: int
    retry_cnt: int
    rnr_retry: int
    min_rnr_timer: int
    max_rd_atomic: int
    max_dest_rd_atomic: int
    path_mig_state: int
    sq_draining: int


def names_in(mask: int) -> set[str]:
    return {name for name, (bit, _) in _FIELDS.items() if mask & bit and not _is_alt_detail(name)}


def _is_alt_detail(name: str) -> bool:
    return name.startswith("alt_") and name != "alt_path"


def encode(
    port: Port, state: QPState | None, changes: Mapping[str, Any], gid_index: int | None
) -> tuple[Any, int]:
    """Returns a `struct ibv_qp_attr` and its mask."""
    native, mask = ffi.new("struct ibv_qp_attr *"), 0
    native.alt_port_num = port.number
    if state is not None:
        native.qp_state, mask = in_range("state", state, 0, QPState.ERR), STATE
    for name, value in changes.items():
        if name not in _FIELDS:
            raise TypeError(f"a QP has no attribute {name!r}; choose from {', '.join(_FIELDS)}")
        bit, largest = _FIELDS[name]
        mask |= bit
        if name == "path":
            expect(name, value, Path)
            fill_address(native.ah_attr, port, value, gid_index)
        elif name == "alt_path":
            expect(name, value, Path)
            alternate = Port(port.device, changes.get("alt_port_num", port.number))
            fill_address(native.alt_ah_attr, alternate, value)
        elif name == "path_mtu":
            native.path_mtu = mtu_code(value)
        else:
            setattr(native, name, in_range(name, value, 0, largest))
    return native, mask


def to_error() -> tuple[Any, int]:
    return ffi.new("struct ibv_qp_attr *", {"qp_state": QPState.ERR}), STATE


def query(library: Any, qp: Any, subject: object, mask: int = _EVERYTHING) -> Any:
    """Returns the `struct ibv_qp_attr` of the `struct ibv_qp`."""
    native, unused = ffi.new("struct ibv_qp_attr *"), ffi.new("struct ibv_qp_init_attr *")
    try:
        call(library, "ibv_query_qp", subject, qp, native, mask, unused)
    except NotSupported:
        if mask != _EVERYTHING:
            raise
        return query(library, qp, subject, _OF_ANY_QP)  # EFA refuses to be asked for more
    return native


def decode(native: Any) -> QPAttributes:
    vector = native.ah_attr
    special = {
        "state": QPState(native.qp_state),
        "qp_access_flags": Access(native.qp_access_flags),
        "path_mtu": MTU_BY_CODE.get(native.path_mtu, 0),
        "dgid": Gid(bytes(vector.grh.dgid.raw)),
        "sgid_index": vector.grh.sgid_index,
        "traffic_class": vector.grh.traffic_class,
        "hop_limit": vector.grh.hop_limit,
        "dlid": vector.dlid,
        "sl": vector.sl,
    }
    plain = {name: getattr(native, name) for name in QPAttributes.__slots__ if name not in special}
    return QPAttributes(**special, **plain)
