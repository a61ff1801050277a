"""Compares ibpy's path look-ups with those of a plain C client, and exits 1 if a target is missed.

    ibpy lab run --on ibsim -- python scripts/bench_sa/run.py

The clients take turns, and each ratio is the median over the rounds. Every uncached look-up has a
service ID of its own, so that each is a query on the wire.
"""

import argparse
import asyncio
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path

from ibpy.sa import SAClient

DGID = "fe80::2:c903:0:41"
C_IN_FLIGHT = 8
LEAST_RATIO, MOST_CACHED_MICROSECONDS = 0.8, 5.0
AT_ONCE = 500

service_ids = itertools.count(1 << 32)


def with_paths(sa: SAClient, ids: Sequence[int]) -> None:
    for result in sa.paths([(DGID, {"service_id": n}) for n in ids]):
        if isinstance(result, Exception):
            raise result


def with_futures(sa: SAClient, ids: Sequence[int]) -> None:
    for first in range(0, len(ids), AT_ONCE):
        for future in [sa.submit_path(DGID, service_id=n) for n in ids[first : first + AT_ONCE]]:
            future.result()


def with_asyncio(sa: SAClient, ids: Sequence[int]) -> None:
    async def gather() -> None:
        for first in range(0, len(ids), AT_ONCE):
            some = ids[first : first + AT_ONCE]
            await asyncio.gather(*(sa.path_async(DGID, service_id=n) for n in some))

    asyncio.run(gather())


def one_by_one(sa: SAClient, ids: Sequence[int]) -> None:
    for n in ids:
        sa.path(DGID, service_id=n)


def python_rate(look_up: Callable[[SAClient, Sequence[int]], None], count: int) -> float:
    ids = list(itertools.islice(service_ids, count))
    with SAClient(timeout=60) as sa:
        start = time.perf_counter()
        look_up(sa, ids)
        return count / (time.perf_counter() - start)


def cached_microseconds() -> float:
    with SAClient() as sa:
        sa.path(DGID, service_id=1)
        runs = timeit.repeat(lambda: sa.path(DGID, service_id=1), number=50_000, repeat=5)
    return statistics.median(runs) / 50_000 * 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20_000, help="look-ups in a round")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--all", action="store_true", help="also time the other ways to ask")
    arguments = parser.parse_args()
    ways = {"paths()": with_paths}
    if arguments.all:
        ways |= {"submit_path()": with_futures, "path_async()": with_asyncio, "path()": one_by_one}

    c_rates: list[float] = []
    rates: dict[str, list[float]] = {name: [] for name in ways}
    with tempfile.TemporaryDirectory() as folder:
        baseline, source = Path(folder, "baseline"), Path(__file__).with_name("baseline.c")
        subprocess.run(["cc", "-O2", "-Wall", "-o", baseline, source, "-libumad"], check=True)
        command = [str(word) for word in (baseline, arguments.count, C_IN_FLIGHT, DGID)]
        for _ in range(arguments.rounds):
            c_rates.append(float(subprocess.check_output(command)))
            for name, look_up in ways.items():
                rates[name].append(python_rate(look_up, arguments.count))

    print(f"{f'C, {C_IN_FLIGHT} in flight':16}{statistics.median(c_rates):8.0f}/s")
    medians = {}
    for name, measured in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(measured, c_rates, strict=True)]
        medians[name] = statistics.median(ratios)
        print(
            f"{name:16}{statistics.median(measured):8.0f}/s  {medians[name]:.2f} of C "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )
    cached = cached_microseconds()
    print(f"{'cached path()':16}{cached:8.2f} µs")
    holds = medians["paths()"] >= LEAST_RATIO and cached < MOST_CACHED_MICROSECONDS
    print(
        f"targets (paths() at least {LEAST_RATIO} of C, cached under "
        f"{MOST_CACHED_MICROSECONDS:g} µs): {'met' if holds else 'MISSED'}"
    )
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
