"""Real runs, between two node processes."""

import os
import shutil

import pytest

from ibpy import InvalidArgument, bench
from ibpy.bench import BenchError, Plan, Settings

ONE_CELL = {"layouts": ("shared",), "strategies": ("napi",), "senders": ("each",)}
BRIEFLY = {"seconds": 0.02, "warmup": 0, "pings": 3, "queue_depth": 64}


def results(plan, **options):
    return bench.document(bench.run(plan, **options))["results"]


@pytest.fixture(params=["soft", pytest.param("rxe", marks=pytest.mark.guest)])
def devices(request):
    if request.param == "soft":
        request.getfixturevalue("soft")
    return [f"{request.param}{n}" for n in (0, 1)]


def test_every_combination_carries_checksummed_udp_across_the_link(devices):
    on_rxe = devices[0] == "rxe0"
    settings = Settings(**BRIEFLY, rate_mbps=10 if on_rxe else 500)
    found = results(Plan(repeats=1, settings=settings), devices=devices)
    assert len(found) == 36
    for result in found:
        assert result["packets"] > 0
        assert result["latency_us"]["samples"] == 3
        assert (result["interrupts"] == 0) == (result["strategy"] == "busy")
        # rxe itself reorders, when a sender moves between CPUs with packets in the network stack.
        assert not result["out_of_order"] or result["strategy"] == "softirq" or on_rxe


@pytest.mark.rdma("rc")
def test_the_rc_workload_loses_nothing(rdma_device):
    settings = Settings(**BRIEFLY | {"seconds": 0.3})
    plan = Plan(workloads=("rc",), repeats=1, settings=settings, probes=True, **ONE_CELL)
    (result,) = results(plan, devices=[rdma_device.name])
    assert result["packets"] > settings.queue_depth  # so credit has come back
    assert (result["lost"], result["out_of_order"]) == (0, 0)
    assert result["loaded_latency_us"]["samples"] >= 100


def test_every_workload(soft):
    settings = Settings(seconds=0.1, warmup=0.01, pings=10, streams=2)
    found = results(
        Plan(workloads=tuple(bench.WORKLOADS), repeats=2, settings=settings, **ONE_CELL)
    )
    assert [result["workload"] for result in found] == list(bench.WORKLOADS)
    for result in found:
        latency = result["latency_us"]
        assert latency["samples"] == 20
        assert 0 < latency["min"] <= latency["p50"] <= latency["p99"] <= latency["max"]
        for name in (
            "throughput_mbps",
            "packets",
            "interrupts",
            "context_switches",
            "idle_return_us",
        ):
            assert result[name] > 0, name


@pytest.mark.parametrize("workload", ["udp", "verbs"])
def test_loss_and_reordering_are_what_the_device_did(soft, workload):
    from ibpy.lab.faults import Faults

    settings = Settings(seconds=0.3, warmup=0, pings=0, size=1250, rate_mbps=10)
    with Faults("soft0", fabric=soft) as faults:
        faults.impair(drop=0.2, reorder=0.1, seed=1)
        plan = Plan(workloads=(workload,), repeats=1, settings=settings, **ONE_CELL)
        (result,) = results(plan, devices=["soft0", "soft1"])
    offered = result["packets"] + result["lost"]
    assert 100 <= offered <= 301
    assert 0.1 < result["lost"] / offered < 0.3
    assert 0 < result["out_of_order"] < 0.2 * offered


def test_a_slowed_strategy_is_detected_and_a_twin_is_not(soft):
    plan = Plan(
        workloads=("verbs",),
        layouts=("shared",),
        strategies=("napi", "tests.bench.strategies:Slowed"),
        senders=("each",),
        settings=Settings(seconds=0.05, warmup=0, pings=0, budget=8, queue_depth=64),
    )
    controls = []
    while len(controls) < 4 and "no clear difference" not in controls:  # 1 in 20 differs by chance
        found = bench.document(bench.run(plan))
        napi, slowed = found["results"]
        assert napi["throughput_interval"][0] > slowed["throughput_interval"][1]
        controls.append(found["control"]["verdict"])
    assert controls[-1] == "no clear difference"


@pytest.mark.skipif(not shutil.which("iperf3"), reason="needs iperf3")
def test_iperf3_and_our_generator_offer_the_same_rate(soft):
    settings = Settings(seconds=1, warmup=0, pings=0, rate_mbps=20)
    plan = Plan(
        workloads=("udp", "tcp"), repeats=1, cross_check=True, settings=settings, **ONE_CELL
    )
    checks = bench.document(bench.run(plan))["cross_check"]
    assert [check["ratio"] for check in checks] == pytest.approx([1, 1], rel=0.3)


def test_nodes_are_pinned(soft):
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    plan = Plan(workloads=("verbs",), repeats=1, settings=Settings(**BRIEFLY), **ONE_CELL)
    run = bench.run(plan, cpus=[[first], [last]])
    assert [node.cpus for node in run.nodes] == [(first,), (last,)]


def test_the_size_follows_a_small_mtu(soft):
    soft.port("soft0").configure(mtu=1024)
    run = bench.run(Plan(repeats=1, settings=Settings(**BRIEFLY), **ONE_CELL))
    assert run.trials[0].payload_bytes == 992 * run.trials[0].packets > 0
    with pytest.raises(InvalidArgument, match="at most 992"):
        bench.run(Plan(settings=Settings(size=1000)))


def test_a_strategy_that_fails_is_reported_with_its_phase(soft):
    plan = Plan(workloads=("verbs",), strategies=("tests.bench.strategies:Broken",))
    with pytest.raises(BenchError, match=r"RuntimeError: out of order \(phase: .*, verbs "):
        bench.run(plan)
    with pytest.raises(InvalidArgument, match="not a subclass"):
        bench.run(Plan(strategies=("os:getcwd",)))
