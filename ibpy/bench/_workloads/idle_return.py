"""How long an idle sender waits for its buffer, which is the price of a lazy send CQ."""

import statistics
import time
from queue import SimpleQueue

from ibpy.bench._nodes.protocol import Setup
from ibpy.bench._workloads.base import PING_SIZE, engine_options
from ibpy.completion import Engine, Transmit
from ibpy.verbs import Completions, Destination, Device, QPType

IDLE_PROBES = 5


def idle_return_us(device: Device, setup: Setup) -> float:
    """How long after a source's last post its buffer comes back, when no other traffic follows.

    It uses a queue pair of its own, which sends to itself and posts no receive.
    """
    posted_at: SimpleQueue[int] = SimpleQueue()
    delays: SimpleQueue[int | BaseException] = SimpleQueue()
    wanted: list[Destination] = []

    def transmit(chain: int) -> Transmit:
        if wanted:
            posted_at.put(time.perf_counter_ns())
            qp.post_send(message, to=wanted.pop())
        return Transmit.IDLE

    def handle(done: Completions) -> None:
        delays.put(time.perf_counter_ns() - posted_at.get())
        done.check()

    def probe() -> int:
        time.sleep(0.001)  # lets every thread fall asleep
        wanted.append(itself)
        source.wake()
        if isinstance(delay := delays.get(), BaseException):
            raise delay
        return delay

    with (
        device.alloc_pd() as pd,
        Engine(device, handle, on_error=delays.put, **engine_options(setup)) as engine,
    ):
        qp = pd.create_qp(QPType.UD, send_cq=engine.send_cq, recv_cq=engine.recv_cq)
        message, itself = pd.alloc(PING_SIZE), qp.destination(qp.endpoint)
        source = engine.add_source(transmit)
        engine.start()
        return statistics.median(probe() for _ in range(IDLE_PROBES)) / 1e3
