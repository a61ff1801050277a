"""Lays out the rows from which the ring builds a batch."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from ibpy._errors import InvalidArgument, QueueFull
from ibpy._text import in_range, quoted
from ibpy.verbs import _ring
from ibpy.verbs._enums import Opcode, WorkOpcode

if TYPE_CHECKING:
    from ibpy.verbs._endpoint import Endpoint
    from ibpy.verbs._memory.buffers import Local
    from ibpy.verbs._queues.qp import QueuePair
    from ibpy.verbs._remote import RemoteRegion

T = TypeVar("T")

_POSTED_AS = {
    Opcode.SEND: WorkOpcode.SEND,
    Opcode.RDMA_WRITE: WorkOpcode.RDMA_WRITE,
    Opcode.RDMA_READ: WorkOpcode.RDMA_READ,
}


def receive_batch(
    queue: _ring.Receiver, depth: int, pieces: Iterable[Local], wr_ids: Iterable[int] | None
) -> _ring.Batch:
    items = _at_most(depth, pieces, queue)
    return _ring.new_batch(queue, tuple(zip(items, _numbered(items, wr_ids), strict=True)))


def send_batch(
    qp: QueuePair,
    pieces: Iterable[Local | bytes],
    wr_ids: Iterable[int] | None,
    opcode: Opcode,
    remotes: Iterable[RemoteRegion] | None,
    signal_every: int,
    inline: bool,
    to: _ring.Destination | Endpoint | None,
) -> _ring.Batch:
    if opcode not in _POSTED_AS:
        raise InvalidArgument(f"a batch holds SEND, RDMA_WRITE or RDMA_READ, not {quoted(opcode)}")
    if (remotes is None) != (opcode == Opcode.SEND):
        raise InvalidArgument("remotes= goes with opcode=RDMA_WRITE or RDMA_READ, and only those")
    every = in_range("signal_every", signal_every, 1, 2**31)
    items = _at_most(qp.max_send_wr, pieces, qp)
    for item in items:
        for part in item if isinstance(item, list | tuple) else [item]:
            if not isinstance(part, _ring.Piece | _ring.Region | bytes):
                raise TypeError(
                    f"a batch is posted many times, so it takes registered memory or bytes, not "
                    f"{type(part).__name__}; pass a slice of pd.register(buffer)"
                )
    rows: list[tuple[object, ...]] = [
        (item, wr_id, place % every == 0 or place == len(items), inline, to)
        for place, (item, wr_id) in enumerate(zip(items, _numbered(items, wr_ids), strict=True), 1)
    ]
    if remotes is not None:
        targets = _one_each("remotes", remotes, len(rows))
        rows = [(*row, target) for row, target in zip(rows, targets, strict=True)]
    return _ring.new_batch(qp, tuple(rows), _POSTED_AS[opcode])


def _at_most(depth: int, pieces: Iterable[T], queue: object) -> list[T]:
    if isinstance(pieces, _ring.Piece | _ring.Region | bytes):
        raise TypeError("a batch takes a list with one item for each request")
    items = list(islice(pieces, depth + 1))
    if len(items) > depth:
        raise QueueFull(
            f"the batch has more requests than the {depth} that {queue} holds, so it could never "
            "be posted; split it or create a deeper queue"
        )
    return items


def _numbered(items: Sequence[object], wr_ids: Iterable[int] | None) -> Sequence[int]:
    return range(len(items)) if wr_ids is None else _one_each("wr_ids", wr_ids, len(items))


def _one_each(name: str, values: Iterable[T], count: int) -> list[T]:
    taken = list(islice(values, count + 1))
    if len(taken) != count:
        raise InvalidArgument(f"{name} must have one entry for each of the {count} requests")
    return taken
