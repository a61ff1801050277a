"""A connection being made. It outlives a provider that gives up, so `setup` runs only once."""

from __future__ import annotations

import errno
import threading
from typing import TypeVar

from ibpy._errors import ClosedError
from ibpy._rdmacm import IpAddress, Unavailable
from ibpy._runtime import workers
from ibpy.cm._connection import Connection, log
from ibpy.cm._devices import SharedDevice
from ibpy.cm._errors import Reject
from ibpy.cm._provider import Link, Provider
from ibpy.cm._settings import Callback, Settings
from ibpy.cm._timer import HandshakeTimer
from ibpy.verbs import CompletionQueue, Device, QPType, QueuePair
from ibpy.verbs._internal import Resource

ResourceT = TypeVar("ResourceT", bound=Resource)


class SetupFailed(Exception):
    """Carries the error of a client's `setup`, as its cause, past the rules for falling back."""


class ConnectionBuilder:
    """Owns all that is made for a connection until `finish`, and `close` releases it."""

    def __init__(self, settings: Settings, timer: HandshakeTimer | None = None) -> None:
        self.settings = settings
        self.timer = timer or HandshakeTimer(None)
        self.fallback_reason: str | None = None
        self.has_request = False
        """On a listener: the client has made a valid request, and proved any secret."""
        self.setup_thread: threading.Thread | None = None
        self._owned: list[Resource] = []
        self._device: Device | None = None
        self._connection: Connection | None = None

    @property
    def device(self) -> Device | None:
        """The device that the caller named, or that the queue pair is on already."""
        if self._device is None and self.settings.device is not None:
            self.use_device(self.settings.device)
        return self._device

    def require_usable(self, provider: Provider) -> None:
        if self.settings.key is not None and not provider.checks_secret:
            why = f"a secret is set, and {provider.title} cannot check one"
            raise Unavailable(errno.EOPNOTSUPP, why)

    def use_device(self, wanted: Device | str | None) -> Device:
        self._device = self._own(SharedDevice(wanted)).device
        return self._device

    def start_over(self) -> None:
        """Lets the next address or provider pick its own device, if no queue pair exists yet."""
        if self._connection is None and self.settings.device is None:
            self._device = None

    async def prepare(
        self, provider: str, peer: IpAddress, pkey: int | None, request: bytes | None = None
    ) -> Connection:
        """Makes the queue pair and runs `setup`. Only a listener has the peer's `request` yet."""
        is_new = self._connection is None
        conn = self._connection = self._connection or Connection(self.make_qp(pkey), self._owned)
        conn.provider = provider  # type: ignore[assignment]
        conn.fallback_reason = self.fallback_reason
        conn.peer = peer.host, peer.port
        if request is not None:
            self.has_request = True
            conn.private_data, conn.reply = request, self.settings.private_data
        if is_new and (setup := self.settings.setup):
            if request is None:
                _set_up_client(setup, conn)
            else:
                await workers.call(self._set_up_server, setup, conn)
        return conn

    def make_qp(self, pkey: int | None) -> QueuePair:
        settings, own = self.settings, self._own
        device = self.device
        assert device is not None
        pd = own(device.alloc_pd()) if settings.pd is None else settings.pd
        send_cq, recv_cq = self._make_cqs(device)
        qp = pd.create_qp(
            QPType.RC,
            send_cq=send_cq,
            recv_cq=recv_cq,
            srq=settings.srq,
            max_send_wr=settings.max_send_wr,
            max_recv_wr=settings.max_recv_wr,
            max_send_sge=settings.max_send_sge,
            max_recv_sge=settings.max_recv_sge,
            max_inline_data=settings.max_inline_data,
            pkey=pkey,
        )
        return own(qp)

    def finish(self, link: Link) -> Connection:
        assert self._connection is not None
        self._connection._start(link)
        return self._connection

    def close(self) -> None:
        if self._connection:
            self._connection._abandon()
        while self._owned:
            self._owned.pop().close()

    def _own(self, resource: ResourceT) -> ResourceT:
        self._owned.append(resource)
        return resource

    def _make_cqs(self, device: Device) -> tuple[CompletionQueue, CompletionQueue]:
        def given_or_new(given: CompletionQueue | None, size: int) -> CompletionQueue:
            if given is not None:
                return given
            return self._own(device.create_cq(max(size, 1)))

        settings = self.settings
        sends = settings.max_send_wr
        receives = settings.max_recv_wr if settings.srq is None else settings.srq.max_wr
        if settings.split_cqs or settings.send_cq is not None or settings.recv_cq is not None:
            return given_or_new(settings.send_cq, sends), given_or_new(settings.recv_cq, receives)
        shared = given_or_new(None, sends + receives)
        return shared, shared

    def _set_up_server(self, setup: Callback, conn: Connection) -> None:
        self.setup_thread = threading.current_thread()
        try:
            setup(conn)
        except Reject:
            raise
        except BaseException as error:
            log.exception("setup failed for the client at %s:%d", *conn.peer)
            raise Reject("the listener's setup failed") from error
        finally:
            self.setup_thread = None
        if conn.closed:
            raise Reject


def _set_up_client(setup: Callback, conn: Connection) -> None:
    try:
        setup(conn)
    except Exception as error:
        raise SetupFailed from error
    if conn.closed:
        raise ClosedError("setup closed the connection")
