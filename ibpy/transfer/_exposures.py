"""A server's arrays, and who holds a lease on each.

Every peer has its own protection domain, so an array is registered for each peer that asks for it.
"""

from __future__ import annotations

import logging
import threading
from functools import partial
from typing import TYPE_CHECKING

from ibpy._errors import Error, InvalidArgument
from ibpy._runtime import WaitQueue
from ibpy.transfer._errors import NoSuchName
from ibpy.transfer._frames import Grant, Layout, Refusal, Revoke
from ibpy.transfer._queues import lend
from ibpy.verbs import Access, RemoteRegion
from ibpy.verbs._internal import Loan

if TYPE_CHECKING:
    from ibpy.transfer._session import Session

_NOWHERE = RemoteRegion(0, 0, 0)
_WRITABLE = Access.REMOTE_READ | Access.REMOTE_WRITE | Access.LOCAL_WRITE

log = logging.getLogger("ibpy.transfer")


class Exposure:
    def __init__(self, name: str, view: memoryview, layout: Layout, writable: bool) -> None:
        self.name, self.view, self.layout, self.writable = name, view, layout, writable
        self.withdrawn = False
        self.lendings: set[Lending] = set()
        self.waiters = WaitQueue()

    def is_free(self) -> bool | None:
        return not self.lendings or None

    def cut_off_holders(self) -> None:
        for lending in self.lendings.copy():
            lending.session.end(f"it did not let go of {self.name!r} in time")


class Lending:
    """One peer's hold on an array, from its look-up until the array has been deregistered."""

    def __init__(self, exposure: Exposure, session: Session) -> None:
        self.exposure, self.session = exposure, session
        self.loan: Loan | None = None
        self.granted = False

    def register(self) -> Loan | Error | None:
        exposure = self.exposure
        access = _WRITABLE if exposure.writable else Access.REMOTE_READ
        return lend(self.session.conn.pd, exposure.view, int(access)) if exposure.view else None

    def revoke(self) -> None:
        if self.granted:
            self.granted = False
            self.session.protocol.queue(Revoke(self.exposure.name))

    def close(self) -> None:
        if self.loan:
            self.loan.close()
        self.exposure.lendings.discard(self)
        self.exposure.waiters.wake_all()


class Catalog:
    """A name stays taken until its withdrawal is over. Thread safe."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_name: dict[str, Exposure] = {}

    def add(self, exposure: Exposure) -> None:
        if self._by_name.setdefault(exposure.name, exposure) is not exposure:
            raise InvalidArgument(f"{exposure.name!r} is exposed already; withdraw it first")

    def lend(self, name: str, session: Session) -> Lending | None:
        with self._lock:
            if not (exposure := self._by_name.get(name)) or exposure.withdrawn:
                return None
            exposure.lendings.add(lending := Lending(exposure, session))
            return lending

    def begin_withdrawal(self, name: str) -> Exposure:
        """Withdrawing twice at once is allowed, and both wait."""
        with self._lock:
            if not (exposure := self._by_name.get(name)):
                raise NoSuchName(f"no array is exposed as {name!r}")
            exposure.withdrawn = True
        for lending in exposure.lendings.copy():
            lending.session.apply(lending.revoke)
        return exposure

    def end_withdrawal(self, exposure: Exposure) -> None:
        with self._lock:
            if exposure.is_free() and self._by_name.get(exposure.name) is exposure:
                del self._by_name[exposure.name]
                exposure.view.release()

    def names(self) -> list[str]:
        return list(self._by_name)


class Lender:
    """Answers one peer's look-ups."""

    def __init__(self, session: Session, catalog: Catalog) -> None:
        self._session, self._catalog = session, catalog
        self._lent: dict[str, Lending] = {}

    def look_up(self, name: str) -> None:
        session = self._session
        if lending := self._catalog.lend(name, session):
            size = len(lending.exposure.view)
            session.offload(size, lending.register, partial(self._registered, lending))
        else:
            session.protocol.queue(Refusal(name))

    def released(self, name: str) -> None:
        self._close(self._lent.pop(name))

    def take_all(self) -> list[Lending]:
        lent, self._lent = self._lent, {}
        return list(lent.values())

    def _registered(self, lending: Lending, loan: Loan | Error | None) -> None:
        session, exposure = self._session, lending.exposure
        name, reason = exposure.name, ""
        if not isinstance(loan, Error):
            lending.loan = loan
        elif not session.conn.closed:
            log.warning("cannot serve %r to %s: %s", name, session.name, reason := str(loan))
        if isinstance(loan, Error) or exposure.withdrawn or session.released:
            session.protocol.queue(Refusal(name, reason))
            self._close(lending)
        else:
            self._lent[name], lending.granted = lending, True
            data = loan.remote if loan else _NOWHERE
            session.protocol.queue(Grant(name, data, exposure.writable, exposure.layout))

    def _close(self, lending: Lending) -> None:
        self._session.offload(len(lending.loan or b""), lending.close, lambda _: None)
