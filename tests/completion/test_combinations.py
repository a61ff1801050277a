"""What must hold for every layout, strategy and sender."""

import itertools
import random
import time

import pytest

from ibpy.completion import LAYOUTS, SENDERS, STRATEGIES
from tests.waiting import eventually

pytestmark = pytest.mark.rdma("direct_connect")

each_layout_and_strategy = pytest.mark.parametrize(
    ("layout", "strategy"), list(itertools.product(LAYOUTS, STRATEGIES))
)


@pytest.mark.parametrize("sender", SENDERS)
@each_layout_and_strategy
def test_checksummed_traffic_crosses_both_ways_and_every_buffer_returns(
    connect, layout, strategy, sender
):
    ends = connect(layout=layout, strategy=strategy, sender=sender, budget=8)
    for end in ends:
        end.send(100)
    for end in ends:
        end.await_received(100)
        end.await_buffers()
        assert sorted(end.received) == list(range(100))
        assert end.qp.send_room == 32


@each_layout_and_strategy
def test_a_full_send_queue_drains_with_no_inbound_packet(connect, layout, strategy):
    a, b = connect(start=False, layout=layout, strategy=strategy, depth=4)
    a.engine.start()
    a.send(20)  # b posts no new receive until it starts, so a must stall
    eventually(lambda: a.posted == 8 and a.engine.counters().stalls)
    b.engine.start()
    b.await_received(20)
    a.await_buffers()
    assert a.received == []


@each_layout_and_strategy
def test_a_completion_that_lands_at_any_moment_wakes_the_handler(connect, layout, strategy):
    a, b = connect(layout=layout, strategy=strategy, budget=1)
    pauses = random.Random(1)
    for count in range(1, 21):
        a.send(1)
        b.await_received(count)
        time.sleep(pauses.uniform(0, 300e-6))


@each_layout_and_strategy
def test_a_completion_during_the_handler_needs_no_later_one(connect, layout, strategy):
    a, b = connect(start=False, layout=layout, strategy=strategy)
    a.engine.start()

    def send_another_and_wait_until_it_is_queued(done):
        b.before_batch = lambda done: None
        a.send(1)
        a.await_buffers()

    b.before_batch = send_another_and_wait_until_it_is_queued
    b.engine.start()
    a.send(1)
    b.await_received(2)


@each_layout_and_strategy
def test_an_endless_inbound_flood_does_not_starve_sending(connect, layout, strategy):
    a, b = connect(layout=layout, strategy=strategy, budget=2, depth=16)
    a.before_batch = lambda done: time.sleep(0.001)  # so that its receive CQ is never empty
    b.send(10**9)
    a.await_received(16)
    a.send(40)
    b.await_received(40)
    a.await_buffers()
