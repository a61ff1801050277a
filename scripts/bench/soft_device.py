"""The embedded device between two processes, measured by perftest and cmtime.

ibpy lab run --on soft -- python scripts/bench/soft_device.py
"""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from programs import MEBIBYTES_A_SECOND, MEDIAN_MICROSECONDS, MILLIONS_A_SECOND, perftest, running
from rows import Row, alone, show

import ibpy

ROUNDS, CM_ROUNDS, IDLE_SECONDS = 3, 9, 3
CLIENT, SERVER = "192.0.2.1", "192.0.2.2"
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


def connection_microseconds(at_once: int) -> float:
    """What cmtime takes for each connection, from creating its id to destroying it.

    Its server is good for one run only: after that it uses a CQ that it has destroyed.
    """
    with running(["cmtime", "-b", SERVER], stdout=subprocess.DEVNULL):
        time.sleep(0.2)
        command = "cmtime", "-b", CLIENT, "-s", SERVER, "-c", str(at_once)
        text = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT, timeout=60)
    if re.search("error|failure", text):
        sys.exit(f"cmtime did not connect:\n{text}")
    return sum(map(float, re.findall(r"^[a-z ]+:.* ([\d.]+)$", text, re.MULTILINE)))


def cmtime(at_once: int) -> float:
    return statistics.median(connection_microseconds(at_once) for _ in range(CM_ROUNDS)) / 1000


def measure() -> Iterator[Row]:
    rate = median("ib_send_bw -s 64 -n 2000000", MILLIONS_A_SECOND)
    yield alone("ib_send_bw, 64 bytes", "M/s", rate, at_least=1)
    speed = median(f"ib_write_bw -s {MEBIBYTE} -n 2000", MEBIBYTES_A_SECOND) * MEBIBYTE / 1e9
    yield alone("ib_write_bw, 1 MiB", "GB/s", speed, at_least=2)
    yield alone("ib_send_lat, one way", "µs", median("ib_send_lat -n 5000", MEDIAN_MICROSECONDS))
    yield alone("ib_read_lat", "µs", median("ib_read_lat -n 5000", MEDIAN_MICROSECONDS))
    yield alone("cmtime, each of 100 connections", "ms", cmtime(100), at_most=1)
    yield alone("cmtime, each of 2,000", "ms", cmtime(2000), at_most=1)
    yield alone("cmtime, the first between two new processes", "ms", cmtime(1))
    yield alone(f"The device's CPU in {IDLE_SECONDS} idle seconds", "ms", idle_cpu_ms(), at_most=0)


if __name__ == "__main__":
    show(measure(), as_json="--json" in sys.argv)
