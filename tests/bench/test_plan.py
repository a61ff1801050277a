from collections import Counter

import pytest

from ibpy import InvalidArgument
from ibpy.bench import Plan, Settings
from ibpy.bench._nodes.ranks import current_job, pair_up
from ibpy.bench._nodes.remote import Address
from ibpy.bench._plan import parse_cpus


def test_every_repeat_visits_every_cell_once_in_a_new_order():
    plan = Plan(repeats=3)
    rounds = [[cell for repeat, cell in plan.schedule() if repeat == r] for r in range(3)]
    assert [repeat for repeat, _ in plan.schedule()] == [0] * 37 + [1] * 37 + [2] * 37
    assert all(Counter(cells) == Counter(plan.cells() + plan.twins()) for cells in rounds)
    assert rounds[0] != rounds[1] != rounds[2]


def test_a_choice_given_twice_counts_once():
    assert Plan(strategies=("napi", "busy", "napi")).strategies == ("napi", "busy")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Settings(seconds=float("nan")),
        lambda: Settings(seconds=0),
        lambda: Settings(seconds=1e9),
        lambda: Settings(rate_mbps=-1),
        lambda: Settings(size=8),
        lambda: Settings(pings=-1),
        lambda: Plan(repeats=0),
        lambda: Plan(layouts=()),
        lambda: Plan(strategies=("nappy",)),
        lambda: Plan(workloads=("verbs",), cross_check=True),
        lambda: parse_cpus("3-1"),
        lambda: parse_cpus("0-99999999999"),
        lambda: Address.parse(":80"),
        lambda: Address.parse("host:70000"),
        lambda: current_job({"PMI_RANK": "0", "PMI_SIZE": "3"}),
    ],
)
def test_what_is_out_of_range_is_refused(make):
    with pytest.raises(InvalidArgument):
        make()


def test_ordinary_spellings():
    assert parse_cpus("0-2, 8") == {0, 1, 2, 8}
    assert [Address.parse(t) for t in ("a", "a:1", "fe80::1", "[fe80::1]:2", "[::1]")] == [
        *(("a", 7472), ("a", 1), ("fe80::1", 7472), ("fe80::1", 2), ("::1", 7472))
    ]


def test_launchers_are_recognised():
    slurm = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
    mpi = {"OMPI_COMM_WORLD_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}
    job = current_job(slurm)
    assert (job.rank, job.size, job.one_host) == (1, 2, False)
    job = current_job(slurm | mpi | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"})
    assert (job.rank, job.size, job.one_host) == (3, 4, True)
    assert current_job({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}) is None  # a batch script
    assert (
        current_job(slurm | {"SLURM_STEP_ID": "1"}).rendezvous_file
        != current_job(slurm).rendezvous_file
    )


@pytest.mark.parametrize("hosts", ["aabb", "abab", "abcabc", "aabbcc", "baab"])
def test_pairs_span_hosts_however_the_ranks_were_dealt(hosts):
    order = pair_up(list(hosts))
    assert sorted(order) == list(range(len(hosts)))
    assert all(hosts[a] != hosts[b] for a, b in zip(order[::2], order[1::2], strict=True))
