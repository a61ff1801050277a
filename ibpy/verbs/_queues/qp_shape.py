"""What is fixed when a queue pair is made: the sizes of its queues and what it can post."""

from __future__ import annotations

import errno
from bisect import bisect_left
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ibpy._errors import Error, InvalidArgument, NotSupported, VerbsError
from ibpy._text import in_range
from ibpy.verbs._enums import Feature, LinkLayer, QPType, Transport, WorkOpcode
from ibpy.verbs._failures import make, verb_error
from ibpy.verbs._queues import qp_attributes
from ibpy.verbs._shim import ffi

if TYPE_CHECKING:
    from ibpy.verbs import _ring
    from ibpy.verbs._devices.device import Device
    from ibpy.verbs._queues.qp import QueuePair

REQUEST_SIZE = 64  # the least that a device spends on one

_USUAL_PIECES = 2  # a header and a payload fit the smallest descriptor of limit devices
_USUAL_INLINE = 64, 32, 0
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
    WorkOpcode.BIND_MW: ("binding a window", _CONNECTED, None),
    WorkOpcode.LOCAL_INV: ("invalidating a window", _CONNECTED, None),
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

    inline = shape.max_inline_data
    sizes = {
        "max_send_sge": pieces("max_send_sge", shape.max_send_sge),
        "max_recv_sge": pieces("max_recv_sge", shape.max_recv_sge),
        "max_send_wr": device._within_limit("max_send_wr", shape.max_send_wr, 0, limits.max_qp_wr),
        "max_recv_wr": device._within_limit("max_recv_wr", shape.max_recv_wr, 0, limits.max_qp_wr),
        "max_inline_data": 0
        if inline is None
        else in_range("max_inline_data", inline, 0, 2**31 - 1),
    }
    if qp.srq is not None:
        sizes |= {"max_recv_wr": 0, "max_recv_sge": 0}

    # No attribute tells how much a device can inline, so the only way to ask is to try.
    for asked in _USUAL_INLINE if inline is None else [inline]:
        if (granted := _try_making(qp, sizes | {"max_inline_data": asked})) is None:
            continue
        if inline is None or granted == inline:
            for name, size in (sizes | {"max_inline_data": granted}).items():
                setattr(qp, name, size)
            return qp._native
        qp._destroy_native(device._library, "ibv_destroy_qp")
    raise _why_refused(qp, sizes)


def _why_refused(qp: QueuePair, sizes: dict[str, int]) -> Error:
    """Grows the smallest QP by one size at a time. mlx5 allows fewer requests if they are large."""
    device, fitting = qp.pd.device, dict.fromkeys(sizes, 1) | {"max_inline_data": 0}
    if not _fits(qp, fitting):
        return device._lacks(Feature[qp.type.name].value)

    def is_too_large(name: str, size: int) -> bool:
        return not _fits(qp, fitting | {name: size})

    for name, size in sizes.items():
        if is_too_large(name, size):
            limit = bisect_left(range(1, size), True, key=partial(is_too_large, name))
            return InvalidArgument(
                f"{name} is {size}, but with the other sizes {device} allows at most {limit}"
            )
        fitting[name] = size
    return verb_error("ibv_create_qp", qp.pd, errno.EINVAL)


def _fits(qp: QueuePair, sizes: dict[str, int]) -> bool:
    granted = _try_making(qp, sizes)
    qp._destroy_native(qp.pd.device._library, "ibv_destroy_qp")
    return granted == sizes["max_inline_data"]


def _try_making(qp: QueuePair, sizes: dict[str, int]) -> int | None:
    """Returns how many of the inline bytes it has, or None if the device refuses the sizes."""
    device, wanted = qp.pd.device, ffi.new("struct ibv_qp_init_attr *", {"cap": sizes})
    wanted.qp_type, wanted.sq_sig_all = qp.type, device._capabilities.signals_every_send
    wanted.send_cq, wanted.recv_cq = qp.send_cq._native, qp.recv_cq._native
    wanted.cap.max_send_wr = max(sizes["max_send_wr"], 1)
    if qp.srq is None:
        wanted.cap.max_recv_wr = max(sizes["max_recv_wr"], 1)
    else:
        wanted.srq = qp.srq._native
    pins = (sizes["max_send_wr"] + sizes["max_recv_wr"]) * REQUEST_SIZE
    try:
        make(qp, device._library, "ibv_create_qp", qp.pd, qp.pd._native, wanted, pins=pins)
    except NotSupported:
        raise device._lacks(Feature[qp.type.name].value) from None
    except VerbsError:
        if ffi.errno not in (errno.EINVAL, 0):  # bnxt_re refuses without saying why
            raise
        return None
    if not sizes["max_inline_data"] or _may_ignore_inline(qp):
        return 0
    return min(sizes["max_inline_data"], int(wanted.cap.max_inline_data))


def _may_ignore_inline(qp: QueuePair) -> bool:
    """mana accepts any size, and under older kernels shows itself only by having no query."""
    device = qp.pd.device
    try:
        qp_attributes.query(device._library, qp._native, qp, qp_attributes.STATE)
    except NotSupported:
        return True
    return device._capabilities.ignores_inline


def describe_receives(
    queue: _ring.Receiver, device: Device, *, datagrams: bool, messages: bool
) -> None:
    """Tells the ring how the device treats receives, of UD or of connected QPs."""
    infiniband = device.port.query().link_layer == LinkLayer.INFINIBAND
    copies = messages and device._capabilities.copies_short_receives
    iwarp = device.transport == Transport.IWARP
    queue._describe_receives(datagrams or infiniband, infiniband, copies, iwarp)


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
