import asyncio
import threading

import pytest

import ibpy
import ibpy.cm
from tests.leaks import census, nothing_left_behind
from tests.waiting import eventually

from .support import PATIENCE, post_receive, raise_descriptor_limit, scaled


def test_one_loop_serves_and_connects_several_clients(net):
    listener = net.listen()

    async def echo(conn):
        with conn:
            [done] = await conn.recv_cq.wait_async(1, PATIENCE)
            conn.qp.post_send(conn.context[: done.byte_len])
            await conn.wait_disconnect_async(PATIENCE)

    async def serve():
        async with asyncio.TaskGroup() as group:
            async for conn in listener:
                group.create_task(echo(conn))

    def on_the_loop(conn):
        asyncio.get_running_loop()
        post_receive(conn)

    async def say(word):
        options = net.connecting(setup=on_the_loop)
        with await ibpy.cm.connect_async(listener.address, **options) as conn:
            conn.qp.post_send(word)
            await conn.recv_cq.wait_async(2, PATIENCE)
            return bytes(conn.context.view[:1])

    async def main():
        server = asyncio.create_task(serve())
        echoed = await asyncio.gather(*(say(bytes([letter])) for letter in b"abcd"))
        listener.close()
        await server
        return echoed

    assert asyncio.run(main()) == [b"a", b"b", b"c", b"d"]


def test_a_cancelled_or_timed_out_accept_loses_no_client(net):
    listener = net.listen()

    async def main():
        with pytest.raises(ibpy.Timeout):
            await listener.accept_async(0.01)
        waiting = asyncio.create_task(listener.accept_async())
        await asyncio.sleep(0)
        net.connect(listener, private_data=b"kept")  # blocks the loop, so the task cannot take it
        waiting.cancel()
        with await listener.accept_async(PATIENCE) as conn:
            return waiting, conn.private_data

    waiting, private_data = asyncio.run(main())
    assert waiting.cancelled()
    assert private_data == b"kept"


def test_a_cancelled_connect_leaves_the_loop_running_and_nothing_behind(net):
    entered, release = threading.Event(), threading.Event()
    net.pair()  # librdmacm keeps a context for each device that it has seen
    listener = net.listen(setup=lambda conn: (entered.set(), release.wait(PATIENCE), conn.close()))

    async def main():
        attempt = asyncio.create_task(ibpy.cm.connect_async(listener.address, **net.connecting()))
        assert await asyncio.to_thread(entered.wait, PATIENCE)
        attempt.cancel()
        with pytest.raises(asyncio.CancelledError):
            await attempt
        assert asyncio.all_tasks() == {asyncio.current_task()}

    with nothing_left_behind():
        asyncio.run(main())
        release.set()


def test_listeners_and_connections_work_in_async_with(net):
    async def main():
        async with (
            net.listen() as listener,
            await ibpy.cm.connect_async(listener.address, **net.connecting()) as conn,
        ):
            assert not conn.closed
        return listener.closed, conn.closed

    assert asyncio.run(main()) == (True, True)


@pytest.mark.parametrize("clients", scaled(2000, 8))
def test_thousands_connect_at_once_on_few_threads(net, clients):
    raise_descriptor_limit()
    listener = net.listen(setup=None)

    async def accept():
        return [net.stack.enter_context(await listener.accept_async()) for _ in range(clients)]

    async def connect():
        options = net.connecting(setup=None, timeout=10 * PATIENCE)
        return net.stack.enter_context(await ibpy.cm.connect_async(listener.address, **options))

    async def main():
        return await asyncio.gather(accept(), *(connect() for _ in range(clients)))

    servers, *connected = asyncio.run(main())
    assert {conn.disconnect_reason for conn in servers + connected} == {None}
    eventually(lambda: (census()["ibpy-loop"], census()["ibpy-worker"]) == (1, 0))
