"""What the caller asked of `listen` or `connect`, checked once."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict

from ibpy._errors import InvalidArgument
from ibpy._text import in_range, quoted
from ibpy.cm._private_data import BytesLike
from ibpy.verbs import CompletionQueue, Device, Path, ProtectionDomain, SharedReceiveQueue
from ibpy.verbs._internal import expect, mtu_code, parse_pkey, site

if TYPE_CHECKING:
    from ibpy.cm._connection import Connection

ProviderName: TypeAlias = Literal["auto", "rdmacm", "socket"]
Callback: TypeAlias = "Callable[[Connection], object]"


class QueueOptions(TypedDict, total=False):
    """How `listen` and `connect` make each queue pair. What you pass in, you close."""

    pd: ProtectionDomain | None
    """By default each connection has its own, so a peer can reach no other peer's memory."""
    send_cq: CompletionQueue | None
    recv_cq: CompletionQueue | None
    """By default each connection has one CQ, for both directions, that its queues cannot fill."""
    split_cqs: bool
    """Makes a CQ for each direction instead."""
    srq: SharedReceiveQueue | None
    max_send_wr: int
    max_recv_wr: int
    max_send_sge: int | None
    max_recv_sge: int | None
    max_inline_data: int | None
    retry_count: int
    rnr_retry: int
    """How often a send that finds no receive is tried again. The default, 7, is for ever."""
    pkey: int | str | None
    sl: int | None
    """Overrides the service level that the SA or the route gives."""
    mtu: int | None
    """The largest path MTU that this end takes. rdma_cm cannot lower its route's."""
    ack_timeout: int | None
    """4.096 µs * 2 ** n. By default it follows from the path."""
    flow_label: int | None
    """For what this end sends. On RoCE v2 it decides the UDP source port, and so the ECMP path."""


@dataclass(repr=False)
class Settings:
    setup: Callback | None
    private_data: bytes
    device: Device | str | None
    secret: BytesLike | str | None
    traffic_class: int | None = None

    pd: ProtectionDomain | None = None
    send_cq: CompletionQueue | None = None
    recv_cq: CompletionQueue | None = None
    split_cqs: bool = False
    srq: SharedReceiveQueue | None = None
    max_send_wr: int = 128
    max_recv_wr: int = 128
    max_send_sge: int | None = None
    max_recv_sge: int | None = None
    max_inline_data: int | None = None
    retry_count: int = 6
    rnr_retry: int = 7
    pkey: int | str | None = None
    sl: int | None = None
    mtu: int | None = None
    ack_timeout: int | None = None
    flow_label: int | None = None

    def __post_init__(self) -> None:
        if self.setup is not None:
            check_callback("setup", self.setup)
        in_range("retry_count", self.retry_count, 0, 7)
        in_range("rnr_retry", self.rnr_retry, 0, 7)
        for name in ("max_send_wr", "max_recv_wr"):
            in_range(name, getattr(self, name), 0, 2**31 - 1)
        for name, largest in _OPTIONAL_NUMBERS.items():
            if (value := getattr(self, name)) is not None:
                in_range(name, value, 0, largest)
        if self.mtu is not None:
            mtu_code(self.mtu)
        self.sl = site.sl() if self.sl is None else self.sl
        if self.traffic_class is None:
            self.traffic_class = site.traffic_class()
        self._partition = None if self.pkey is None else parse_pkey(self.pkey)
        self.key = self._check_secret()
        self._follow_resources()

    def partition(self, device: Device) -> int | None:
        return self._partition or site.pkey(device.port)

    def override(self, path: Path) -> Path:
        if self.flow_label is not None:
            path = replace(path, flow_label=self.flow_label)
        return path if self.sl is None else replace(path, sl=self.sl, sl_source="override")

    def _check_secret(self) -> bytes | None:
        if self.secret is None:
            return None
        if not isinstance(self.secret, str | BytesLike):
            raise TypeError(f"secret must be text or bytes, not {type(self.secret).__name__}")
        if not self.secret:
            raise InvalidArgument("secret is empty; make one with secrets.token_hex()")
        return self.secret.encode() if isinstance(self.secret, str) else bytes(self.secret)

    def _follow_resources(self) -> None:
        """A resource that the caller brings decides the device, and an SRQ the PD."""
        for name, kind in _RESOURCES.items():
            if (value := getattr(self, name)) is not None:
                expect(name, value, kind)
        if not isinstance(self.device, Device | str | None):
            raise TypeError(f"device must be a name or an open Device, not {quoted(self.device)}")
        if self.srq is not None and self.pd is None:
            self.pd = self.srq.pd
        for name in ("pd", "send_cq", "recv_cq"):
            if (resource := getattr(self, name)) is None:
                continue
            device = resource.device
            if self.device not in (
                None,
                device,
                device.name,
                f"{device.name}:{device.port.number}",
            ):
                raise InvalidArgument(
                    f"{name} was made on another open device ({device.name}); "
                    "device, pd, send_cq and recv_cq must all come from one ibpy.open()"
                )
            self.device = device


_OPTIONAL_NUMBERS = {"traffic_class": 255, "sl": 15, "ack_timeout": 31, "flow_label": 0xFFFFF}
_RESOURCES: dict[str, type] = {
    "pd": ProtectionDomain,
    "send_cq": CompletionQueue,
    "recv_cq": CompletionQueue,
    "srq": SharedReceiveQueue,
}


def known(options: QueueOptions) -> QueueOptions:
    for name in options.keys() - QueueOptions.__annotations__.keys():
        names = ", ".join(QueueOptions.__annotations__)
        raise TypeError(f"unexpected keyword argument {name!r}; the queue options are {names}")
    return options


def check_callback(name: str, callback: object) -> None:
    if not callable(callback) or inspect.iscoroutinefunction(callback):
        raise TypeError(
            f"{name} must be a plain function of the connection, not {quoted(callback)}"
        )
