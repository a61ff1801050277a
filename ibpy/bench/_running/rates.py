"""Finding rates: the highest that a link carries with next to no loss, and a load well below it.

The search follows RFC 2544 and MLRsearch: what a flood delivers is the first guess, bisection does
the rest, and the result is the rate that was delivered, not the one that was offered.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

TOLERATED_LOSS = 0.005
LEAST_DELIVERED = 0.9  # of the offered rate; less means that a queue grew, or the sender lagged
BISECTIONS = 4
TRIES, SEARCH_TRIES = 3, 2  # before a cell is taken to be slower, and not just disturbed
STEPS_BELOW = 2  # on the ladder, from the slowest cell's limit down to the load
LADDER = [digit * 10.0**power for power in range(-2, 7) for digit in (1, 2, 5)]  # Mbit/s


class Delivery(NamedTuple):
    """What came of a burst of load between one pair of nodes."""

    mbps: float  #: each way
    loss: float  #: the share of what was sent


class Link(Protocol):
    def burst(self, rate_mbps: float) -> Sequence[Delivery]:
        """Offers this rate on every pair at once; 0 is unlimited."""

    @property
    def least_rate(self) -> float:
        """Below it a burst has too few packets to judge."""


class Highest(NamedTuple):
    mbps: Sequence[float]  #: each way, for each pair
    never_overloaded: bool


def highest_rate(link: Link) -> Highest:
    flood = link.burst(0)
    if all(pair.loss <= TOLERATED_LOSS for pair in flood):
        return Highest([pair.mbps for pair in flood], never_overloaded=True)
    low = max(min(pair.mbps for pair in flood), link.least_rate)
    high = 2 * low  # a flood wastes CPU on what it drops, so a paced load may do better
    while not (best := _carried(link, low, SEARCH_TRIES)):
        low, high = low / 2, low
        if low < link.least_rate:
            return Highest([0] * len(flood), never_overloaded=False)
    for _ in range(BISECTIONS):
        if found := _carried(link, rate := math.sqrt(low * high), SEARCH_TRIES):
            low, best = rate, found
        else:
            high = rate
    return Highest([pair.mbps for pair in best], never_overloaded=False)


def load_below_saturation(links: Iterable[AbstractContextManager[Link]]) -> float:
    """A quarter or a fifth of a rate that all carry. It is round, so that runs tend to agree."""
    rates: list[float] = []
    for opening in links:
        with opening as link:
            if not rates:
                guess = 2 * max(min(pair.mbps for pair in link.burst(0)) for _ in range(TRIES))
                usable = [rate for rate in LADDER if rate >= link.least_rate]
                rates = [rate for rate in usable if rate <= guess] or usable[:1]
            while len(rates) > 1 and not _carried(link, rates[-1], TRIES):
                rates.pop()
    return LADDER[max(LADDER.index(rates[-1]) - STEPS_BELOW, 0)]


def _carried(link: Link, rate: float, tries: int) -> Sequence[Delivery] | None:
    """The first burst that got through."""
    for _ in range(tries):
        found = link.burst(rate)
        if all(p.loss <= TOLERATED_LOSS and p.mbps >= LEAST_DELIVERED * rate for p in found):
            return found
    return None
