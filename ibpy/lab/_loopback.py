"""Two queue pairs of one device, connected in whichever way that device needs."""

from __future__ import annotations

import errno
import fcntl
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ibpy.verbs import Device, Feature, QPType, QueuePair, StateError
from ibpy.verbs._internal import interface_of

_SIOCGIFADDR = 0x8915
_CONNECT_OPTIONS = "retry_count", "rnr_retry"
_TIMEOUT = 60


def own_queues(device: Device, depth: int = 128) -> dict[str, Any]:
    """The options for an end that shares no PD and no CQ."""
    return {
        "pd": device.alloc_pd(),
        "send_cq": device.create_cq(depth),
        "recv_cq": device.create_cq(depth),
        "max_send_wr": depth,
        "max_recv_wr": depth,
    }


@contextmanager
def connected(
    first: dict[str, Any], second: dict[str, Any], kind: QPType = QPType.RC
) -> Iterator[tuple[QueuePair, QueuePair]]:
    """Each end's options are its `pd`, those of `create_qp`, `retry_count` and `rnr_retry`."""
    device = first["pd"].device
    if kind != QPType.RC or device.supports(Feature.DIRECT_CONNECT):
        with _create(kind, first) as a, _create(kind, second) as b:
            for qp, peer, options in (a, b, first), (b, a, second):
                qp.connect(
                    peer.endpoint, **{k: options[k] for k in _CONNECT_OPTIONS if k in options}
                )
            yield a, b
        return

    from ibpy import cm

    with (
        cm.listen((address_of(device), 0), provider="rdmacm", **second) as listener,
        cm.connect(listener.address, provider="rdmacm", timeout=_TIMEOUT, **first) as client,
        listener.accept(timeout=_TIMEOUT) as server,
    ):
        yield client.qp, server.qp


def _create(kind: QPType, options: dict[str, Any]) -> QueuePair:
    others = {k: v for k, v in options.items() if k not in ("pd", *_CONNECT_OPTIONS)}
    qp: QueuePair = options["pd"].create_qp(kind, **others)
    return qp


def address_of(device: Device) -> str:
    """The IPv4 address of the network interface beneath a RoCE or iWARP device."""
    return address_of_interface(interface_of(device.port.select_gid()) or "", str(device))


def address_of_interface(interface: str, device: str = "the device") -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        try:
            reply = fcntl.ioctl(handle, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))
        except OSError:
            raise StateError(
                errno.EADDRNOTAVAIL,
                f"the network interface of {device} has no IPv4 address; "
                f"add one with `ip address add ADDRESS dev {interface or 'INTERFACE'}`",
            ) from None
    return socket.inet_ntoa(reply[20:24])
