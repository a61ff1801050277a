"""Runs with made-up figures, for testing all that comes after measuring."""

import random
from dataclasses import replace

from ibpy.bench import Plan, Run
from ibpy.bench._results.environment import Environment
from ibpy.bench._results.run import Trial
from ibpy.bench._results.statistics import Histogram

NODE = Environment(
    fabric="host",
    emulated=False,
    host="left",
    device="mlx5_0:1",
    device_kind="hardware",
    firmware="20.31",
    link_layer="infiniband",
    rate_gbps=100,
    mtu=4096,
    completion_vectors=8,
    processor="Example",
    cpus=(0, 1),
    governor=None,
    load_average=0,
    kernel="6.1",
    python="3.11",
    ibpy="0.1",
    has_iperf3=True,
    no_link_because=None,
)


def made_up_run(speed=lambda cell: 1, *, noise=0.02, seed=0, pairs=1, node=(), **plan):
    """Each cell moves `speed(cell)` times 100,000 packets a second, at a fixed cost in all."""
    chance = random.Random(seed)
    run = Run(
        started="2001-02-03T04:05:06+00:00",
        plan=Plan(**plan),
        nodes=(replace(NODE, **dict(node)),) * 2 * pairs,
    )
    for repeat, cell in run.plan.schedule():
        for pair in range(pairs):
            packets = int(100_000 * speed(cell) * chance.lognormvariate(0, noise))
            trial = Trial(
                cell=cell,
                repeat=repeat,
                pair=pair,
                seconds=1,
                packets=packets,
                payload_bytes=1250 * packets,
                lost=50_000,
                sink_drops=0,
                out_of_order=300 * (cell.strategy == "softirq"),
                interrupts=1000,
                context_switches=2000,
                cq_polls=4000,
                empty_polls=1000,
                completions=packets,
                cpu_seconds=1,
                idle_return_us=20,
                round_trips=Histogram.of([10**10 // max(packets, 1) + i for i in range(10)]),
            )
            run.trials.append(trial)
    return run
