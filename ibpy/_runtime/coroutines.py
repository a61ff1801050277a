"""Runs a coroutine of ibpy's own for a blocking or an asyncio caller."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, TypeVar

from ibpy._runtime.asyncio_bridge import checkpoint
from ibpy._runtime.deadlines import deadline_after
from ibpy._runtime.wait_queue import Wait, WaitQueue

T = TypeVar("T")


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Ctrl-C closes the coroutine, which then releases what it has made."""
    resume: Callable[[Any], Wait] = coroutine.send
    outcome = None
    with closing(coroutine):
        while True:
            try:
                queue, attempt, deadline = resume(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
                outcome = None  # or an error's traceback would refer to the error
            try:
                resume, outcome = coroutine.send, queue.wait(attempt, deadline)
            except Exception as error:
                resume, outcome = coroutine.throw, error


async def run_async(coroutine: Coroutine[Any, Any, T]) -> T:
    """Cancelling closes the coroutine, as Ctrl-C does under `run_blocking`."""
    resume: Callable[[Any], Wait] = coroutine.send
    outcome = None
    with closing(coroutine):
        while True:
            await checkpoint()
            try:
                queue, attempt, deadline = resume(outcome)
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
                outcome = None
            try:
                resume, outcome = coroutine.send, await queue.wait_async(attempt, deadline)
            except Exception as error:
                resume, outcome = coroutine.throw, error


async def sleep(seconds: float) -> None:
    await WaitQueue().until(lambda: None, deadline_after(seconds))
