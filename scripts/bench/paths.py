"""Path look-ups from a real OpenSM, beside those of a plain C client (paths.c).

    ibpy lab run --on ibsim -- python scripts/bench/paths.py

Every uncached look-up has a service ID of its own, so that each is a query on the wire.
"""

import asyncio
import itertools
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from programs import compiled
from rows import Row, alone, in_turns, paired, show

from ibpy.sa import SAClient

DGID = "fe80::2:c903:0:41"
C_IN_FLIGHT = 8
LOOK_UPS, AT_ONCE = 20_000, 500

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


def python_rate(look_up: Callable[[SAClient, Sequence[int]], None]) -> float:
    ids = list(itertools.islice(service_ids, LOOK_UPS))
    with SAClient(timeout=60) as sa:
        start = time.perf_counter()
        look_up(sa, ids)
        return LOOK_UPS / (time.perf_counter() - start)


def cached_microseconds() -> float:
    with SAClient() as sa:
        sa.path(DGID, service_id=1)
        runs = timeit.repeat(lambda: sa.path(DGID, service_id=1), number=50_000, repeat=5)
    return statistics.median(runs) / 50_000 * 1e6


def measure() -> Iterator[Row]:
    with compiled("paths.c", "-libumad") as program:
        command = [str(word) for word in (program, LOOK_UPS, C_IN_FLIGHT, DGID)]

        def c_rate() -> float:
            return float(subprocess.check_output(command))

        for name, look_up, rounds, least in (
            ("paths()", with_paths, 7, 0.8),
            ("submit_path()", with_futures, 3, None),
            ("path_async()", with_asyncio, 3, 0.7),
            ("path(), one by one", one_by_one, 3, None),
        ):
            pairs = in_turns(partial(python_rate, look_up), c_rate, rounds)
            against = f"C, {C_IN_FLIGHT} in flight"
            yield paired(f"Uncached look-ups, {name}", "/s", against, pairs, at_least=least)
    yield alone("A cached look-up", "µs", cached_microseconds(), at_most=5)


if __name__ == "__main__":
    show(measure(), as_json="--json" in sys.argv)
