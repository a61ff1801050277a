import itertools
import math

import pytest

from ibpy._runtime import Spinner, spinning


@pytest.fixture
def spins(monkeypatch):
    """Gives for how many microseconds a wait that begins at a time spins. Each look takes one."""
    spinner = Spinner()

    def wait(now, *, last_traffic=None, answer_after=math.inf, deadline=math.inf):
        clock, looks = (now + n * 1e-6 for n in itertools.count()), []
        monkeypatch.setattr(spinning, "monotonic", lambda: next(clock))
        spinner.last_traffic = now if last_traffic is None else last_traffic
        spinner.spin(
            lambda left: looks.append(left) or len(looks) >= answer_after or None, deadline
        )
        return len(looks)

    return wait


def test_a_spin_follows_recent_traffic_and_is_short(spins):
    assert 48 <= spins(1) <= 50
    assert spins(2, answer_after=5) == 5
    assert spins(3, deadline=3 + 10.5e-6) == 10
    assert spins(4, last_traffic=3.99) == 0


def test_spins_that_keep_failing_stop_for_a_while(spins):
    tried = [bool(spins(1.001 + n * 1e-4)) for n in range(100)]
    assert tried == 8 * [True] + 92 * [False]
    assert spins(1.021)
