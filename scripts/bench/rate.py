"""The rate of 64-byte RC sends between two processes, beside perftest's ib_send_bw.

    ibpy lab run --on soft -- python scripts/bench/rate.py

Both post lists of 64 and signal the last, have 128 sends and 512 receives, and spin.
"""

from __future__ import annotations

import multiprocessing
import sys
import time
from multiprocessing.connection import Connection

from programs import MILLIONS_A_SECOND, lab_devices, perftest
from rows import in_turns, paired, show

import ibpy

SIZE, CHAIN, SENDS, RECEIVES = 64, 64, 128, 512
SECONDS, MARGIN, ROUNDS = 4, 1, 9
RESULT = multiprocessing.Value("d")


def connected(name: str, peer: Connection) -> ibpy.QueuePair:
    device = ibpy.open(name)
    cq = device.create_cq(SENDS + RECEIVES)
    qp = device.alloc_pd().create_qp(
        ibpy.QPType.RC, send_cq=cq, recv_cq=cq, max_send_wr=SENDS, max_recv_wr=RECEIVES
    )
    peer.send(qp.endpoint)
    qp.connect(peer.recv())
    return qp


def receive(name: str, peer: Connection) -> None:
    qp, done = connected(name, peer), ibpy.Completions(CHAIN)
    refill, poll_into = qp.recv_batch([qp.pd.alloc(SIZE)] * CHAIN), qp.recv_cq.poll_into
    for _ in range(RECEIVES // CHAIN):
        refill.post()
    peer.send("ready")
    used = 0
    while True:
        used += poll_into(done)
        if used >= CHAIN:
            refill.post()
            used -= CHAIN


def send(name: str, peer: Connection) -> None:
    qp, done = connected(name, peer), ibpy.Completions(SENDS)
    chain, poll_into = (
        qp.batch([qp.pd.alloc(SIZE)] * CHAIN, signal_every=CHAIN),
        qp.send_cq.poll_into,
    )
    peer.recv()
    for _ in range(SENDS // CHAIN):
        chain.post()

    def rate_over(seconds: float) -> float:
        start, chains = time.monotonic(), 0
        while (spent := time.monotonic() - start) < seconds:
            while not (count := poll_into(done)):
                pass
            done.check()
            chains += count
            for _ in range(count):
                chain.post()
        return chains * CHAIN / spent

    rate_over(MARGIN)
    RESULT.value = rate_over(SECONDS - 2 * MARGIN)


def with_ibpy() -> float:
    sender, receiver = lab_devices()
    context, ends = multiprocessing.get_context("fork"), multiprocessing.Pipe()
    server = context.Process(target=receive, args=(receiver, ends[0]), daemon=True)
    client = context.Process(target=send, args=(sender, ends[1]), daemon=True)
    server.start()
    client.start()
    client.join(120)
    server.kill()
    server.join()
    if client.exitcode != 0:
        sys.exit("the sender failed")
    return float(RESULT.value) / 1e6


def with_perftest() -> float:
    shape = f"-s {SIZE} -l {CHAIN} --recv_post_list {CHAIN} -Q {CHAIN} -t {SENDS} -r {RECEIVES}"
    return perftest(f"ib_send_bw {shape} -D {SECONDS} -f {MARGIN}", MILLIONS_A_SECOND)


if __name__ == "__main__":
    pairs = in_turns(with_ibpy, with_perftest, ROUNDS)
    row = paired("64-byte RC sends, batched", "M/s", "ib_send_bw", pairs, at_least=0.95)
    show([row], as_json="--json" in sys.argv)
