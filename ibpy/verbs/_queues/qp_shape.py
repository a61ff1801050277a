"""What is fixed when a queue pair is made: the sizes of its queues and what it can post."""

from __future__ import annotations

import errno
from bisect import bisect_left
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ibpy._errors import Error, InvalidArgument, NotSupported, VerbsError
from ibpy._text import in_range
from ibpy.verbs._enums import Feature, QPType, WorkOpcode
from ibpy.verbs._failures import make
from ibpy.verbs._shim import ffi

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device
    from ibpy.verbs._queues.qp import QueuePair

REQUEST_SIZE = 64  # the least that a device spends on one

_USUAL_PIECES = 2  # a header and a payload fit the smallest descriptor of limit devices
_USUAL_INLINE = 64
_ALL, _CONNECTED, _RELIABLE = tuple(QPType), (QPType.RC, QPType.UC), (QPType.RC,)
_OPERATIONS: dict[int, tuple[str, tuple[QPType, ...], Feature | None]] = {
    WorkOpcode.SEND: ("a send", _ALL, None),
    WorkOpcode.SEND_WITH_IMM: ("immediate data", _ALL, Feature.IMMEDIATE),
    WorkOpcode.SEND_WITH_INV: ("a send with invalidate", _RELIABLE, None),
    WorkOpcode.RDMA_WRITE: ("an RDMA write", _CONNECTED, None),
    WorkOpcode.RDMA_WRITE_WITH_IMM: ("an RDMA write", _CONNECTED, Feature.IMMEDIATE),
    WorkOpcode.RDMA_READ: ("an RDMA read", _RELIABLE, None),
    WorkOpcode.ATOMIC_CMP_AND_SWP: ("an atomic", _RELIABLE, Feature.ATOMICS),
    WorkOpcode.ATOMIC_FETCH_AND_ADD: ("an atomic", _RELIABLE, Feature.ATOMICS),
    WorkOpcode.BIND_MW: ("binding a window", _CONNECTED, Feature.MEMORY_WINDOWS),
    WorkOpcode.LOCAL_INV: ("invalidating a window", _CONNECTED, Feature.MEMORY_WINDOWS),
}


class Shape(NamedTuple):
    """The sizes as the caller gave them. None leaves the choice to us."""

    max_send_wr: int
    max_recv_wr: int
    max_send_sge: int | None
    max_recv_sge: int | None
    max_inline_data: int | None


def make_qp(qp: QueuePair, shape: Shape) -> Any:
    """Checks `shape` against the device, records it on `qp`, and returns the `struct ibv_qp`."""
    device, limits = qp.pd.device, qp.pd.device.limits

    def pieces(name: str, wanted: int | None) -> int:
        if wanted is None:
            return min(_USUAL_PIECES, limits.max_sge)
        return device._within_limit(name, wanted, 1, limits.max_sge)

    qp.max_send_wr = device._within_limit("max_send_wr", shape.max_send_wr, 0, limits.max_qp_wr)
    qp.max_recv_wr = device._within_limit("max_recv_wr", shape.max_recv_wr, 0, limits.max_qp_wr)
    qp.max_send_sge = pieces("max_send_sge", shape.max_send_sge)
    qp.max_recv_sge = pieces("max_recv_sge", shape.max_recv_sge)
    if qp.srq is not None:
        qp.max_recv_wr = qp.max_recv_sge = 0
    inline = shape.max_inline_data
    qp.max_inline_data = asked = in_range(
        "max_inline_data", _USUAL_INLINE if inline is None else inline, 0, 2**31 - 1
    )

    # No attribute tells how much a device can inline, so the only way to ask is to try.
    try:
        return _try_making(qp)
    except NotSupported:
        raise device._lacks(_name_of(qp.type)) from None
    except VerbsError as error:
        if error.errno != errno.EINVAL or not qp.max_inline_data:
            raise
    qp.max_inline_data = 0
    native = _try_making(qp)
    if inline is None:
        return native
    qp._destroy_native(device._library, "ibv_destroy_qp")
    limit = bisect_left(range(1, asked), True, key=partial(_is_too_much_inline, qp))
    raise InvalidArgument(f"max_inline_data is {inline}, but {device} allows at most {limit}")


def _is_too_much_inline(qp: QueuePair, size: int) -> bool:
    qp.max_inline_data = size
    try:
        _try_making(qp)
    except VerbsError:
        return True
    qp._destroy_native(qp.pd.device._library, "ibv_destroy_qp")
    return False


def _name_of(qp_type: QPType) -> str:
    return "RC queue pairs" if qp_type == QPType.RC else Feature[qp_type.name].value


def _try_making(qp: QueuePair) -> Any:
    wanted = ffi.new("struct ibv_qp_init_attr *")
    wanted.qp_type = qp.type
    wanted.send_cq, wanted.recv_cq = qp.send_cq._native, qp.recv_cq._native
    wanted.cap.max_send_wr, wanted.cap.max_send_sge = max(qp.max_send_wr, 1), qp.max_send_sge
    wanted.cap.max_inline_data = qp.max_inline_data
    if qp.srq is None:
        wanted.cap.max_recv_wr, wanted.cap.max_recv_sge = max(qp.max_recv_wr, 1), qp.max_recv_sge
    else:
        wanted.srq = qp.srq._native
    pins = (qp.max_send_wr + qp.max_recv_wr) * REQUEST_SIZE
    return make(qp, qp.pd.device._library, "ibv_create_qp", qp.pd, qp.pd._native, wanted, pins=pins)


def postable_opcodes(device: Device, qp_type: QPType) -> int:
    return sum(
        1 << opcode
        for opcode, (_, types, feature) in _OPERATIONS.items()
        if qp_type in types and (feature is None or device.supports(feature))
    )


def why_not_postable(qp: QueuePair, opcode: int) -> Error:
    operation, types, feature = _OPERATIONS[opcode]
    if feature and qp.type in types:
        return qp.pd.device._lacks(feature.value)
    kinds = " or ".join(map(str, types))
    return NotSupported(errno.EOPNOTSUPP, f"{operation}: not supported by {qp}; use an {kinds} QP")
