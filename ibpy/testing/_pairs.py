"""Two queue pairs that are ready to talk to each other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import ibpy

if TYPE_CHECKING:
    from ibpy.verbs import CompletionQueue, Device, Endpoint, ProtectionDomain, QPType, QueuePair

_DEPTH = 128
_SECONDS_TO_CONNECT = 60
_SIOCGIFADDR = 0x8915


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


def connected(first: Device, second: Device) -> Pair:
    if not first.supports(ibpy.Feature.DIRECT_CONNECT):
        return _through_rdma_cm(first)
    a, b = _new_end(first, ibpy.QPType.RC), _new_end(second, ibpy.QPType.RC)
    a.qp.connect(b.endpoint)
    b.qp.connect(a.endpoint)
    return Pair(a, b)


def unconnected(first: Device, second: Device) -> Pair:
    return Pair(_new_end(first, ibpy.QPType.UD), _new_end(second, ibpy.QPType.UD))


def _new_end(device: Device, kind: QPType) -> End:
    send_cq, recv_cq = device.create_cq(_DEPTH), device.create_cq(_DEPTH)
    pd = device.alloc_pd()
    return End(
        pd.create_qp(kind, send_cq=send_cq, recv_cq=recv_cq, max_send_wr=_DEPTH, max_recv_wr=_DEPTH)
    )


def _through_rdma_cm(device: Device) -> Pair:
    """iWARP has no other way to connect. `a` is the client, which by its rules sends first."""
    from ibpy import cm

    options: dict[str, Any] = {
        "provider": "rdmacm",
        "device": device,
        "split_cqs": True,
        "max_send_wr": _DEPTH,
        "max_recv_wr": _DEPTH,
    }
    with cm.listen((_ip_address(device), 0), **options) as listener:
        client = cm.connect(listener.address, timeout=_SECONDS_TO_CONNECT, **options)
        return Pair(End(client.qp), End(listener.accept(_SECONDS_TO_CONNECT).qp))


def _ip_address(device: Device) -> str:
    import fcntl
    import socket

    interface = socket.if_indextoname(device.port.select_gid().ifindex)
    with socket.socket() as any_socket:
        answer = fcntl.ioctl(any_socket, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))
    return socket.inet_ntoa(answer[20:24])
