import asyncio
import os
import select
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ibpy
from ibpy import Access, EventType
from ibpy._conformance.links import PATIENCE, one
from tests.waiting import eventually

either_way = pytest.mark.parametrize("spin", [False, True], ids=["sleeping", "spinning"])


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def send(a, b, count, first=0):
    b.recv_batch([b.pd.alloc(1)] * count, wr_ids=range(first, first + count)).post()
    a.batch([b"x"] * count, signal_every=count).post()
    one(a.send_cq)


@either_way
def test_a_wait_ends_on_time_and_lets_other_threads_run(rdma_device, threads, spin):
    cq, started = rdma_device.create_cq(1), time.monotonic()
    waiter, turns = threads.submit(cq.wait, 1, 0.2, spin=spin), 0
    while not waiter.done():
        turns += 1
        time.sleep(0.001)
    assert isinstance(waiter.exception(), TimeoutError)
    assert 0.2 <= time.monotonic() - started < PATIENCE
    assert turns > 3


@either_way
def test_a_timeout_loses_nothing(rc, spin):
    a, b = rc
    send(a, b, 2)
    with pytest.raises(ibpy.Timeout, match="[12] of 3 completions"):
        b.recv_cq.wait(3, 0.2, spin=spin)
    send(a, b, 2, first=2)
    assert [wc.wr_id for wc in b.recv_cq.wait(3, PATIENCE, spin=spin)] == [0, 1, 2]
    assert eventually(b.recv_cq.poll)[0].wr_id == 3


@either_way
def test_ctrl_c_ends_a_wait_and_the_cq_still_works(rc, spin):
    a, b = rc
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            b.recv_cq.wait(1, PATIENCE, spin=spin)
    finally:
        signal.signal(signal.SIGINT, previous)
    send(a, b, 1)
    assert b.recv_cq.wait(1, PATIENCE, spin=spin)[0].ok


@pytest.mark.parametrize("waits_on", ["cq", "spin", "channel", "events"])
def test_closing_wakes_a_waiter(rdma_device_name, threads, waits_on):
    device = ibpy.open(rdma_device_name)
    cq, events = device.create_cq(1), device.events()
    subject, wait = {
        "cq": (cq, cq.wait),
        "spin": (cq, lambda: cq.wait(spin=True)),
        "channel": (cq.channel, cq.channel.get),
        "events": (device, events.get),
    }[waits_on]
    waiter = threads.submit(wait)
    time.sleep(0.1)
    subject.close()
    assert isinstance(waiter.exception(PATIENCE), ibpy.ClosedError)
    device.close()


def test_more_completions_than_one_poll_takes_need_no_further_event(rc):
    a, b = rc
    send(a, b, 128)
    assert [one(b.recv_cq).wr_id for _ in range(3)] == [0, 1, 2]
    assert [wc.wr_id for wc in b.recv_cq.wait(125, PATIENCE)] == list(range(3, 128))


def test_a_completion_that_lands_just_before_arming_is_delivered(rc):
    a, b = rc
    cq, arm = b.recv_cq, b.recv_cq.arm

    def land_then_arm():
        del cq.arm
        send(a, b, 1)
        time.sleep(0.1)
        arm()

    cq.arm = land_then_arm
    started = time.monotonic()
    assert cq.wait(1, PATIENCE)[0].ok
    assert time.monotonic() - started < PATIENCE


def test_waiters_on_one_channel_do_not_swallow_each_others_events(rdma_device, link, threads):
    channel = rdma_device.create_channel()
    a, b = link(
        a={"recv_cq": rdma_device.create_cq(128, channel=channel)},
        b={"recv_cq": rdma_device.create_cq(128, channel=channel)},
    )

    def volley(qp, serves):
        qp.recv_batch([qp.pd.alloc(1)] * 100).post()
        ready.wait(PATIENCE)
        for count in range(100):
            if serves:
                qp.post_send(b"x", signaled=False)
            assert one(qp.recv_cq).wr_id == count
            if not serves:
                qp.post_send(b"x", signaled=False)

    ready = threading.Barrier(2)
    for player in threads.submit(volley, a, True), threads.submit(volley, b, False):
        player.result(PATIENCE)


def test_threads_post_and_poll_one_qp_without_losing_a_completion(rc, threads):
    a, b = rc
    source, target = a.pd.alloc(40_000), b.pd.alloc(40_000, Access.REMOTE_WRITE)

    def work(number):
        seen = []
        for wr_id in range(50 * number, 50 * number + 50):
            a.post_write(source[: 40_000 if wr_id % 3 == 0 else 8], target.remote, wr_id)
            seen += a.send_cq.wait(1, PATIENCE, spin=number == 0)
        return [wc.wr_id for wc in seen]

    assert sorted(wr_id for seen in threads.map(work, range(4)) for wr_id in seen) == list(
        range(200)
    )


def test_asyncio_waiters_share_a_burst_and_survive_cancelling(rc):
    a, b = rc

    async def main():
        loop, errors = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda _, context: errors.append(context))
        readers = len(loop._selector.get_map())
        with pytest.raises(ibpy.Timeout):
            await b.recv_cq.wait_async(1, 0.01)
        greedy = asyncio.create_task(b.recv_cq.wait_async(100))
        send(a, b, 10)
        await asyncio.sleep(0.05)
        greedy.cancel()
        waiters = asyncio.gather(*(b.recv_cq.wait_async(20, PATIENCE) for _ in range(5)))
        await asyncio.sleep(0.01)
        send(a, b, 90, first=10)
        assert sorted(wc.wr_id for taken in await waiters for wc in taken) == list(range(100))
        assert (errors, len(asyncio.all_tasks()), len(loop._selector.get_map())) == ([], 1, readers)
        left_behind = asyncio.create_task(b.recv_cq.wait_async())
        await asyncio.sleep(0.01)
        return left_behind

    assert asyncio.run(main()).cancelled()
    send(a, b, 1)
    assert one(b.recv_cq).ok


def test_asyncio_waits_on_a_channel_and_notices_a_close(rc):
    a, b = rc

    async def main():
        b.recv_cq.arm()
        asyncio.get_running_loop().call_later(0.01, send, a, b, 1)
        assert await b.recv_cq.channel.get_async(PATIENCE) is b.recv_cq
        asyncio.get_running_loop().call_later(0.01, b.send_cq.close)
        with pytest.raises(ibpy.ClosedError):
            await b.send_cq.wait_async()

    asyncio.run(main())


@pytest.mark.rdma("srq")
def test_every_stream_gets_every_event_even_if_a_waiter_read_it(rdma_device, link):
    srq = rdma_device.alloc_pd().create_srq(4)
    a, b = link(b={"pd": srq.pd, "srq": srq})
    srq.recv_batch([srq.pd.alloc(1)] * 3).post()
    srq.arm(3)
    with rdma_device.events() as first, rdma_device.events() as second:
        a.batch([b"x"] * 2).post()
        with pytest.raises(ibpy.Timeout):
            b.recv_cq.wait(3, 0.3)
        assert select.select([first], [], [], PATIENCE)[0]
        for events in (
            iter(first.poll, None),
            [asyncio.run(second.get_async(PATIENCE)), *iter(second.poll, None)],
        ):
            assert (EventType.SRQ_LIMIT_REACHED, srq) in [(e.type, e.subject) for e in events]
        assert not select.select([first], [], [], 0)[0]


def test_a_wait_that_could_never_end_is_refused(rdma_device):
    cq = rdma_device.create_cq(4)
    assert cq.wait(0) == []
    for arguments in (5,), (-1,), (1, float("nan")):
        with pytest.raises(ibpy.InvalidArgument):
            cq.wait(*arguments)
