"""A KV-cache service: it hands out pages, and clients move them by RDMA. In two terminals:

    python examples/kv_cache.py serve 192.0.2.2:7471
    python examples/kv_cache.py use 192.0.2.2:7471

Without RDMA hardware, use 127.0.0.1:7471 and set IBPY_DEVICE=soft0 in both.
"""

import argparse
import asyncio
import json
from contextlib import suppress

import numpy as np

from ibpy import transfer

PAGES, PAGE_SHAPE = 1024, (2, 16, 256)  # keys and values, for 16 tokens


async def serve(address: str) -> None:
    free = list(range(PAGES))
    stored: dict[str, list[int]] = {}

    async def attend(peer: transfer.Peer) -> None:
        reserved: list[int] = []
        with suppress(transfer.PeerGone):
            while True:
                match json.loads(await peer.recv_async()):
                    case ["reserve", int(count)]:
                        rows = [free.pop() for _ in range(count)] if count <= len(free) else []
                        reserved += rows
                        await peer.send_async(json.dumps(rows).encode())
                    case ["commit", str(prompt)]:  # a notice, so the pages have been written
                        free.extend(stored.get(prompt, []))
                        stored[prompt], reserved = reserved, []
                    case ["find", str(prompt)]:
                        await peer.send_async(json.dumps(stored.get(prompt, [])).encode())
        free.extend(reserved)

    async with transfer.listen(address) as server, asyncio.TaskGroup() as peers:
        server.expose("kv", np.zeros((PAGES, *PAGE_SHAPE), np.float16), writable=True)
        print("listening on {}:{}".format(*server.address), flush=True)
        async for peer in server:
            peers.create_task(attend(peer))


def use(address: str) -> None:
    def ask(*request: object) -> list[int]:
        peer.send(json.dumps(request).encode())
        return list(json.loads(peer.recv(timeout=10)))

    mine = np.random.default_rng().random((100, *PAGE_SHAPE)).astype(np.float16)
    with transfer.connect(address) as peer:
        notice = json.dumps(["commit", "a prompt"]).encode()
        peer.put("kv", mine, rows=ask("reserve", len(mine)), notify=notice)
        fetched = peer.get("kv", rows=ask("find", "a prompt"))
    assert np.array_equal(fetched, mine)
    print(f"stored and fetched {len(fetched)} pages of {fetched.dtype}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["serve", "use"])
    parser.add_argument("address", metavar="HOST:PORT")
    args = parser.parse_args()
    with suppress(KeyboardInterrupt):
        asyncio.run(serve(args.address)) if args.role == "serve" else use(args.address)
