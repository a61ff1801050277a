"""Wait queues, for threads, asyncio tasks and the runtime's own coroutines alike."""

import asyncio
import os
import queue
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ibpy._runtime import (
    EventFd,
    WaitQueue,
    checkpoint,
    deadline_after,
    run_async,
    run_blocking,
    run_in_background,
)
from ibpy._runtime.blocking import MAX_POLLING_THREADS
from tests.leaks import descriptors, nothing_left_behind
from tests.processes import forked
from tests.waiting import eventually


def in_background(coroutine):
    outcomes = queue.SimpleQueue()

    async def report():
        try:
            outcomes.put(await coroutine)
        except Exception as error:
            outcomes.put(error)

    run_in_background(report())
    if isinstance(outcome := outcomes.get(timeout=60), Exception):
        raise outcome
    return outcome


def under_asyncio(coroutine):
    return asyncio.run(run_async(coroutine))


anywhere = pytest.mark.parametrize("run", [run_blocking, under_asyncio, in_background])


async def until(waiters, attempt, timeout=60):
    return await waiters.until(attempt, deadline_after(timeout))


@anywhere
def test_a_descriptor_and_another_thread_each_end_a_wait(run):
    waiters, news = WaitQueue(), []
    with nothing_left_behind(), EventFd() as event:
        source = waiters.watch(event.fileno())
        threading.Timer(0.02, event.set).start()
        assert run(until(waiters, lambda: event.read(8))) is not None
        threading.Timer(0.02, lambda: (news.append(7), waiters.wake_all())).start()
        assert run(until(waiters, lambda: news or None)) == [7]
        assert not waiters.wakers
        source.close()


@anywhere
def test_a_wait_ends_at_its_deadline_without_spinning(run):
    attempts, start = [], time.monotonic()
    assert run(until(WaitQueue(), lambda: attempts.append(1), 0.1)) is None
    assert time.monotonic() - start >= 0.1
    assert len(attempts) <= 4


@anywhere
def test_an_error_in_an_attempt_is_raised_at_the_await(run):
    async def catches():
        try:
            await until(WaitQueue(), lambda: 1 / 0)
        except ZeroDivisionError:
            return "caught"

    assert run(catches()) == "caught"


def test_cancelling_closes_the_coroutine_and_leaves_no_reader():
    waiters, released = WaitQueue(), []

    async def holds():
        try:
            await until(waiters, lambda: None)
        finally:
            released.append(True)

    async def main():
        readers = len(asyncio.get_running_loop()._selector.get_map())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run_async(holds()), 0.05)
        return len(asyncio.get_running_loop()._selector.get_map()) - readers

    with EventFd() as event:
        source = waiters.watch(event.fileno())
        assert (asyncio.run(main()), released) == (0, [True])
        source.close()


def test_blocked_threads_beyond_the_first_few_cost_no_descriptor():
    count = 10 * MAX_POLLING_THREADS
    events, queues = [EventFd() for _ in range(count)], [WaitQueue() for _ in range(count)]
    sources = [each.watch(event.fileno()) for each, event in zip(queues, events, strict=True)]
    with nothing_left_behind(), ThreadPoolExecutor(count) as threads:
        before = len(descriptors())
        waits = threads.map(lambda n: queues[n].wait(lambda: events[n].read(8)), range(count))
        eventually(lambda: all(each.wakers for each in queues))
        assert len(descriptors()) - before <= 2 * MAX_POLLING_THREADS
        for event in events:
            event.set()
        assert all(waits)
        for source in sources:
            source.close()


def test_a_source_that_is_closed_under_its_waiter_frees_its_number_for_another():
    async def main():
        old, waiters = EventFd(), WaitQueue()
        number, source = old.fileno(), waiters.watch(old.fileno())
        stale = asyncio.create_task(waiters.wait_async(lambda: None))
        await asyncio.sleep(0)
        source.close()
        with EventFd() as new:
            os.dup2(new.fileno(), number)
            (others := WaitQueue()).watch(number)
            fresh = asyncio.create_task(others.wait_async(lambda: new.read(8), deadline_after(60)))
            await asyncio.sleep(0)
            stale.cancel()
            await asyncio.sleep(0)
            new.set()
            return await fresh

    assert asyncio.run(main())


def test_many_busy_tasks_share_one_time_slice():
    turns = []

    async def busy():
        for _ in range(20):
            await checkpoint()
            time.sleep(0.001)
            turns[-1] += 1

    async def main():
        turns.append(0)
        work = asyncio.gather(*(busy() for _ in range(5)))
        while not work.done():
            await asyncio.sleep(0)
            turns.append(0)

    asyncio.run(main())
    assert (sum(turns), max(turns)) == (100, 5)


@pytest.mark.parametrize("caller", ["thread", "task"])
def test_a_process_that_is_out_of_descriptors_can_still_wait(caller):
    def child(pipe):
        waiters, event, woken, loop = WaitQueue(), EventFd(), [], asyncio.new_event_loop()
        waiters.watch(event.fileno())
        waiters.wakers.add(lambda: woken.append(True))
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        threading.Timer(0.05, event.set).start()
        arguments = lambda: any(woken) or None, deadline_after(60)
        if caller == "thread":
            pipe.send(waiters.wait(*arguments))
        else:
            pipe.send(loop.run_until_complete(waiters.wait_async(*arguments)))

    with forked(child) as (_, pipe):
        assert pipe.recv() is True
