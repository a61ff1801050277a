import pytest

from ibpy.cm import _turns
from ibpy.cm._turns import AT_ONCE, Turn


@pytest.fixture(autouse=True)
def empty_queue(monkeypatch):
    monkeypatch.setattr(_turns, "_queue", _turns._Queue())


def queued(*progress):
    turns = [Turn(each) for each in progress]
    for turn in turns:
        turn.take(patience=0)
    return turns


def called(turns):
    return [turn.called.is_set() for turn in turns]


def test_a_free_place_goes_to_whoever_is_furthest_along_and_then_to_the_first_to_come():
    working, waiting = queued(*[0] * AT_ONCE), queued(0, 5, 0)
    assert (all(called(working)), any(called(waiting))) == (True, False)
    working[0].give_up()
    assert called(waiting) == [False, True, False]
    working[1].give_up()
    assert called(waiting) == [True, True, False]


def test_one_that_stopped_waiting_takes_no_place():
    working, waiting = queued(*[0] * AT_ONCE), queued(0, 0)
    waiting[0].give_up()
    waiting[0].give_up()
    assert called(waiting) == [False, False]
    working[0].give_up()
    assert called(waiting) == [False, True]
