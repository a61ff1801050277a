"""A 10-byte round trip between two asyncio processes: by `wait_async`, and by TCP on loopback.

ibpy lab run --on soft -- python scripts/bench/waiting.py
"""

from __future__ import annotations

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable

from programs import running
from rows import Row, paired, show

from ibpy import cm

MESSAGE, ROUNDS, SECONDS = bytes(10), 7, 0.5


def post_receive(conn: cm.Connection) -> None:
    conn.context = conn.context or conn.pd.alloc(len(MESSAGE))
    conn.qp.post_recv(conn.context)


async def serve() -> None:
    async def tcp_echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(len(MESSAGE)):
            writer.write(data)

    tcp = await asyncio.start_server(tcp_echo, "127.0.0.1", 0)
    listener = cm.listen(("192.0.2.2", 0), setup=post_receive)
    print(listener.address[1], tcp.sockets[0].getsockname()[1], flush=True)
    conn = await listener.accept_async()
    while True:
        await conn.recv_cq.wait_async()
        post_receive(conn)
        conn.qp.post_send(MESSAGE, signaled=False)


async def timed(round_trip: Callable[[], Awaitable[None]]) -> tuple[float, float]:
    """The median round trip, and this process's CPU time for each, in microseconds."""
    times, cpu, end = [], time.process_time(), time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        await round_trip()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6, (time.process_time() - cpu) / len(times) * 1e6


async def measure(rdma_port: int, tcp_port: int) -> list[Row]:
    async def ours() -> None:
        conn.qp.post_send(MESSAGE, signaled=False)
        await conn.recv_cq.wait_async()
        post_receive(conn)

    async def theirs() -> None:
        writer.write(MESSAGE)
        await reader.readexactly(len(MESSAGE))

    conn = await cm.connect_async(("192.0.2.2", rdma_port), setup=post_receive, device="soft0")
    reader, writer = await asyncio.open_connection("127.0.0.1", tcp_port)
    rounds = [zip(await timed(ours), await timed(theirs), strict=True) for _ in range(ROUNDS)]
    latency, cpu = zip(*rounds, strict=True)
    return [
        paired("A round trip by wait_async", "µs", "asyncio's TCP", latency, at_most=0.6),
        paired("The client's CPU for that", "µs", "asyncio's TCP", cpu),
    ]


if __name__ == "__main__":
    if "--serve" in sys.argv:
        asyncio.run(serve())
    command = [sys.executable, __file__, "--serve"]
    with running(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        assert server.stdout
        rows = asyncio.run(measure(*map(int, server.stdout.readline().split())))
    show(rows, as_json="--json" in sys.argv)
