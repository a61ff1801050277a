import asyncio
import itertools
import tracemalloc
from contextlib import suppress

import pytest

import ibpy
from ibpy import transfer
from tests.cm.support import PATIENCE, soak_if_emulated
from tests.processes import memory_in_use
from tests.waiting import eventually

from .support import KIB, MIB, in_thread, is_free, noise

EDGES = 0, 1, 46, 47, 494, 495, 64 * KIB, 64 * KIB + 1


def test_the_server_speaks_first_and_every_way_of_sending_keeps_the_order(each_provider):
    client, peer, _ = each_provider.pair()
    messages = [noise(size, size) for size in EDGES]
    for sender, receiver in (peer, client), (client, peer):
        for message in messages:
            sender.send(message, PATIENCE)
        assert [receiver.recv(PATIENCE) for _ in messages] == messages


@soak_if_emulated
@pytest.mark.parametrize("size", [*EDGES, 4 * MIB, 20 * MIB + 1])
def test_into_gets_the_message_and_both_buffers_are_free_afterwards(ends, size):
    client, peer, _ = ends.pair()
    message, into = bytearray(noise(size)), bytearray(b"." * (size + 3))
    sending = in_thread(client.send, message)
    assert peer.recv(PATIENCE, into=into) == size
    sending.result()
    assert into == message + b"..."
    assert is_free(into)
    message.append(0)


@soak_if_emulated
def test_a_large_message_is_not_copied(ends):
    client, peer, _ = ends.pair()
    message, into = noise(20 * MIB), bytearray(20 * MIB)
    tracemalloc.start()
    try:
        sending = in_thread(client.send, message)
        peer.recv(PATIENCE, into=into)
        sending.result()
        assert tracemalloc.get_traced_memory()[1] < MIB
    finally:
        tracemalloc.stop()
    assert into == message


@pytest.mark.soak
def test_a_message_beyond_the_devices_longest(ends):
    if not ends.net.device.startswith("soft"):
        pytest.skip("the guest has too little memory")
    client, peer, _ = ends.pair()
    message = noise(2049 * MIB)
    sending = in_thread(client.send, message)
    assert peer.recv(10 * PATIENCE) == message
    sending.result()


@soak_if_emulated
@pytest.mark.parametrize("size", [0, 1000, 100 * KIB])
def test_a_sender_waits_for_room_and_a_timeout_loses_nothing(ends, size):
    client, peer, _ = ends.pair(max_unread="256 KiB")
    fits = 256 * KIB // (size + 256)
    messages = [noise(size, n) for n in range(fits)]
    for message in messages:
        client.send(message, PATIENCE)
    with pytest.raises(ibpy.Timeout, match="have room for"):
        client.send(bytes(size), timeout=0.05)
    sending = in_thread(client.send, b"x" * size)
    assert peer.recv(PATIENCE) == messages[0]
    sending.result(PATIENCE)
    assert [peer.recv(PATIENCE) for _ in messages] == [*messages[1:], b"x" * size]


def test_a_message_beyond_the_window_stays_with_its_sender_who_can_take_it_back(ends):
    client, peer, _ = ends.pair(max_unread="128 KiB")
    message = bytearray(200 * KIB)
    with pytest.raises(ibpy.Timeout, match="to receive the message"):
        client.send(message, timeout=0.05)
    assert is_free(message)
    client.send(b"next")
    assert peer.recv(PATIENCE) == b"next"


@soak_if_emulated
@pytest.mark.parametrize("size", [2000, 200 * KIB])
def test_a_message_that_is_too_large_is_refused_and_kept(ends, size):
    client, peer, _ = ends.pair(max_alloc=1000, max_unread="128 KiB")
    sending = in_thread(client.send, noise(size))
    with pytest.raises(ibpy.InvalidArgument, match=f"has {size} bytes, but max_alloc is 1000"):
        peer.recv(PATIENCE)
    with pytest.raises(ibpy.InvalidArgument, match="into has only 10"):
        peer.recv(PATIENCE, into=bytearray(10))
    with pytest.raises(ibpy.ProtectionError, match="read-only"):
        peer.recv(PATIENCE, into=bytes(size))
    assert peer.recv(PATIENCE, into=(into := bytearray(size))) == size
    assert into == noise(size)
    sending.result()


@soak_if_emulated
@pytest.mark.parametrize("depth", [2, 256])
def test_many_threads_at_both_ends(ends, depth):
    client, peer, _ = ends.pair(max_unread="256 KiB", max_send_wr=depth)
    sizes = [0, 600, 30 * KIB, 100 * KIB, 300 * KIB] * 3

    def send(sender, thread):
        for number, size in enumerate(sizes):
            sender.send(bytes([thread, number]) + noise(size, number), PATIENCE)

    def receive(receiver, into):
        if into:
            return [bytes(into[: receiver.recv(PATIENCE, into=into)]) for _ in sizes]
        return [receiver.recv(PATIENCE) for _ in sizes]

    for_each = list(itertools.product((client, peer), range(6)))
    sending = [in_thread(send, end, n) for end, n in for_each]
    receiving = [in_thread(receive, end, n % 2 and bytearray(MIB)) for end, n in for_each]
    got = [each.result() for each in receiving]
    assert [each.result() for each in sending] == [None] * 12
    wanted = [bytes([t, n]) + noise(size, n) for t in range(6) for n, size in enumerate(sizes)]
    assert sorted(itertools.chain(*got)) == sorted(wanted * 2)
    for messages, thread in itertools.product(got, range(6)):
        numbers = [message[1] for message in messages if message[0] == thread]
        assert numbers == sorted(numbers)


@soak_if_emulated
def test_tasks_send_in_the_order_of_their_calls(ends):
    messages = [noise(size) for size in (5 * MIB, 10, 100 * KIB, 0, 20 * KIB)]

    async def main():
        async with transfer.listen((ends.net.host, 0), **ends.listening()) as server:
            async with await transfer.connect_async(server.address, **ends.connecting()) as client:
                peer = await anext(server)
                sending = asyncio.gather(*map(client.send_async, messages))
                assert [await peer.recv_async(PATIENCE) for _ in messages] == messages
                await sending
            with pytest.raises(transfer.PeerGone):
                await peer.recv_async(PATIENCE)
        assert [each async for each in server] == []

    asyncio.run(main())


@soak_if_emulated
@pytest.mark.parametrize("size", [10, 300 * KIB, 5 * MIB])
def test_cancelling_at_any_moment_loses_and_repeats_nothing(ends, size):
    client, peer, _ = ends.pair(max_unread="1 MiB")
    into = bytearray(size)

    async def cancelled_after(turns, call):
        task = asyncio.ensure_future(call)
        for _ in range(turns):
            await asyncio.sleep(0)
        while task.cancel():  # again and again, as some frameworks do
            await asyncio.sleep(0)
        return None if task.cancelled() else task.result() or True

    async def main():
        for turns in range(12):
            message = bytearray(noise(size, turns))
            sending = asyncio.ensure_future(client.send_async(message))
            if not await cancelled_after(turns, peer.recv_async(into=into)):
                assert is_free(into)
                await peer.recv_async(PATIENCE, into=into)
            await sending
            assert into == message

            receiving = asyncio.ensure_future(peer.recv_async(PATIENCE))
            returned = await cancelled_after(turns, client.send_async(message))
            message.clear()
            await client.send_async(b"end")
            if (first := await receiving) != b"end":
                assert (first, await peer.recv_async(PATIENCE)) == (into, b"end")
            else:
                assert not returned

    asyncio.run(main())


@soak_if_emulated
def test_polling_with_no_timeout_at_all_gets_a_large_message(ends):
    client, peer, _ = ends.pair(max_unread="128 KiB")

    def poll(into):
        with suppress(ibpy.Timeout):
            return peer.recv(0, into=into)

    for into, wanted in (bytearray(9 * MIB), 9 * MIB), (None, noise(9 * MIB)):
        sending = in_thread(client.send, noise(9 * MIB))
        assert eventually(lambda into=into: poll(into), PATIENCE) == wanted
        sending.result()


@soak_if_emulated
def test_a_peer_holds_less_than_a_mebibyte_after_use(ends):
    server = ends.listen()
    ends.connect(server.address)
    server.accept(PATIENCE)
    before = memory_in_use()
    for _ in range(10):
        client, peer = ends.connect(server.address), server.accept(PATIENCE)
        for sender, receiver in [(client, peer), (peer, client)] * 5:
            sender.send(bytes(64 * KIB))
            receiver.recv(PATIENCE)
    assert (memory_in_use() - before) / 20 < MIB
