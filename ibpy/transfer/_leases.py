"""`get` and `put`. The first use of a name takes a lease on it, and later ones go straight to RDMA.

An owner that wants its array back revokes the lease. So a request that would fail on the wire, and
take the connection with it, is never posted.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ibpy._errors import Error, InvalidArgument, ProtectionError
from ibpy._text import format_size, printable, quoted
from ibpy.transfer import _arrays
from ibpy.transfer._calls import Call
from ibpy.transfer._errors import NoSuchName
from ibpy.transfer._frames import Grant, Layout, Lookup, Refusal, Release, check_name
from ibpy.transfer._queues import Move

if TYPE_CHECKING:
    from ibpy.transfer._session import Session

_MAX_REASON = 500


class _Lease:
    answer: Grant | Refusal | None = None
    revoked = False

    def __init__(self) -> None:
        self.waiting: set[Call] = set()
        self.moves: set[Move] = set()


class Leases:
    def __init__(self, session: Session) -> None:
        self._session = session
        self.by_name: dict[str, _Lease] = {}

    def ask(self, name: str) -> _Lease:
        check_name(name)
        lease = self.by_name[name] = _Lease()
        self._session.protocol.queue(Lookup(name))
        return lease

    def answered(self, answer: Grant | Refusal) -> None:
        lease = self.by_name[answer.name]
        lease.answer = answer
        if isinstance(answer, Refusal):
            del self.by_name[answer.name]
        while lease.waiting:
            lease.waiting.pop().wake()

    def revoked(self, name: str) -> None:
        lease = self.by_name[name]
        for move in list(lease.moves):
            self._session.queues.halt(move)
        lease.revoked = True
        self.release_if_idle(name, lease)

    def release_if_idle(self, name: str, lease: _Lease) -> None:
        if lease.revoked and not lease.moves:
            del self.by_name[name]
            self._session.protocol.queue(Release(name))


class RemoteAccess(Call):
    """A get or a put. A get without a buffer of the caller's makes its own."""

    _lease: _Lease | None = None
    _move: Move | None = None
    _answer_is_fresh = False

    def __init__(
        self,
        session: Session,
        name: str,
        rows: Sequence[int] | None,
        is_read: bool,
        view: memoryview | None,
        layout: Layout | None,
    ) -> None:
        self.session, self._name, self._rows, self._is_read = session, name, rows, is_read
        self.view, self._layout = view, layout

    def advance(self) -> None:
        session, move = self.session, self._move
        if move and not move.busy and move.done == move.size and not self.abandoned:
            self.over = self.succeeded = True
        elif session.released:
            self.finish(session.failure())
        elif move:
            if not move.busy:
                self.finish(None if self.abandoned else move.error or self._no_such_name(True))
        elif self.abandoned:
            if self._lease:
                self._lease.waiting.discard(self)
            self.finish()
        elif session.ending is None:
            try:
                self._start()
            except (Error, MemoryError) as error:
                self.finish(error.with_traceback(None))

    def abandon(self) -> None:
        self.abandoned = True
        if self._move and not self.session.released:
            self.session.queues.halt(self._move)

    def awaited(self) -> str:
        what = f"{'get' if self._is_read else 'put'} of {self._name!r} at {self.session.name}"
        return f"the {what}{'; part of it may have been written' if self._move else ''}"

    def _start(self) -> None:
        leases, lease = self.session.leases, self._lease
        if lease is None:
            lease = leases.by_name.get(self._name)
        elif isinstance(lease.answer, Refusal) and not self._answer_is_fresh:
            # That look-up began before this call, so the name may have been exposed in between.
            lease, self._answer_is_fresh = leases.by_name.get(self._name), True
        if lease is None:
            lease, self._answer_is_fresh = leases.ask(self._name), True
        self._lease, answer = lease, lease.answer
        if answer is None:
            lease.waiting.add(self)
        elif isinstance(answer, Grant) and not lease.revoked:
            view = self._check(answer)
            move = self._move = Move(view, answer.data, self._rows, self._is_read, self._moved)
            if move.busy:
                lease.moves.add(move)
                self.session.queues.start(move)
            else:
                self.over = self.succeeded = True
        elif isinstance(answer, Refusal) and answer.reason:
            reason = printable(answer.reason[:_MAX_REASON])
            raise Error(f"{self.session.name} cannot serve {self._name!r}: {reason}")
        else:
            raise self._no_such_name(lease.revoked)

    def _check(self, grant: Grant) -> memoryview:
        name, layout = self._name, grant.layout
        if not (self._is_read or grant.writable):
            raise ProtectionError(
                f"{name!r} at {self.session.name} is read-only; expose it with writable=True"
            )
        if self._rows is not None:
            layout = _arrays.select(name, layout, self._rows)
        if self.view is not None and self._layout:
            _arrays.require_match(
                name, layout, "out" if self._is_read else "the data", self._layout
            )
            return self.view
        if layout.nbytes > (limit := self.session.limits.max_alloc):
            raise InvalidArgument(
                f"{name!r} has {quoted(layout.nbytes)} bytes, but max_alloc is "
                f"{format_size(limit)}; pass out=, or get fewer rows"
            )
        self.result, view = _arrays.new_array(layout)
        return view

    def _moved(self) -> None:
        assert self._lease
        assert self._move
        self._lease.moves.discard(self._move)
        self.session.leases.release_if_idle(self._name, self._lease)
        self.wake()

    def _no_such_name(self, withdrawn: bool) -> NoSuchName:
        what = "has withdrawn" if withdrawn else "exposes no array named"
        return NoSuchName(f"{self.session.name} {what} {self._name!r}")
