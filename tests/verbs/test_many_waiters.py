"""Waiting at scale, and fairness to the rest of an asyncio program."""

import asyncio
import contextlib
import time

import pytest

import ibpy
from ibpy import Access
from ibpy._conformance.links import PATIENCE
from tests.cm.support import EMULATED, raise_descriptor_limit
from tests.leaks import descriptors


async def start_waiting(cqs):
    tasks = [asyncio.create_task(cq.wait_async()) for cq in cqs]
    while not all(cq._waiters.wakers for cq in cqs):
        await asyncio.sleep(0)
    return tasks


@pytest.mark.parametrize("shared", [False, True], ids=["own channels", "one channel"])
def test_waiters_cost_no_descriptors_and_all_wake(rdma_device_name, shared):
    raise_descriptor_limit()
    count = 10_000 if shared and not EMULATED else 600  # Linux nests at most 500 epoll sets

    async def main(device):
        channel = device.create_channel() if shared else None
        # Five pages each, so that none of siw's is mapped at page 144: see docs/limits.md.
        size = 512 if device.transport is ibpy.Transport.IWARP else 1
        cqs = [device.create_cq(size, channel=channel) for _ in range(count)]
        before = len(descriptors())
        tasks = await start_waiting(cqs)
        assert len(descriptors()) - before <= 1
        device.close()
        return await asyncio.gather(*tasks, return_exceptions=True)

    with ibpy.open(rdma_device_name) as device:
        assert [type(each) for each in asyncio.run(main(device))] == [ibpy.ClosedError] * count


def test_an_event_wakes_only_the_waiters_of_its_own_cq(rdma_device, link):
    channel, woken = rdma_device.create_channel(), []
    a, b = link(b={"recv_cq": rdma_device.create_cq(128, channel=channel)})
    idle = [rdma_device.create_cq(1, channel=channel) for _ in range(20)]

    async def main():
        tasks = await start_waiting(idle)
        for cq in idle:
            cq._waiters.wakers.add(lambda cq=cq: woken.append(cq))
        for _ in range(5):
            b.post_recv(b.pd.alloc(1))
            [busy] = await start_waiting([b.recv_cq])
            a.post_send(b"x")
            await asyncio.wait_for(busy, PATIENCE)
        assert not any(task.done() for task in tasks)

    asyncio.run(main())
    assert woken == []


def test_the_loop_runs_although_completions_are_always_ready(rc):
    a, b = rc
    target, ticks = b.pd.alloc(64, Access.REMOTE_WRITE), []

    async def tick():
        while True:
            ticks.append(None)
            await asyncio.sleep(0)

    async def main():
        ticker = asyncio.create_task(tick())
        for _ in range(20):
            a.post_write(b"x", target.remote)
            time.sleep(0.001)
            await a.send_cq.wait_async(1, PATIENCE)
        ticker.cancel()

    asyncio.run(main())
    assert len(ticks) >= 19


def lets_the_loop_run(call):
    """Whether a call that has its result at once still pauses after a millisecond's work."""

    async def main():
        ran = []
        asyncio.get_running_loop().call_soon(ran.append, True)
        time.sleep(0.001)
        with contextlib.suppress(ibpy.Timeout):
            await call()
        return bool(ran)

    return asyncio.run(main())


def test_every_async_call_lets_the_loop_run():
    with (
        ibpy.open("soft0") as device,
        ibpy.sa.SAClient(device) as sa,
        ibpy.cm.listen(("127.0.0.1", 0), device=device) as listener,
        ibpy.cm.connect(listener.address, device=device) as conn,
    ):
        cq, events = device.create_cq(1), device.events()
        sa.path("192.0.2.2")
        calls = [
            lambda: cq.wait_async(0),
            lambda: cq.channel.get_async(0),
            lambda: events.get_async(0),
            lambda: sa.path_async("192.0.2.2"),
            lambda: sa.paths_async(["192.0.2.2"]),
            lambda: listener.accept_async(0),
            lambda: conn.wait_disconnect_async(0),
        ]
        assert [lets_the_loop_run(call) for call in calls] == [True] * len(calls)
