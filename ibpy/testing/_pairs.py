"""Two queue pairs that are ready to talk to each other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ibpy.verbs import CompletionQueue, Device, Endpoint, ProtectionDomain, QPType, QueuePair


@dataclass(frozen=True)
class End:
    """One side of a pair. It shares no protection domain and no completion queue with the other."""

    qp: QueuePair

    @property
    def pd(self) -> ProtectionDomain:
        return self.qp.pd

    @property
    def send_cq(self) -> CompletionQueue:
        return self.qp.send_cq

    @property
    def recv_cq(self) -> CompletionQueue:
        return self.qp.recv_cq

    @property
    def device(self) -> Device:
        return self.pd.device

    @property
    def endpoint(self) -> Endpoint:
        """What the other end of a UD pair passes as `to=`."""
        return self.qp.endpoint


class Pair(NamedTuple):
    a: End
    b: End


@contextmanager
def pair_on(first: Device, second: Device, kind: QPType) -> Iterator[Pair]:
    from ibpy.lab._internal import connected, own_queues

    with connected(own_queues(first), own_queues(second), kind) as (a, b):
        yield Pair(End(a), End(b))
