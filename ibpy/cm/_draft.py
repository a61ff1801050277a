"""A connection in the making. It outlives a provider that gives up, so `setup` runs only once."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Literal, TypeVar

from ibpy._errors import ClosedError, Error
from ibpy._rdmacm import IpAddress
from ibpy._text import printable
from ibpy.cm._connection import Connection, Link, log
from ibpy.cm._devices import Lease
from ibpy.cm._errors import ConnectError, HandshakeError, Reject, Rejected
from ibpy.cm._private_data import Meaning
from ibpy.cm._settings import Settings
from ibpy.cm._waiting import Waiter
from ibpy.verbs import CompletionQueue, Device, QPType, QueuePair
from ibpy.verbs._internal import Resource

ResourceT = TypeVar("ResourceT", bound=Resource)


class Draft:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.fallback_reason: str | None = None
        self._owned = ExitStack()
        self._made: list[Resource] = []
        self._device: Device | None = None
        self._connection: Connection | None = None

    @property
    def device(self) -> Device | None:
        """The device that the caller named, or that the queue pair is on already."""
        if self._device is None and self.settings.device is not None:
            self.use(self.settings.device)
        return self._device

    def use(self, wanted: Device | str | None) -> Device:
        lease = Lease(wanted)
        self._owned.callback(lease.close)
        self._device = lease.device
        return lease.device

    def start_over(self) -> None:
        """Lets the next address or provider pick its own device, if no queue pair exists yet."""
        if self._connection is None:
            self._device = None

    def prepare(
        self,
        waiter: Waiter,
        provider: Literal["rdmacm", "socket"],
        peer: IpAddress,
        pkey: int | None,
        request: bytes | None = None,
    ) -> Connection:
        """Makes the queue pair and runs `setup`. Only a listener has the peer's `request` yet."""
        is_new = self._connection is None
        conn = self._connection = self._connection or Connection(self.make_qp(pkey), self._owned)
        conn.provider, conn.fallback_reason = provider, self.fallback_reason
        conn.peer = peer.host, peer.port
        if request is not None:
            conn.private_data, conn.reply = request, self.settings.private_data
        if is_new and self.settings.setup:
            waiter.step_aside(self._run_setup, conn, request is not None)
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
        for resource in self._made:  # whoever still uses one of these still uses the connection
            vars(resource)["_connection"] = self._connection
        return self._connection

    def close(self) -> None:
        if self._connection:
            self._connection._abandon()
        self._owned.close()

    def _own(self, resource: ResourceT) -> ResourceT:
        self._made.append(self._owned.enter_context(resource))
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

    def _run_setup(self, conn: Connection, on_listener: bool) -> None:
        assert self.settings.setup
        try:
            self.settings.setup(conn)
        except Exception as error:
            if not on_listener:
                raise SetupFailed from error
            if not isinstance(error, Reject):
                log.exception("setup failed for the client at %s:%d", *conn.peer)
                raise Reject("the listener's setup failed") from error
            raise
        if conn.closed:
            raise Reject if on_listener else ClosedError("setup closed the connection")


class SetupFailed(Exception):
    """Carries the error of a client's `setup`, as its cause, past the rules for falling back."""


def excuse(error: BaseException) -> tuple[Meaning, str]:
    """What to tell the peer about a failure at this end."""
    if isinstance(error, Reject):
        return Meaning.REJECTED, error.reason
    if isinstance(error, Error):
        return Meaning.FAILED, words(error)
    return Meaning.FAILED, "it gave up"


def refusal(meaning: Meaning | None, reason: str, peer: str) -> ConnectError:
    """The error for what the peer said in `excuse`."""
    detail = f": {printable(reason)}" if reason else ""
    if meaning is Meaning.FAILED:
        return HandshakeError(f"the {peer} could not set up its end{detail}")
    rejected = Rejected(f"the {peer} rejected the connection{detail}")
    rejected.reason = reason
    return rejected


def words(error: BaseException) -> str:
    """An error's message without "[Errno N]"."""
    return getattr(error, "strerror", None) or str(error)
