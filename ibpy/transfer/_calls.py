"""A call on a peer, and the two ways to wait for one: on a thread, and in an asyncio task.

However a wait ends, the call is over before its caller goes on, and so its buffer is free.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from ibpy._errors import ClosedError, Timeout
from ibpy._runtime import WaitQueue, checkpoint

if TYPE_CHECKING:
    from ibpy.transfer._session import Session


class Call:
    """Its methods run inside `Session.apply`, and keep their errors for the caller.

    Attributes:
        over: it has let go of its buffer, and has a `result` or an `error` or was abandoned.
    """

    over = abandoned = succeeded = False
    result: Any = None
    error: Exception | None = None
    waiters: WaitQueue | None = None
    session: Session

    def advance(self) -> None:
        """Does what can be done now. Only the caller runs this, at first and after each `wake`."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Asks for nothing more, so that it will soon be over."""
        self.abandoned = True

    def deserves_overtime(self) -> bool:
        return False

    def awaited(self) -> str:
        """What a timeout says that it was waiting for."""
        raise NotImplementedError

    def finish(self, error: Exception | None = None) -> None:
        self.over, self.error = True, error

    def succeed(self, result: object = None) -> None:
        self.succeeded, self.result = True, result
        self.finish()

    def wake(self) -> None:
        if self.waiters:
            self.waiters.wake_all()

    def attempt(self, arm: bool = True) -> bool | None:
        if not self.over:
            self.session.apply(self.advance, True, arm)
        return self.over or None

    def poll_for(self, seconds: float) -> bool | None:
        try:  # noqa: SIM105
            self.session.cq._spin(seconds)
        except ClosedError:
            pass
        return self.attempt(False)

    def outcome(self) -> Any:
        if self.succeeded:
            return self.result
        try:
            raise self.error or Timeout(f"timed out waiting for {self.awaited()}")
        finally:
            self.error = None  # or its traceback would refer to it


def run(call: Call, deadline: float) -> Any:
    session = call.session
    if session.closed:
        raise session.failure()
    try:
        session.apply(call.advance)
        if not call.over:
            _wait(call, deadline)
            if not call.over and call.deserves_overtime():
                _wait(call, monotonic() + session.limits.grace / 2)
    finally:
        if not call.over:
            outlast(*_drain(call, deadline))
        session.sleepers.discard(call)
    return call.outcome()


async def run_async(call: Call, deadline: float) -> Any:
    session = call.session
    await checkpoint()
    if session.closed:
        raise session.failure()
    try:
        session.apply(call.advance)
        if not call.over:
            await _wait_async(call, deadline)
            if not call.over and call.deserves_overtime():
                await _wait_async(call, monotonic() + session.limits.grace / 2)
    except GeneratorExit:  # nothing can be awaited any more
        outlast(*_drain(call, deadline))
        raise
    finally:
        try:
            if not call.over:
                await outlast_async(*_drain(call, deadline))
        finally:
            session.sleepers.discard(call)
    return call.outcome()


def _wait(call: Call, deadline: float) -> None:
    if not call.session.spinner.spin(call.poll_for, deadline):
        waiters_of(call).wait(call.attempt, deadline)


async def _wait_async(call: Call, deadline: float) -> None:
    if not await call.session.spinner.spin_async(partial(call.attempt, False), deadline):
        await waiters_of(call).wait_async(call.attempt, deadline)


def waiters_of(call: Call) -> WaitQueue:
    call.waiters = call.waiters or WaitQueue(call.session.source)
    call.session.sleepers.add(call)
    return call.waiters


def _drain(
    call: Call, deadline: float
) -> tuple[WaitQueue, Callable[[], bool | None], float, Callable[[], object]]:
    """A posted request cannot be recalled. Only the end of the connection stops it."""
    session, grace = call.session, call.session.limits.grace
    session.apply(call.abandon)
    reason = f"a call that was given up still had its buffer in use after {grace:g} s of grace"
    give_up = min(deadline, monotonic())
    return waiters_of(call), call.attempt, give_up + grace, partial(session.end, reason)


def outlast(
    waiters: WaitQueue,
    is_over: Callable[[], bool | None],
    deadline: float,
    force: Callable[[], object],
) -> None:
    """Waits for what has to end. At the deadline, or at Ctrl-C, `force` makes it end soon."""
    try:
        waiters.wait(is_over, deadline)
    finally:
        if not is_over():
            force()
            waiters.wait(is_over)


async def outlast_async(
    waiters: WaitQueue,
    is_over: Callable[[], bool | None],
    deadline: float,
    force: Callable[[], object],
) -> None:
    """As `outlast`. A cancellation takes effect afterwards."""
    from asyncio import CancelledError

    cancelled = None
    try:
        while not is_over():
            if monotonic() >= deadline:
                force()
                deadline = math.inf
            try:
                await waiters.wait_async(is_over, deadline)
            except CancelledError as error:
                cancelled = error
    finally:
        outlast(waiters, is_over, 0, force)
    if cancelled:
        raise cancelled
