"""Whether a message costs the same among many QPs and regions as with one."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from itertools import cycle, islice

from rows import FLAT, Row, in_turns, paired

import ibpy
from ibpy import Access, QPType
from ibpy.lab.soft import SoftFabric

MESSAGES, ROUNDS = 20_000, 9


def writer(device: ibpy.Device, qps: int, regions: int) -> Callable[[], float]:
    """Times 64-byte writes that go round every QP, and from and to every region."""
    pd, cq, memory = device.alloc_pd(), device.create_cq(16), memoryview(bytearray(64 * regions))
    senders, keep = [], []
    for _ in range(qps):
        a, b = (
            pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq, max_send_wr=8, max_recv_wr=1)
            for _ in "ab"
        )
        a.connect(b.endpoint)
        b.connect(a.endpoint)
        senders.append(a.post_write)
        keep.append(b)
    registered = [
        pd.register(memory[i : i + 64], Access.REMOTE_WRITE) for i in range(0, len(memory), 64)
    ]
    targets = [(region, region.remote) for region in registered]
    work = list(islice(zip(cycle(senders), cycle(targets)), MESSAGES))

    def run() -> float:
        start = time.perf_counter_ns()
        for post, (local, remote) in work:
            post(local, remote)
            while not (done := cq.poll(1)):
                pass
        if not done[0].ok or any(qp.closed for qp in keep[:1]):
            raise SystemExit(f"a write failed: {done[0]}")
        return (time.perf_counter_ns() - start) / MESSAGES

    return run


def costs() -> Iterator[Row]:
    with SoftFabric.create() as fabric, fabric.activated():
        for many, one, qps, regions in (
            ("1,000 QPs", "1 QP", 1000, 1),
            ("10,000 regions", "1 region", 1, 10_000),
        ):
            with ibpy.open("soft0") as crowded, ibpy.open("soft1") as empty:
                runs = writer(crowded, qps, regions), writer(empty, 1, 1)
                pairs = in_turns(*runs, ROUNDS)
            yield paired(f"A write among {many}, soft", "ns", one, pairs, at_most=FLAT)
