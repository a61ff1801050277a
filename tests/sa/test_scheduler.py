"""When queries are sent, in simulated time."""

import random
from concurrent.futures import Future

import pytest

import ibpy
from ibpy.sa import _scheduler
from ibpy.sa._errors import BUSY
from ibpy.sa._scheduler import Scheduler, Waiter


@pytest.fixture
def scheduler():
    return Scheduler(hides_segments=True, jitter=random.Random(0))


def submit(scheduler, number, deadline=1000.0, method=1):
    waiter = Waiter(Future(), print, deadline)
    scheduler.submit(bytes([1, 3, 2, method]) + number.to_bytes(4), waiter)
    return waiter


def test_identical_queries_are_one(scheduler):
    waiters = [submit(scheduler, 1) for _ in range(100)]
    ((query, _),) = scheduler.take()
    assert scheduler.answered(query, 0, 0.001, 0) == waiters


def test_no_more_than_the_cap_are_active_and_they_go_in_order(scheduler):
    scheduler.cap = 8
    waiters = [submit(scheduler, number) for number in range(1000)]
    answered, active = [], []
    while active := active + [query for query, _ in scheduler.take()]:
        assert len(active) == min(8, 1000 - len(answered))
        answered += scheduler.answered(active.pop(0), 0, 0.001, 0)
    assert answered == waiters


def test_each_retry_after_a_loss_waits_longer_with_jitter(scheduler):
    submit(scheduler, 1)
    waits = []
    for _ in range(30):
        ((query, wait),) = scheduler.take()
        waits.append(wait)
        scheduler.lost(query)
    assert waits[0] < waits[2] < waits[4] < waits[6]
    assert len(set(waits)) == 30
    assert max(waits) <= 1.25 * _scheduler.MAX_WAIT


def test_a_slow_sa_is_given_longer(scheduler):
    for number in range(30):
        submit(scheduler, number)
        ((query, wait),) = scheduler.take()
        scheduler.answered(query, 0, 0.2, 0)
    assert wait > 0.4


def test_a_table_is_given_longer(scheduler):
    submit(scheduler, 1, method=0x12)
    assert scheduler.take()[0][1] > 0.75


def test_busy_is_retried_after_growing_rests_in_which_it_keeps_its_place(scheduler):
    scheduler.cap = 1
    first, _ = submit(scheduler, 1), submit(scheduler, 2)
    now, rests = 0.0, []
    for _ in range(10):
        ((query, _),) = scheduler.take()
        assert query.waiters == [first]
        assert scheduler.answered(query, BUSY, 0.001, now) == []
        assert scheduler.take() == []
        rests.append(scheduler.deadline - now)
        scheduler.expire(now := scheduler.deadline)
    assert rests[:6] == sorted(rests[:6])
    assert len(set(rests)) == 10
    assert 0.5 <= rests[-1] <= 1


def test_each_waiter_has_its_own_deadline(scheduler):
    hasty, patient = submit(scheduler, 1, deadline=1), submit(scheduler, 1, deadline=9)
    ((query, _),) = scheduler.take()
    assert (scheduler.deadline, scheduler.expire(1)) == (1, [(hasty, "did not answer")])
    assert scheduler.answered(query, 0, 0.001, 2) == [patient]


def test_a_query_that_nobody_waits_for_is_not_sent_again(scheduler):
    waiter = submit(scheduler, 1)
    ((query, _),) = scheduler.take()
    waiter.sink.cancel()
    scheduler.lost(query)
    assert (scheduler.take(), scheduler._queries) == ([], {})


def test_an_answer_from_before_a_change_is_asked_for_again_under_a_new_id(scheduler):
    waiter = submit(scheduler, 1)
    ((query, _),) = scheduler.take()
    old_tid = query.tid
    scheduler.subnet_changed()
    assert scheduler.answered(query, 0, 0.001, 0) == []
    assert scheduler.take()[0][0].tid != old_tid
    assert scheduler.answered(query, 0, 0.001, 0) == [waiter]


def test_the_queue_is_limited(scheduler, monkeypatch):
    monkeypatch.setattr(_scheduler, "MAX_QUERIES", 2)
    for number in 1, 2, 2:
        submit(scheduler, number)
    with pytest.raises(ibpy.QueueFull):
        submit(scheduler, 3)
