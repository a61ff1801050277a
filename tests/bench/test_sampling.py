"""Finding rates, and sampling until a question is settled, with made-up links and trials."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest

from ibpy.bench import Settings, document
from ibpy.bench._nodes.cpus import for_two_nodes
from ibpy.bench._results.sampling import steps
from ibpy.bench._results.statistics import sequential_ratio
from ibpy.bench._running.rates import Delivery, highest_rate, load_below_saturation
from ibpy.bench._workloads.base import Probes
from tests.bench.made_up import made_up_run

A, B = "shared/napi/each", "split/napi/each"


def sampled(cost, *, noise=0.03, budget=400, gil=lambda cell: 0, **plan):
    """Each trial takes a second, and costs `cost(cell)`."""
    plan |= {"compare": ((A, B),), "settings": Settings(rate_mbps=10), "time_budget": budget}
    run, chance = made_up_run(repeats=1, **plan), random.Random(0)
    model, run.trials = run.trials[0], []
    for repeat, cell, _ in steps(run):
        seconds = cost(cell) * chance.lognormvariate(0, noise)
        trial = replace(model, cell=cell, repeat=repeat, cpu_seconds=seconds, gil_seconds=gil(cell))
        run.trials.append(trial)
        run.spent += 1
    return document(run)


@pytest.mark.parametrize(
    ("ratio", "options", "verdict"),
    [
        (0.8, {}, "a is better"),
        (1.15, {}, "b is better"),
        (1, {}, "no difference"),
        (1, {"noise": 0.5, "budget": 30}, "not settled"),
        (1.05, {"margin": 0.01}, "b is better"),
    ],
)
def test_sampling_ends_with_a_verdict_or_with_the_time(ratio, options, verdict):
    found = sampled(lambda cell: ratio if cell.combination == A else 1, **options)
    (compared,) = found["comparisons"]  # the rate caps throughput
    assert (compared["measure"], compared["verdict"]) == ("cpu_per_packet", verdict)
    assert compared["interval"][0] < ratio < compared["interval"][1]
    assert (found["spent"] < found["plan"]["time_budget"]) == (verdict != "not settled")
    assert (found["complete"], found["trusted"]) == (True, True)


def test_looking_after_every_pair_is_wrong_no_more_often_than_allowed():
    def ever_wrong(chance):
        pairs = [(chance.lognormvariate(0, 0.2), 1) for _ in range(60)]
        return any(sequential_ratio(pairs[:n], alpha=0.2).direction for n in range(1, 61))

    assert 0 < sum(ever_wrong(random.Random(seed)) for seed in range(200)) <= 40


def test_more_questions_widen_each_interval():
    def width(*pairs):
        run = made_up_run(repeats=20, compare=pairs[:1])
        run.plan = replace(run.plan, compare=pairs)
        low, high = document(run)["comparisons"][0]["interval"]
        return high / low

    assert width((A, B), (A, "shared/busy/each")) > width((A, B))


def test_a_failed_self_check_leaves_the_run_untrusted():
    found = document(made_up_run(lambda cell: 0.6 if cell.twin else 1, strategies=("napi",)))
    assert (found["trusted"], found["recommendations"]) == (False, [])
    assert "self-check failed" in found["untrusted_because"][0]


@pytest.mark.parametrize(("waited", "explains"), [(0.01, False), (0.5, True)])
def test_the_gil_is_named_where_it_could_explain_a_verdict(waited, explains):
    found = sampled(
        lambda cell: 1 + 0.3 * (cell.combination == B),
        gil=lambda cell: waited * (cell.combination == B),
    )
    assert found["comparisons"][0]["gil_may_explain"] == explains


class Link:
    """Carries up to `capacity`, and less under a flood, as real ones do."""

    least_rate = 1

    def __init__(self, capacity, generator=10_000):
        self.capacity, self.generator = capacity, generator

    def burst(self, rate_mbps):
        offered = rate_mbps or self.generator
        carried = offered if offered <= self.capacity else 0.8 * self.capacity
        return [Delivery(carried, 1 - carried / offered)]


@pytest.mark.parametrize("capacity", [3, 700, 4321])
def test_the_search_finds_the_highest_rate_without_loss(capacity):
    (found,), never_overloaded = highest_rate(Link(capacity))
    assert (0.95 * capacity <= found <= capacity, never_overloaded) == (True, False)


def test_a_generator_that_cannot_overload_the_link_is_told():
    assert highest_rate(Link(500, generator=100)) == ([100], True)


def test_the_load_is_well_below_what_the_slowest_cell_carries():
    assert load_below_saturation(nullcontext(Link(c)) for c in (3000, 600, 2000)) == 100


def test_a_stall_shows_in_every_probe_that_was_due_during_it():
    probes = Probes(1000, seconds=1)
    stall_ends = 500_000_000
    for number, due in enumerate(probes.due):
        probes.echoed[number] = max(due, stall_ends) + 1000
    assert probes.round_trips().percentile(0.75) > stall_ends / 4


def test_two_nodes_get_cpus_of_their_own():
    assert for_two_nodes({9000}) == [{9000}]
    assert for_two_nodes(range(9000, 9005)) == [{9000, 9001}, {9002, 9003}]
