"""An engine's life: errors, closing, sources, and counters."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import pytest

import ibpy
from ibpy.completion import LAYOUTS, STRATEGIES, Adaptive, Batched, Engine, Strategy, Transmit
from tests.completion.rig import PATIENCE, End
from tests.waiting import eventually

pytestmark = pytest.mark.rdma("direct_connect")


def ignore(done):
    pass


def fail(*_):
    raise ZeroDivisionError


def engine_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ibpy-")]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_exception_in_a_handler_stops_the_engine_and_reaches_the_owner(connect, strategy):
    errors = SimpleQueue()
    a, b = connect(strategy=strategy, on_error=errors.put)
    b.before_batch = fail
    a.send(1)
    assert errors.get(timeout=PATIENCE) is b.engine.error
    eventually(lambda: not any(worker.is_alive() for worker in b.engine._workers))
    with pytest.raises(ZeroDivisionError):
        b.engine.check()
    assert errors.empty()


def test_without_on_error_close_raises_it_once(rdma_device):
    engine = Engine(rdma_device, ignore)
    engine.add_source(fail)
    engine.start()
    eventually(lambda: engine.error)
    with pytest.raises(ZeroDivisionError):
        engine.close()
    engine.close()
    assert engine.send_cq.closed


def test_a_strategy_without_run_says_so(rdma_device):
    with Engine(rdma_device, ignore, strategy=Strategy()) as engine:
        engine.start()
        eventually(lambda: engine.error)
        with pytest.raises(NotImplementedError, match="must define run"):
            engine.check()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_closing_leaves_no_thread_and_no_descriptor(rdma_device, layout, strategy):
    def in_use():
        return len(list(Path("/proc/self/fd").iterdir())), engine_threads()

    Engine(rdma_device, ignore).close()  # whatever the device sets up on first use
    before = in_use()
    with Engine(rdma_device, ignore, layout=layout, strategy=strategy) as engine:
        source = engine.add_source(lambda chain: Transmit.FULL)
        engine.start()
    source.wake()
    assert in_use() == before
    with pytest.raises(ibpy.ClosedError):
        engine.start()


def test_a_handler_may_stop_its_engine_but_not_close_it(connect):
    a, b = connect()

    def stop(done):
        with pytest.raises(ibpy.Error, match="own threads"):
            b.engine.close()
        b.engine.stop()

    b.before_batch = stop
    a.send(1)
    eventually(lambda: not any(worker.is_alive() for worker in b.engine._workers))
    assert (b.received, b.engine.error) == ([0], None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_source_follows_its_descriptor_unless_it_is_full(rdma_device, layout):
    calls, full = SimpleQueue(), threading.Event()
    readable, writable = os.pipe2(os.O_NONBLOCK)

    def transmit(chain):
        if full.is_set():
            return Transmit.FULL
        with suppress(BlockingIOError):
            calls.put((os.read(readable, 1), chain))
        return Transmit.IDLE

    with Engine(rdma_device, ignore, layout=layout, sender=Batched(7)) as engine:
        engine.start()
        source = engine.add_source(transmit, readable)
        os.write(writable, b"ab")
        assert [calls.get(timeout=PATIENCE) for _ in "ab"] == [(b"a", 7), (b"b", 7)]
        full.set()
        os.write(writable, b"c")
        eventually(lambda: engine.counters().stalls)
        before = engine.counters()
        time.sleep(0.2)
        assert (engine.counters() - before).cpu_seconds < 0.1
        full.clear()
        source.wake()
        assert calls.get(timeout=PATIENCE) == (b"c", 7)
    os.close(readable)
    os.close(writable)


@pytest.mark.parametrize("layout", ["shared", "split-lazy"])
def test_a_source_that_is_partly_full_still_follows_its_descriptor(rdma_device, layout):
    calls, (readable, writable) = SimpleQueue(), os.pipe2(os.O_NONBLOCK)

    def transmit(chain):
        with suppress(BlockingIOError):
            calls.put(os.read(readable, 1))
        return Transmit.PARTLY_FULL

    with Engine(rdma_device, ignore, layout=layout) as engine:
        engine.add_source(transmit, readable)
        engine.start()
        eventually(lambda: engine.counters().stalls)
        os.write(writable, b"abc")
        assert [calls.get(timeout=PATIENCE) for _ in "abc"] == [b"a", b"b", b"c"]
    os.close(readable)
    os.close(writable)


def test_queue_pairs_come_and_go_on_a_running_engine(connect, rdma_device):
    a, _ = connect(depth=8)
    a.qp.close()
    peer = End(rdma_device, depth=8)
    with peer.engine:
        for _ in range(3):
            cqs = {"send_cq": a.engine.send_cq, "recv_cq": a.engine.recv_cq}
            with rdma_device.shared_pd.create_qp(ibpy.QPType.RC, **cqs) as a.qp:
                peer.qp.reset()
                peer.qp.post_recv(peer.slots[0])
                a.qp.connect(peer.qp.endpoint)
                peer.qp.connect(a.qp.endpoint)
                a.send(1)
                a.await_buffers()
        assert a.last_returned == 2


def test_context_switches_and_cpu_time_are_the_kernels(rdma_device):
    class Naps(Strategy):
        def run(self, queue):
            for _ in range(50):
                time.sleep(0.001)
            while time.thread_time() < 0.05:
                pass
            napped.set()
            queue.wait()

    napped = threading.Event()
    with Engine(rdma_device, ignore, layout="shared", strategy=Naps()) as engine:
        engine.start()
        assert napped.wait(PATIENCE)
        running = engine.counters()
    assert 50 <= running.context_switches <= engine.counters().context_switches
    assert 0.05 <= running.cpu_seconds <= engine.counters().cpu_seconds < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "both"}, "layout must be one of shared, split, split-lazy"),
        ({"strategy": Adaptive}, "or a Strategy instance"),
        ({"sender": None}, "sender must be one of each, batched"),
        ({"budget": 0}, "budget must be from 1 to 4096"),
        ({"recv_depth": 2**40}, "recv_depth must be from 1"),
    ],
)
def test_bad_options_are_named(rdma_device, options, message):
    with pytest.raises(ibpy.InvalidArgument, match=message):
        Engine(rdma_device, ignore, **options)


def test_a_handler_that_fails_while_the_caller_reaps_stops_the_engine_too(connect):
    errors = SimpleQueue()
    a, _ = connect(start=False, on_error=errors.put)
    a.before_batch = fail
    with pytest.raises(ibpy.ClosedError) as raised:
        eventually(lambda: a.engine.send(a.qp, [b"x"]) < 0)
    assert raised.value.__cause__ is errors.get_nowait() is a.engine.error


def test_a_strategy_that_returns_is_an_error(rdma_device):
    class Brief(Strategy):
        def run(self, queue):
            queue.poll()

    with Engine(rdma_device, ignore, strategy=Brief()) as engine:
        engine.start()
        eventually(lambda: engine.error)
        with pytest.raises(ibpy.Error, match="Brief returned early"):
            engine.check()
