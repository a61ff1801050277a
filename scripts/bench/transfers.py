"""`ibpy.transfer` between two processes, beside asyncio's TCP, the plain verbs, UCX and mpi4py.

ibpy lab run --on soft -- python scripts/bench/transfers.py [echo get put stream idle]
"""

from __future__ import annotations

import asyncio
import json
import os
import random
import re
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from programs import is_listening, running
from rows import Row, alone, in_turns, paired, show

import ibpy
from ibpy import cm, transfer
from ibpy._text import format_size

SERVER = "192.0.2.2"
KIB, MIB = 1 << 10, 1 << 20
ROUNDS, SECONDS = 7, 0.25
ROWS, ROW_SIZE = 4096, 16 * KIB
IDLE_PEERS = 1000
UCX = {"UCX_TLS": "rc_verbs,ud_verbs", "UCX_UD_VERBS_ETH_DGID_CHECK": "n"}


async def serve() -> None:
    """The other process. A transfer client's first message says what is to happen to the rest."""
    memory = np.ones(256 * MIB, np.uint8)

    def offer_memory(conn: cm.Connection) -> None:
        conn.context = conn.pd.register(memory, ibpy.Access.REMOTE_READ | ibpy.Access.REMOTE_WRITE)
        conn.reply = conn.context.remote.pack()

    async def tcp_echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        size = int.from_bytes(await reader.readexactly(4))
        with suppress(asyncio.IncompleteReadError):
            while True:
                writer.write(await reader.readexactly(size))
                await writer.drain()

    def swallow(peer: transfer.Peer) -> None:
        while True:
            peer.recv(into=memory)

    async def attend(peer: transfer.Peer) -> None:
        with suppress(transfer.PeerGone):
            if await peer.recv_async() == b"stream":
                await asyncio.to_thread(swallow, peer)
            while True:
                await peer.send_async(await peer.recv_async())

    tcp = await asyncio.start_server(tcp_echo, "127.0.0.1", 0)
    with (
        cm.listen((SERVER, 0), setup=offer_memory) as verbs,
        transfer.listen((SERVER, 0)) as server,
    ):
        for size in 64, MIB, 256 * MIB:
            server.expose(str(size), memory[:size])
        server.expose("rows", memory.reshape(-1, ROW_SIZE), writable=True)
        addresses = {"tcp": tcp.sockets[0].getsockname(), "verbs": verbs.address}
        print(json.dumps(addresses | {"transfer": server.address}), flush=True)
        async with asyncio.TaskGroup() as peers:
            async for peer in server:
                peers.create_task(attend(peer))


@contextmanager
def other_process() -> Iterator[dict[str, Any]]:
    with running([sys.executable, __file__, "--serve"], stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield {name: tuple(at) for name, at in json.loads(process.stdout.readline()).items()}


def microseconds(call: Callable[[], object]) -> float:
    call()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        call()
        count += 1
    return elapsed / count * 1e6


async def microseconds_async(call: Callable[[], Awaitable[object]]) -> float:
    await call()
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        await call()
        count += 1
    return elapsed / count * 1e6


def gigabytes_a_second(size: int, call: Callable[[], object]) -> float:
    return size / microseconds(call) / 1e3


def echo(at: dict[str, Any]) -> Iterator[Row]:
    async def ours(message: bytes) -> float:
        async def round_trip() -> None:
            await peer.send_async(message)
            await peer.recv_async()

        async with await transfer.connect_async(at["transfer"], device="soft0") as peer:
            await peer.send_async(b"echo")
            return 1e6 / await microseconds_async(round_trip)

    async def theirs(message: bytes) -> float:
        async def round_trip() -> None:
            writer.write(message)
            await writer.drain()
            await reader.readexactly(len(message))

        reader, writer = await asyncio.open_connection(*at["tcp"])
        writer.write(len(message).to_bytes(4))
        try:
            return 1e6 / await microseconds_async(round_trip)
        finally:
            writer.close()

    def run(side: Callable[[bytes], Any], size: int) -> float:
        return float(asyncio.run(side(os.urandom(size))))

    for size, target in (10, 1), (64 * KIB, 1.5), (MIB, 3):
        pairs = in_turns(partial(run, ours, size), partial(run, theirs, size), ROUNDS)
        measure = f"Echo under asyncio, {format_size(size)}"
        yield paired(measure, "/s", "asyncio's TCP", pairs, at_least=target)


@contextmanager
def both_ways(at: dict[str, Any]) -> Iterator[tuple[transfer.Peer, cm.Connection]]:
    with (
        transfer.connect(at["transfer"], device="soft0") as peer,
        cm.connect(at["verbs"], device="soft0") as conn,
    ):
        yield peer, conn


def verbs_microseconds(conn: cm.Connection, post: Callable[..., None], local: Any) -> float:
    """One request on registered memory, with the faster of sleeping and polling."""
    remote = ibpy.RemoteRegion.unpack(conn.private_data)

    def request(spin: bool) -> None:
        post(region, remote)
        conn.send_cq.wait(spin=spin)

    with conn.pd.register(local) as region:
        return min(microseconds(partial(request, spin)) for spin in (False, True))


def get(at: dict[str, Any]) -> Iterator[Row]:
    with both_ways(at) as (peer, conn):
        for size in 64, MIB, 256 * MIB:
            out = np.ones(size, np.uint8)
            pairs = in_turns(
                partial(microseconds, partial(peer.get, str(size), out=out if size > 64 else None)),
                partial(verbs_microseconds, conn, conn.qp.post_read, out),
                ROUNDS,
            )
            if size == 64:
                yield paired("Blocking get, 64 bytes", "µs", "a read", pairs, at_most=2)
            else:
                measure = f"get with out=, {format_size(size)}"
                yield paired(measure, "GB/s", "a read", as_rates(size, pairs), at_least=0.9)


def put(at: dict[str, Any]) -> Iterator[Row]:
    data = np.ones((ROWS, ROW_SIZE), np.uint8)
    rows = random.Random(0).sample(range(256 * MIB // ROW_SIZE), ROWS)
    with both_ways(at) as (peer, conn):
        pairs = in_turns(
            partial(microseconds, partial(peer.put, "rows", data, rows=rows)),
            partial(verbs_microseconds, conn, conn.qp.post_write, data),
            ROUNDS,
        )
    measure = f"put of {ROWS:,} scattered rows of {format_size(ROW_SIZE)}"
    yield paired(measure, "GB/s", "one write", as_rates(data.nbytes, pairs), at_least=0.7)


def as_rates(size: int, pairs: list[tuple[float, float]]) -> list[tuple[float, float]]:
    return [(size / ours / 1e3, size / theirs / 1e3) for ours, theirs in pairs]


def ucx_tag_bw() -> float:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = ["ucx_perftest", "-p", str(port)]
    server, client = (os.environ | UCX | {"UCX_NET_DEVICES": f"soft{n}:1"} for n in (1, 0))
    with running(command, env=server, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not is_listening(port):
            time.sleep(0.05)
        command += ["127.0.0.1", "-t", "tag_bw", "-s", str(MIB), "-n", "3000", "-w", "100"]
        text = subprocess.check_output(command, env=client, text=True, timeout=300)
    overall_mebibytes = re.findall(r"^Final:.*", text, re.MULTILINE)[0].split()[6]
    return float(overall_mebibytes) * MIB / 1e9


def mpi4py_stream() -> float:
    options = "--allow-run-as-root --oversubscribe -np 2 --mca pml ucx --mca btl self"
    options += " --mca pml_ucx_tls any --mca pml_ucx_devices any"
    command = ["mpirun", *options.split(), sys.executable, __file__, "--mpi"]
    environment = os.environ | UCX | {"UCX_NET_DEVICES": "soft0:1"}
    return float(subprocess.check_output(command, env=environment, timeout=300).split()[-1])


def mpi4py_rank() -> None:
    from mpi4py.MPI import COMM_WORLD as world

    message = np.ones(MIB, np.uint8)
    if world.rank == 0:
        rate = gigabytes_a_second(MIB, partial(world.Send, message, 1))
        world.Send(message[:0], 1, tag=1)
        print(rate)
        return
    from mpi4py.MPI import Status

    status = Status()
    while status.tag != 1:
        world.Recv(message, 0, status=status)


def stream(at: dict[str, Any]) -> Iterator[Row]:
    with transfer.connect(at["transfer"], device="soft0") as peer:
        peer.send(b"stream")
        ours = partial(gigabytes_a_second, MIB, partial(peer.send, np.ones(MIB, np.uint8)))
        measure = "Stream of 1 MiB messages"
        pairs = in_turns(ours, ucx_tag_bw, ROUNDS)
        yield paired(measure, "GB/s", "ucx_perftest tag_bw", pairs, at_least=0.9)
        yield paired(measure, "GB/s", "mpi4py over UCX", in_turns(ours, mpi4py_stream, 3))


def idle(at: dict[str, Any]) -> Iterator[Row]:
    def resident() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    before, message = resident(), bytes(64 * KIB)
    with ExitStack() as stack:
        for _ in range(IDLE_PEERS):
            peer = stack.enter_context(transfer.connect(at["transfer"], device="soft0"))
            peer.send(b"echo")
            for _ in range(4):  # which touches every page of its rings
                peer.send(message)
                peer.recv()
        each = (resident() - before) / IDLE_PEERS / MIB
        yield alone(f"Memory of each of {IDLE_PEERS:,} idle peers", "MiB", each, at_most=1)
        time.sleep(1)
        start = time.process_time()
        time.sleep(10)
        yield alone("Their CPU, together", "% of a core", (time.process_time() - start) * 10)


def measure(names: list[str]) -> Iterator[Row]:
    for section in echo, get, put, stream, idle:
        if not names or section.__name__ in names:
            with other_process() as addresses:
                yield from section(addresses)


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if "--serve" in sys.argv:
        asyncio.run(serve())
    elif "--mpi" in sys.argv:
        mpi4py_rank()
    else:
        names = [word for word in sys.argv[1:] if word != "--json"]
        show(measure(names), as_json="--json" in sys.argv)
