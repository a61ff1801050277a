"""`concurrent.futures.Future`, which the `submit` calls return: waiting for it, and settling it."""

from __future__ import annotations

from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol, TypeVar

from ibpy._runtime.asyncio_bridge import checkpoint
from ibpy._runtime.wait_queue import WaitQueue

T = TypeVar("T")


class Sink(Protocol):
    """Where an outcome goes: a future, or something cheaper."""

    def cancelled(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...


def settle(sink: Sink, outcome: object) -> None:
    try:
        if isinstance(outcome, BaseException):
            sink.set_exception(outcome)
        else:
            sink.set_result(outcome)
    except InvalidStateError:
        pass  # cancelled


def settled(outcome: T | BaseException) -> Future[T]:
    future: Future[T] = Future()
    settle(future, outcome)
    return future


def wait(future: Future[T]) -> T:
    """The future must have a deadline of its own. Ctrl-C cancels it."""
    try:
        _queue_of(future).wait(lambda: future.done() or None)
        return future.result()
    finally:
        future.cancel()


async def wait_async(future: Future[T]) -> T:
    try:
        if future.done():
            await checkpoint()
        else:
            await _queue_of(future).wait_async(lambda: future.done() or None)
        return future.result()
    finally:
        future.cancel()


def _queue_of(future: Future[Any]) -> WaitQueue:
    queue = WaitQueue()
    future.add_done_callback(lambda _: queue.wake_all())
    return queue
