"""The property that defines each strategy, layout and sender."""

import threading
import time

import pytest

from ibpy.completion import Adaptive, Batched, Softirq, Strategy
from tests.completion.rig import PATIENCE, exchange, message
from tests.waiting import eventually

pytestmark = pytest.mark.rdma("direct_connect")


class Overlap:
    """A `before_batch` that lingers without the GIL, and notes how many run at once."""

    def __init__(self):
        self.most = 0
        self.threads = set()
        self._inside = []

    def __call__(self, done):
        self._inside.append(None)
        self.most = max(self.most, len(self._inside))
        self.threads.add(threading.get_ident())
        time.sleep(0.002)
        self._inside.pop()


def test_a_tasklet_never_overlaps_even_across_two_cqs(connect):
    a, b = connect(layout="split", strategy="tasklet", sender="each", budget=4)
    a.before_batch = overlap = Overlap()
    exchange(a, b, 100)
    assert (overlap.most, len(overlap.threads)) == (1, 1)


def test_the_same_probe_sees_two_cqs_overlap_under_napi(connect):
    a, b = connect(layout="split", strategy="napi", sender="each", budget=4)
    a.before_batch = overlap = Overlap()
    exchange(a, b, 100)
    assert overlap.most == 2


def test_softirqs_overlap_on_one_cq_and_so_reorder(connect):
    a, b = connect(layout="split", strategy=Softirq(workers=2))
    holding = threading.Event()

    def hold_until_overtaken(done):
        b.before_batch = lambda done: None
        holding.set()
        eventually(lambda: b.received)

    b.before_batch = hold_until_overtaken
    a.send(1)
    assert holding.wait(PATIENCE)
    a.send(1)
    b.await_received(2)
    assert b.received == [1, 0]


@pytest.mark.parametrize("strategy", ["interrupt", "tasklet", "napi", "busy", "adaptive"])
def test_a_single_poller_never_reorders(connect, strategy):
    a, b = connect(layout="shared", strategy=strategy, budget=4)
    b.before_batch = overlap = Overlap()
    exchange(a, b, 100)
    assert b.received == list(range(100))
    assert overlap.most == 1


@pytest.mark.parametrize(("strategy", "arms"), [("interrupt", 1), ("tasklet", 1), ("napi", 0)])
def test_only_napi_handles_with_events_off(connect, strategy, arms):
    a, b = connect(layout="split-lazy", strategy=strategy)
    seen = []
    b.before_batch = lambda done: seen.append(b.engine.counters())
    eventually(lambda: b.engine.counters().arms == 1)
    time.sleep(0.05)
    a.send(1)
    b.await_received(1)
    assert (seen[0].interrupts, seen[0].arms) == (1, 1 + arms)


def test_napi_polls_in_budgets_and_arms_only_after_a_short_round(connect):
    a, b = connect(start=False, layout="shared", strategy="napi", budget=4)
    a.engine.start()
    a.send(10)
    a.await_buffers()
    rounds = []
    b.before_batch = lambda done: rounds.append((len(done), b.engine.counters().arms))
    b.engine.start()
    eventually(lambda: b.engine.counters().polls == 4)
    assert rounds == [(4, 0), (4, 0), (2, 0)]
    counters = b.engine.counters()
    assert (counters.arms, counters.empty_polls, counters.interrupts) == (1, 1, 0)


@pytest.mark.parametrize("layout", ["shared", "split", "split-lazy"])
def test_busy_never_arms_and_takes_no_event(connect, layout):
    a, b = connect(layout=layout, strategy="busy")
    exchange(a, b, 50)
    assert (a.engine.counters().arms, a.engine.counters().interrupts) == (0, 0)
    assert a.engine.recv_cq.channel.poll() is None


def test_adaptive_spins_through_steady_traffic_and_then_sleeps(connect):
    a, b = connect(layout="split-lazy", strategy=Adaptive(max_spin=1))
    for count in range(1, 31):
        a.send(1)
        b.await_received(count)
    assert b.engine.counters().interrupts <= 10

    def asleep():
        polls = b.engine.counters().polls
        time.sleep(0.1)
        return b.engine.counters().polls - polls <= 1  # the timer of the lazy send CQ

    eventually(asleep)


def test_adaptive_stops_spinning_when_traffic_is_sparse():
    strategy, spin = Adaptive(max_spin=0.008), 0.0
    spins = [spin := strategy._next_spin(spin, quiet) for quiet in [0.002] * 5 + [0.1] * 5]
    assert spins == [0.001, 0.002, 0.004, 0.008, 0.008, 0.004, 0.002, 0.001, 0, 0]


@pytest.mark.parametrize("strategy", ["interrupt", "tasklet", "softirq", "napi", "adaptive"])
def test_an_idle_engine_does_not_poll(connect, strategy):
    a, b = connect(layout="split", strategy=strategy)
    exchange(a, b, 10)

    def at_rest():
        before = a.engine.counters()
        time.sleep(0.2)
        return (a.engine.counters() - before).polls == 0

    eventually(at_rest)


@pytest.mark.parametrize(
    ("layout", "events"), [("shared", True), ("split", True), ("split-lazy", False)]
)
def test_send_completions_raise_events_unless_the_layout_is_lazy(connect, layout, events):
    a, _ = connect(layout=layout, strategy="interrupt")
    eventually(lambda: a.engine.counters().arms >= (2 if layout == "split" else 1))
    for _ in range(5):
        a.send(1)
        a.await_buffers()
    assert (a.engine.send_cq is a.engine.recv_cq) == (layout == "shared")
    assert bool(a.engine.counters().interrupts) == events


def test_a_lazy_timer_reaps_what_another_thread_posted(connect):
    a, _ = connect(layout="split-lazy")
    time.sleep(0.05)
    a.qp.post_send(message(0), wr_id=7)
    eventually(lambda: a.last_returned == 7)


@pytest.mark.parametrize(("sender", "completions"), [("each", 16), (Batched(chain=5), 4)])
def test_a_sender_signals_once_in_each_chain(connect, sender, completions):
    a, _ = connect(layout="split", sender=sender)
    a.send(16)
    a.await_buffers()
    assert a.engine.counters().completions == completions


def test_a_strategy_of_ones_own(connect):
    class EveryMillisecond(Strategy):
        def run(self, queue):
            while True:
                queue.poll()
                time.sleep(0.001)

    a, b = connect(strategy=EveryMillisecond())
    exchange(a, b, 50)
    assert b.received == list(range(50))
    assert b.engine.counters().interrupts == 0
