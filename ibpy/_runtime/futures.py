"""`concurrent.futures.Future`, which the `submit` calls return: settling, awaiting, chaining."""

from __future__ import annotations

from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol, TypeAlias, TypeVar

from ibpy._runtime.asyncio_bridge import checkpoint
from ibpy._runtime.outcome import Outcome

T = TypeVar("T")
Steps: TypeAlias = Generator[Future[Any], Any, T]
"""A job of several queries: it yields each one's future, and is resumed with the outcome."""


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
        _outcome_of(future).wait()
        return future.result()
    finally:
        future.cancel()


async def wait_async(future: Future[T]) -> T:
    try:
        await (checkpoint() if future.done() else _outcome_of(future).wait_async())
        return future.result()
    finally:
        future.cancel()


def _outcome_of(future: Future[Any]) -> Outcome[object]:
    outcome: Outcome[object] = Outcome()
    future.add_done_callback(outcome.set_result)
    return outcome


def drive(steps: Steps[T]) -> Future[T]:
    future: Future[T] = Future()
    drive_into(future, steps)
    return future


def drive_into(result: Sink, steps: Steps[Any]) -> None:
    """Runs a job without blocking. Cancelling its result ends it after the current step."""

    def resume(step: Future[Any]) -> None:
        if result.cancelled():
            steps.close()
            return
        try:
            error = step.exception()
            following = steps.throw(error) if error else steps.send(step.result())
        except StopIteration as end:
            settle(result, end.value)
        except Exception as failure:
            settle(result, failure)
        else:
            following.add_done_callback(resume)

    resume(settled(None))
