"""One future serves the blocking caller, the asyncio caller and the one that does not wait."""

from __future__ import annotations

from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol, TypeAlias, TypeVar

from ibpy._errors import InvalidArgument
from ibpy._text import quoted

T = TypeVar("T")
Steps: TypeAlias = Generator[Future[Any], Any, T]
"""A job of several queries: it yields each one's future, and is resumed with the outcome."""

LONGEST_TIMEOUT = 3600.0


class Sink(Protocol):
    """Where an outcome goes: a future, or something cheaper."""

    def cancelled(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...

    def set_exception(self, error: BaseException, /) -> None: ...


def checked_timeout(timeout: float) -> float:
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise InvalidArgument(
            f"timeout must be above 0 and at most {LONGEST_TIMEOUT:g} seconds, "
            f"not {quoted(timeout)}"
        )
    return timeout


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
    """Every future here has a deadline of its own. Ctrl-C cancels it."""
    try:
        return future.result()
    finally:
        future.cancel()


async def wait_async(future: Future[T]) -> T:
    import asyncio

    if future.done():
        return future.result()
    loop = asyncio.get_running_loop()
    woken = asyncio.Event()

    def wake(_: object) -> None:
        try:  # noqa: SIM105 (this runs once per look-up)
            loop.call_soon_threadsafe(woken.set)
        except RuntimeError:
            pass  # the loop has shut down

    future.add_done_callback(wake)
    try:
        await woken.wait()
        return future.result()
    finally:
        future.cancel()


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
