"""The embedded device between two processes, measured by perftest.

ibpy lab run --on soft -- python scripts/bench/soft_device.py
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from programs import MEBIBYTES_A_SECOND, MEDIAN_MICROSECONDS, MILLIONS_A_SECOND, perftest
from rows import Row, alone, show

import ibpy

ROUNDS, IDLE_SECONDS = 3, 3
MEBIBYTE = 2**20


def median(command: str, column: int) -> float:
    return statistics.median(perftest(command, column) for _ in range(ROUNDS))


def idle_cpu_ms() -> float:
    """Of all threads but this one, with a connection that has been used and an armed CQ."""
    with ibpy.open() as device:
        pd, cq = device.alloc_pd(), device.create_cq(16)
        qp = pd.create_qp(ibpy.QPType.RC, send_cq=cq, recv_cq=cq, max_send_wr=4, max_recv_wr=4)
        qp.connect(qp.endpoint)
        qp.post_recv(pd.alloc(8))
        qp.post_send(b"")
        cq.wait(2)
        cq.arm()
        time.sleep(1)  # the last acknowledgement's timer runs out
        before = other_threads_ns()
        time.sleep(IDLE_SECONDS)
        return (other_threads_ns() - before) / 1e6


def other_threads_ns() -> int:
    threads = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in threads)


def measure() -> Iterator[Row]:
    rate = median("ib_send_bw -s 64 -n 2000000", MILLIONS_A_SECOND)
    yield alone("ib_send_bw, 64 bytes", "M/s", rate, at_least=1)
    speed = median(f"ib_write_bw -s {MEBIBYTE} -n 2000", MEBIBYTES_A_SECOND) * MEBIBYTE / 1e9
    yield alone("ib_write_bw, 1 MiB", "GB/s", speed, at_least=2)
    yield alone("ib_send_lat, one way", "µs", median("ib_send_lat -n 5000", MEDIAN_MICROSECONDS))
    yield alone("ib_read_lat", "µs", median("ib_read_lat -n 5000", MEDIAN_MICROSECONDS))
    yield alone(f"The device's CPU in {IDLE_SECONDS} idle seconds", "ms", idle_cpu_ms(), at_most=0)


if __name__ == "__main__":
    show(measure(), as_json="--json" in sys.argv)
