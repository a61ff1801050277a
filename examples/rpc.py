"""Remote procedure calls, with 16 callers on one connection. In two terminals:

    python examples/rpc.py serve 192.0.2.2:7471
    python examples/rpc.py call 192.0.2.2:7471

Without RDMA hardware, use 127.0.0.1:7471 and set IBPY_DEVICE=soft0 in both.
"""

import argparse
import asyncio
import hashlib
import itertools
import os
from contextlib import suppress

from ibpy import transfer

CALLERS, CALLS = 16, 20
ID = 8  # each request and each reply starts with this many bytes that name the call


async def attend(peer: transfer.Peer) -> None:
    async with peer:
        with suppress(transfer.PeerGone):
            while True:
                request = await peer.recv_async()
                await peer.send_async(request[:ID] + hashlib.sha256(request[ID:]).digest())


async def serve(address: str) -> None:
    async with transfer.listen(address) as server, asyncio.TaskGroup() as peers:
        print("listening on {}:{}".format(*server.address), flush=True)
        async for peer in server:
            peers.create_task(attend(peer))


async def call(address: str) -> None:
    pending: dict[bytes, asyncio.Future[bytes]] = {}
    numbers = itertools.count()

    async def digest(data: bytes) -> bytes:
        call_id = next(numbers).to_bytes(ID)
        reply = pending[call_id] = asyncio.Future()
        await peer.send_async(call_id + data)
        return await reply

    async def take_replies() -> None:
        for _ in range(CALLERS * CALLS):
            reply = await peer.recv_async()
            pending.pop(reply[:ID]).set_result(reply[ID:])

    async def caller() -> None:
        for size in range(CALLS):
            data = os.urandom(2**size)
            assert await digest(data) == hashlib.sha256(data).digest()

    async with await transfer.connect_async(address) as peer, asyncio.TaskGroup() as tasks:
        for job in take_replies, *[caller] * CALLERS:
            tasks.create_task(job())
    print(f"{CALLERS * CALLS} calls answered")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["serve", "call"])
    parser.add_argument("address", metavar="HOST:PORT")
    args = parser.parse_args()
    with suppress(KeyboardInterrupt):
        asyncio.run({"serve": serve, "call": call}[args.role](args.address))
