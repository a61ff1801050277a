"""An asyncio echo service over RDMA. In two terminals:

    python examples/echo.py serve 192.0.2.2:7471
    python examples/echo.py say 192.0.2.2:7471 hello world

Without RDMA hardware, use 127.0.0.1:7471 and set IBPY_DEVICE=soft0 in both.
"""

import argparse
import asyncio
import sys
from contextlib import suppress

import ibpy
import ibpy.cm

LONGEST_MESSAGE = 4096


def setup(conn: ibpy.cm.Connection) -> None:
    """Runs before the peer can send, so its first message always finds a receive."""
    conn.context = inbox = conn.pd.alloc(LONGEST_MESSAGE)
    conn.qp.post_recv(inbox)


async def receive(conn: ibpy.cm.Connection) -> bytes:
    inbox = conn.context
    [done] = await conn.recv_cq.wait_async()
    message = bytes(inbox.view[: done.byte_len])
    conn.qp.post_recv(inbox)
    return message


async def send(conn: ibpy.cm.Connection, message: bytes) -> None:
    conn.qp.post_send(message)
    await conn.send_cq.wait_async()


async def echo(conn: ibpy.cm.Connection) -> None:
    print(f"{conn.peer[0]} connected through {conn.provider}", flush=True)
    # When the client leaves, the posted receive is flushed, and waiting for it raises.
    with conn, suppress(ibpy.CompletionError):
        while True:
            await send(conn, await receive(conn))


async def serve(address: str) -> None:
    with ibpy.cm.listen(address, setup=setup, split_cqs=True) as listener:
        print("listening on {}:{}".format(*listener.address), flush=True)
        async with asyncio.TaskGroup() as clients:
            async for conn in listener:
                clients.create_task(echo(conn))


async def say(address: str, words: list[str]) -> None:
    with await ibpy.cm.connect_async(address, setup=setup, split_cqs=True) as conn:
        for word in words:
            await send(conn, word.encode())
            print((await receive(conn)).decode())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["serve", "say"])
    parser.add_argument("address", metavar="HOST:PORT")
    parser.add_argument("words", nargs="*", default=["hello"])
    args = parser.parse_args()
    try:
        asyncio.run(serve(args.address) if args.role == "serve" else say(args.address, args.words))
    except ibpy.Error as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
