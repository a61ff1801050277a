"""Medians and ratios with their intervals, and percentiles of round trips."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from ibpy._errors import InvalidArgument

CONFIDENCE = 0.95
# A fixed sample's interval is this much wider each way, for a bias that all repeats may share.
ALLOWANCE = 1.02
# Of the effect, in standard deviations. It moves where a confidence sequence is narrowest.
_PRIOR_PRECISION = 0.5

# Student's t at that confidence, for 1 to 10 degrees of freedom; Fisher's series serves beyond.
_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


class Estimate(NamedTuple):
    value: float
    interval: tuple[float, float] | None  #: None when the repeats are too few

    @property
    def direction(self) -> int:
        """For a ratio: 1 or -1 if its whole interval lies above or below 1, else 0."""
        return (self.interval[0] > 1) - (self.interval[1] < 1) if self.interval else 0


def significant(value: float, digits: int = 5) -> float:
    return float(f"{value:.{digits}g}")


def median(values: Sequence[float]) -> Estimate:
    """The interval is the sign test's. Below six values it is their range, which covers less."""
    ordered, n = sorted(values), len(values)
    trimmed, tail = 0, 1 + n
    while 2 * tail / 2**n <= 1 - CONFIDENCE:
        trimmed += 1
        tail += math.comb(n, trimmed + 1)
    interval = significant(ordered[trimmed]), significant(ordered[-1 - trimmed])
    return Estimate(significant(statistics.median(ordered)), interval if n > 1 else None)


def paired_ratio(pairs: Sequence[tuple[float, float]]) -> Estimate:
    """The geometric mean of a/b. Each pair is from one repeat, so slow drift cancels."""
    logs = [math.log(a / b) for a, b in pairs]
    error = statistics.stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else 0
    return _students(statistics.fmean(logs), error, freedom=len(logs) - 1)


def sequential_ratio(pairs: Sequence[tuple[float, float]], alpha: float) -> Estimate:
    """As `paired_ratio`, but with a confidence sequence, which may be looked at after every pair.

    The chance that it ever leaves out the true ratio is at most `alpha`. It holds the means that
    the t-test's Bayes factor does not reject at 1 / alpha. That factor is a martingale whatever the
    variance (Lai, 1976; Wang and Ramdas, 2023). A few pairs give no interval at all.
    """
    logs = [math.log(a / b) for a, b in pairs]
    n, mean = len(logs), statistics.fmean(logs)
    variance = statistics.fmean((log - mean) ** 2 for log in logs)
    weight = n + _PRIOR_PRECISION
    k = (1 - (alpha**2 * _PRIOR_PRECISION / weight) ** (1 / n)) * weight / n
    return _from_logs(mean, math.sqrt(variance * k / (1 - k)) if k < 1 else None)


def unpaired_ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """The ratio of the geometric means of two separate runs, with Welch's interval."""
    groups = [[math.log(value) for value in group] for group in (above, below)]
    mean = statistics.fmean(groups[0]) - statistics.fmean(groups[1])
    if min(map(len, groups)) < 2:
        return _from_logs(mean, None)
    shares = [statistics.variance(group) / len(group) for group in groups]
    spread = sum(share**2 / (len(group) - 1) for share, group in zip(shares, groups, strict=True))
    freedom = max(1, int(sum(shares) ** 2 / spread)) if spread else 1
    return _students(mean, math.sqrt(sum(shares)), freedom)


def _students(mean: float, error: float, freedom: int) -> Estimate:
    return _from_logs(mean, student_t(freedom) * error + math.log(ALLOWANCE) if freedom else None)


def _from_logs(mean: float, margin: float | None) -> Estimate:
    def plain(log: float) -> float:
        return significant(math.exp(min(log, 700)))  # two wild repeats could overflow a float

    if margin is None:
        return Estimate(plain(mean), None)
    return Estimate(plain(mean), (plain(mean - margin), plain(mean + margin)))


def student_t(freedom: int) -> float:
    if freedom <= len(_T):
        return _T[freedom - 1]
    z = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))


@dataclass(frozen=True)
class Histogram:
    """Durations in nanoseconds, counted to three significant digits. The extremes are exact."""

    values: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()
    least: int = 0
    most: int = 0

    def __post_init__(self) -> None:
        if len(self.values) != len(self.counts) or not all(self.counts):
            raise InvalidArgument("a histogram needs a count above 0 for each of its values")

    @classmethod
    def of(cls, nanoseconds: Sequence[int]) -> Self:
        counts = Counter(round(value, 3 - len(str(value))) for value in nanoseconds)
        return cls._from_counts(counts, nanoseconds)

    @classmethod
    def merged(cls, histograms: Iterable["Histogram"]) -> Self:
        counts: Counter[int] = Counter()
        extremes: list[int] = []
        for histogram in histograms:
            if histogram.values:
                counts.update(dict(zip(histogram.values, histogram.counts, strict=True)))
                extremes += histogram.least, histogram.most
        return cls._from_counts(counts, extremes)

    @classmethod
    def _from_counts(cls, counts: Counter[int], extremes: Sequence[int]) -> Self:
        if not counts:
            return cls()
        values = tuple(sorted(counts))
        return cls(values, tuple(counts[value] for value in values), min(extremes), max(extremes))

    @property
    def samples(self) -> int:
        return sum(self.counts)

    def percentile(self, fraction: float) -> int | None:
        """By nearest rank: the least value that `fraction` of the samples do not exceed."""
        rank = math.ceil(round(fraction * self.samples, 6))
        for value, count in zip(self.values, self.counts, strict=True):
            rank -= count
            if rank <= 0:
                return min(max(value, self.least), self.most)
        return None
