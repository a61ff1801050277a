import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibpy.bench._results.statistics import (
    Histogram,
    median,
    paired_ratio,
    student_t,
    unpaired_ratio,
)


@pytest.mark.parametrize(("freedom", "t"), [(1, 12.706), (11, 2.201), (30, 2.042), (120, 1.980)])
def test_student_t_matches_the_printed_tables(freedom, t):
    assert student_t(freedom) == pytest.approx(t, abs=0.002)


@pytest.mark.parametrize(
    ("n", "ranks"), [(2, (1, 2)), (8, (1, 8)), (9, (2, 8)), (12, (3, 10)), (100, (40, 61))]
)
def test_the_medians_interval_matches_the_sign_tests_tables(n, ranks):
    assert median(range(n, 0, -1)) == ((n + 1) / 2, ranks)


def test_one_value_gives_no_interval_and_no_direction():
    assert median([3]) == (3, None)
    assert paired_ratio([(9, 1)]) == unpaired_ratio([9], [1, 1]) == (9, None)
    assert paired_ratio([(9, 1)]).direction == 0


def test_a_paired_ratio_by_hand():
    found = paired_ratio([(math.e**1, 1), (10 * math.e**2, 10), (math.e**3, 1)])
    margin = 4.303 / math.sqrt(3) + math.log(1.02)
    assert found.value == pytest.approx(math.e**2, rel=1e-4)
    assert found.interval == pytest.approx((math.e ** (2 - margin), math.e ** (2 + margin)), 1e-4)


@pytest.mark.parametrize("repeats", [2, 3, 5, 20])
def test_equal_things_differ_at_most_one_time_in_twenty(repeats):
    chance = random.Random(repeats)

    def draw():
        return [chance.lognormvariate(0, 0.2) for _ in range(repeats)]

    paired = [paired_ratio(list(zip(draw(), draw(), strict=True))) for _ in range(1000)]
    unpaired = [unpaired_ratio(draw(), draw()) for _ in range(1000)]
    assert 15 <= sum(abs(found.direction) for found in paired) <= 60
    assert sum(abs(found.direction) for found in unpaired) <= 60


def test_a_steady_one_percent_is_not_a_clear_difference():
    assert paired_ratio([(101, 100)] * 9).direction == 0
    assert paired_ratio([(103, 100)] * 9).direction == 1


def test_pairing_sees_through_drift():
    drift = [1, 2, 4, 8, 16]
    faster = [d * gain for d, gain in zip(drift, [1.1, 1.11, 1.09, 1.1, 1.12], strict=True)]
    assert paired_ratio(list(zip(faster, drift, strict=True))).direction == 1
    assert unpaired_ratio(faster, drift).direction == 0


@given(st.lists(st.integers(1, 10**10), min_size=1), st.integers(0, 50))
def test_merged_percentiles_are_within_half_a_percent_of_the_exact_ones(samples, cut):
    merged = Histogram.merged([Histogram.of(samples[:cut]), Histogram.of(samples[cut:])])
    ordered = sorted(samples)
    assert (merged.samples, merged.least, merged.most) == (len(samples), ordered[0], ordered[-1])
    for thousandths in 500, 990, 999:
        exact = ordered[-(-thousandths * len(samples) // 1000) - 1]
        found = merged.percentile(thousandths / 1000)
        assert found == pytest.approx(exact, rel=0.005)
        assert merged.least <= found <= merged.most
