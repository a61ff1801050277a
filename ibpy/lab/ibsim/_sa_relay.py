"""Takes rdma_cm's questions to OpenSM, as each host's kernel would. See native/soft/cm/sa.c.

One relay serves all the hosts, because ibsim has only ten client slots. A process keeps its slot
until it exits, so the relay forks a worker when there is a question, and that exits when idle.
"""

from __future__ import annotations

import asyncio
import errno
import logging
import os
import select
import socket
import struct
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ibpy._errors import Error, Timeout
from ibpy.lab._process import kill_daemon, spawn_daemon
from ibpy.lab.ibsim._simulator import Simulator
from ibpy.lab.soft import SoftFabric
from ibpy.mad import Method
from ibpy.sa import MCMemberRecord, PathRecord, SAClient
from ibpy.verbs import Gid

_RECORD = struct.Struct(f"=II{PathRecord.SIZE}s")  # a join state or an errno, a Q_Key, a path
_IDLE_SECONDS = 1.0

_log = logging.getLogger("ibpy.lab")


@contextmanager
def sa_relay(simulator: Simulator, fabric: Path, host: str) -> Iterator[None]:
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        (simulator.folder / "sa-relay.log").open("wb") as log,
    ):
        listener.bind(os.fspath(fabric / "sa"))
        listener.listen()
        relay = spawn_daemon(
            [sys.executable, "-m", __name__, fabric],
            cwd=simulator.folder,
            env=simulator.daemon_environment(host),
            stdin=listener,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    try:
        yield
    finally:
        kill_daemon(relay)


class _Worker:
    def __init__(self, sa: SAClient) -> None:
        self._sa = sa
        self._members: Counter[tuple[Gid, Gid, int]] = Counter()  # The SA does not count joins.
        self._changing = asyncio.Lock()

    async def serve(self, listener: socket.socket) -> None:
        loop, tasks = asyncio.get_running_loop(), set[asyncio.Task[None]]()
        asked = asyncio.Event()
        loop.add_reader(listener, asked.set)
        while True:
            try:
                await asyncio.wait_for(asked.wait(), _IDLE_SECONDS)
            except TimeoutError:
                if not tasks:
                    return
            asked.clear()
            with suppress(BlockingIOError):
                tasks.add(task := loop.create_task(self._answer(listener.accept()[0])))
                task.add_done_callback(tasks.discard)

    async def _answer(self, client: socket.socket) -> None:
        with client, suppress(OSError, struct.error):
            client.setblocking(False)
            join_state, qkey, packed = _RECORD.unpack(await _receive(client))
            wanted = PathRecord.unpack(packed)
            try:
                if join_state:
                    await self._hold_membership(client, wanted, join_state, qkey)
                else:
                    client.send(_RECORD.pack(0, 0, (await self._path(wanted)).pack()))
            except Error as error:
                _log.warning("%s: %s", wanted.dgid, error)
                code = errno.ETIMEDOUT if isinstance(error, Timeout) else errno.EINVAL
                client.send(_RECORD.pack(code, 0, b""))

    async def _path(self, wanted: PathRecord) -> PathRecord:
        classes = {"traffic_class": wanted.traffic_class, "qos_class": wanted.qos_class}
        return await self._sa.get_async(
            PathRecord, timeout=None, sgid=wanted.sgid, dgid=wanted.dgid, pkey=wanted.pkey,
            service_id=wanted.service_id, reversible=1, numb_path=1,
            **{name: value for name, value in classes.items() if value},
        )  # fmt: skip

    async def _hold_membership(
        self, client: socket.socket, wanted: PathRecord, join_state: int, qkey: int
    ) -> None:
        """A new group takes after its partition's broadcast group. Hanging up is leaving."""
        broadcast = Gid(f"ff12:401b:{wanted.pkey | 0x8000:x}::ffff:ffff")
        like = await self._sa.get_async(MCMemberRecord, mgid=broadcast)
        async with self._changing:
            group = await self._change(
                Method.SET, (wanted.dgid, wanted.sgid, join_state), pkey=wanted.pkey, qkey=qkey,
                sl=like.sl, flow_label=like.flow_label, traffic_class=like.traffic_class,
            )  # fmt: skip
            member = group.mgid, wanted.sgid, join_state
            self._members[member] += 1
        try:
            client.send(_RECORD.pack(0, group.qkey, _path_to(group).pack()))
            await _receive(client)
        finally:
            async with self._changing:
                self._members[member] -= 1
                if not self._members[member]:
                    await self._change(Method.DELETE, member)

    async def _change(
        self, method: Method, member: tuple[Gid, Gid, int], **fields: object
    ) -> MCMemberRecord:
        fields |= zip(("mgid", "port_gid", "join_state"), member, strict=True)
        answer = self._sa._submit(method, MCMemberRecord, fields, None)
        record: MCMemberRecord = await asyncio.wrap_future(answer)
        return record


async def _receive(client: socket.socket) -> bytes:
    return await asyncio.get_running_loop().sock_recv(client, _RECORD.size)


def _path_to(group: MCMemberRecord) -> PathRecord:
    return PathRecord(
        dgid=group.mgid, sgid=group.port_gid, dlid=group.mlid, pkey=group.pkey, sl=group.sl,
        mtu=group.mtu, rate=group.rate, traffic_class=group.traffic_class,
        flow_label=group.flow_label, hop_limit=group.hop_limit,
    )  # fmt: skip


def _work(listener: socket.socket, directory: str) -> None:
    """From the SM's own host, which can reach the SA whatever links are down."""
    with SoftFabric.attach(directory) as fabric:
        for port in (port.settings() for port in fabric.ports):
            if port.active and port.lid == port.sm_lid:
                os.environ["SIM_HOST"] = port.host
    with SAClient() as sa:
        asyncio.run(_Worker(sa).serve(listener))


def main() -> None:
    logging.basicConfig()
    listener = socket.socket(fileno=sys.stdin.fileno())
    listener.setblocking(False)
    while select.select([listener], [], []):
        if not os.fork():
            _work(listener, sys.argv[1])
            sys.exit()
        if os.wait()[1]:
            time.sleep(0.1)  # Every client slot may be taken.


if __name__ == "__main__":
    main()
