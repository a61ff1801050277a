import array
import asyncio
import mmap
import random
import threading

import numpy as np
import pytest

import ibpy
from ibpy import transfer
from ibpy.transfer import _arrays
from ibpy.transfer._frames import Layout
from ibpy.verbs._internal import Loan
from tests.cm.support import PATIENCE, soak_if_emulated
from tests.tensors import BFLOAT16, Tensor

from .support import KIB, MIB, in_thread, is_free, noise


def numbers(*shape, dtype="u4"):
    return np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)


def test_get_and_put_with_rows_and_a_notice(each_provider):
    client, peer, server = each_provider.pair()
    pages = numbers(10, 4, 300, dtype="f4")
    server.expose("kv", pages, writable=True)
    copy = client.get("kv", timeout=PATIENCE)
    np.testing.assert_array_equal(copy, pages, strict=True)
    np.testing.assert_array_equal(client.get("kv", rows=[9, 0, 9]), pages[[9, 0, 9]], strict=True)
    client.put("kv", -copy[:3], rows=[7, 2, 9], notify=b"done")
    assert peer.recv(PATIENCE) == b"done"
    copy[[7, 2, 9]] = -copy[:3]
    assert (pages == copy).all()
    server.withdraw("kv")
    with pytest.raises(transfer.NoSuchName):
        client.get("kv")


@soak_if_emulated
@pytest.mark.parametrize("depth", [2, 5, 256])
@pytest.mark.parametrize(("count", "width"), [(3000, 5), (7, 3), (300, 8 * KIB), (2, MIB + 9)])
def test_scattered_rows_whatever_the_depth_of_the_queue(ends, depth, count, width):
    client, _, server = ends.pair(max_send_wr=depth)
    theirs, mine = np.zeros((count + 2, width), "u4"), numbers(count, width)
    rows = np.array(random.Random(0).sample(range(count + 2), count))
    server.expose("a", theirs, writable=True)
    client.put("a", mine, rows=rows)
    assert (theirs[rows] == mine).all()
    assert not np.delete(theirs, rows, axis=0).any()
    assert client.get("a", rows=rows[::-1], out=(out := np.empty_like(mine))) is out
    assert (out == mine[::-1]).all()


RECORD = np.dtype([("id", ">u2"), ("at", [("xy", "f4", (2,))]), (("title", "n"), "S3")], align=True)


@soak_if_emulated
def test_dtype_and_shape_come_across(ends):
    client, _, server = ends.pair()
    kinds = "?", "i1", ">i4", "f2", "c16", "M8[ns]", "m8[10s]", "S5", "U2"
    arrays = [numbers(2, 3, dtype=kind) for kind in kinds]
    arrays += [np.ones(3, RECORD), np.array(2.5), np.zeros((0, 4), "f4"), np.zeros((4, 0), "i2")]
    for name, theirs in enumerate(arrays):
        server.expose(str(name), theirs, writable=True)
        np.testing.assert_array_equal(copy := client.get(str(name)), theirs, strict=True)
        client.put(str(name), np.zeros_like(copy))
        assert (theirs == np.zeros_like(copy)).all()
    assert client.get("0", rows=[]).shape == (0, 3)
    assert client.get("2", rows=range(1, -1, -1)).shape == (2, 3)


@soak_if_emulated
def test_users_own_objects(ends):
    client, peer, server = ends.pair()
    weights = numbers(3, 5000, dtype="u2")
    with mmap.mmap(-1, 8192) as mapped:
        server.expose("mapped", mapped, writable=True)
        server.expose("bytes", b"abc")
        server.expose("doubles", array.array("d", [1, 2]))
        server.expose("weights", Tensor(weights, code=BFLOAT16), writable=True)
        client.put("mapped", noise(8192))
        assert mapped[:] == noise(8192)
        server.withdraw("mapped")
    assert client.get("bytes").tobytes() == b"abc"
    np.testing.assert_array_equal(client.get("doubles"), np.array([1.0, 2.0]), strict=True)
    assert (client.get("weights").view("u2") == weights).all()
    client.get("weights", out=Tensor(out := np.empty_like(weights), code=BFLOAT16))
    client.put("weights", out[2], rows=[0])
    assert (weights[0] == out[2]).all()
    with pytest.raises(ibpy.InvalidArgument, match="'<f2'.*'bfloat16'"):
        client.put("weights", out.view("f2"))
    for message in Tensor(out), Tensor(out[:0]), np.float32(1):
        client.send(message)
    assert peer.recv(PATIENCE, into=Tensor(weights)) == out.nbytes
    assert (weights == out).all()
    assert [peer.recv(PATIENCE), peer.recv(PATIENCE)] == [b"", np.float32(1).tobytes()]


def test_a_bad_request_raises_at_its_caller_and_the_connection_lives_on(ends):
    client, peer, server = ends.pair(max_alloc=100)
    theirs, mine = numbers(4, 6), np.zeros((4, 6), "u4")
    server.expose("rw", theirs, writable=True)
    server.expose("ro", theirs)
    server.expose("large", bytes(101))
    server.expose("scalar", np.array(1))
    invalid = ibpy.InvalidArgument
    for error, words, call in [
        (KeyError, "^[^']+ exposes no array named 'no'$", lambda: client.get("no")),
        (transfer.NoSuchName, "exposes no", lambda: peer.get("rw")),
        (ibpy.ProtectionError, "writable=True", lambda: client.put("ro", mine)),
        (ibpy.ProtectionError, "out is read-only", lambda: client.get("ro", out=bytes(96))),
        (IndexError, "no row 4", lambda: client.put("rw", mine[:2], rows=[0, 4])),
        (invalid, "no row -1", lambda: client.get("rw", rows=[-1])),
        (invalid, "no row", lambda: client.get("rw", rows=range(10**30))),
        (invalid, "scalar", lambda: client.get("scalar", rows=[0])),
        (TypeError, "rows must be", lambda: client.get("rw", rows=mine[:, 0] == 0)),
        (TypeError, "rows must be", lambda: client.get("rw", rows=[1.0])),
        (invalid, "72 bytes", lambda: client.put("rw", mine[:3])),
        (invalid, "<f4", lambda: client.put("rw", mine.view("f4"))),
        (invalid, r"\(6, 4\)", lambda: client.put("rw", mine.reshape(6, 4))),
        (invalid, "C order", lambda: client.put("rw", np.asfortranarray(mine))),
        (invalid, "gaps", lambda: client.send(memoryview(b"abcd")[::2])),
        (invalid, "Python objects", lambda: client.send(np.array([None]))),
        (invalid, "GPU", lambda: client.send(Tensor(mine, device=2))),
        (invalid, "max_alloc is 100", lambda: client.get("large")),
        (invalid, "255 bytes", lambda: client.get("é" * 128)),
        (TypeError, "must be text", lambda: client.get(b"rw")),
        (TypeError, "encode it", lambda: client.put("rw", mine, notify="done")),
        (invalid, "withdraw it first", lambda: server.expose("rw", mine)),
        (ibpy.ProtectionError, "read-only", lambda: server.expose("b", b"x", writable=True)),
        (transfer.NoSuchName, "no array is exposed", lambda: server.withdraw("no")),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert (client.get("rw") == numbers(4, 6)).all()


@soak_if_emulated
def test_a_key_gives_no_more_than_was_exposed(ends):
    """The device enforces it too, whatever a client's own checks say."""
    client, _, server = ends.pair()
    server.expose("ro", theirs := bytearray(b"safe"))
    client.get("ro")
    client._session.leases.by_name["ro"].answer.writable = True
    with pytest.raises(transfer.PeerGone):
        client.put("ro", b"oops", timeout=PATIENCE)
    assert theirs == b"safe"
    assert ends.connect(server.address).get("ro").tobytes() == b"safe"


@soak_if_emulated
@pytest.mark.parametrize("size", [100, 9 * MIB])
def test_after_withdraw_busy_peers_touch_nothing_and_stay_connected(ends, size):
    server = ends.listen()
    clients = [ends.connect(server.address) for _ in range(2)]
    busy = threading.Barrier(5)

    def write(client, data):
        client.put("a", data)
        busy.wait(PATIENCE)
        while True:
            client.put("a", data)

    for _ in range(2):
        server.expose("a", theirs := bytearray(size), writable=True)
        writers = [in_thread(write, client, b"\x01" * size) for client in clients * 2]
        busy.wait(PATIENCE)
        server.withdraw("a")
        assert is_free(theirs)
        theirs[:] = bytes(size)
        assert {type(each.exception(PATIENCE)) for each in writers} == {transfer.NoSuchName}
        assert theirs == bytes(size)
    server.expose("a", np.array([1.5]))
    assert [client.get("a").tolist() for client in clients] == [[1.5]] * 2


@soak_if_emulated
def test_large_buffers_are_registered_off_the_event_loop(ends, monkeypatch):
    client, peer, server = ends.pair()
    on_the_loop, register = [], Loan.__init__

    def spy(self, pd, view, access):
        if threading.current_thread() is threading.main_thread():
            on_the_loop.append(len(view))
        register(self, pd, view, access)

    async def main():
        server.expose("a", theirs, writable=True)
        receiving = asyncio.ensure_future(peer.recv_async(PATIENCE))
        await client.put_async("a", mine, notify=mine)
        assert await receiving == theirs == mine == (await client.get_async("a")).tobytes()
        await server.withdraw_async("a")

    monkeypatch.setattr(Loan, "__init__", spy)
    theirs, mine = bytearray(9 * MIB), noise(9 * MIB)
    asyncio.run(main())
    assert max(on_the_loop) <= 4 * MIB
    assert is_free(theirs)


@soak_if_emulated
def test_many_tasks_get_at_once(ends):
    client, _, server = ends.pair()
    server.expose("a", theirs := numbers(300, 7))

    async def main():
        return await asyncio.gather(*(client.get_async("a", rows=[n]) for n in range(300)))

    assert (np.concatenate(asyncio.run(main())) == theirs).all()


def test_without_numpy_get_gives_a_memoryview(monkeypatch):
    monkeypatch.setattr(_arrays, "_numpy", lambda: None)
    _, layout = _arrays.describe(numbers(2, 3, dtype="f8"))
    typed, view = _arrays.new_array(layout)
    view[:] = numbers(2, 3, dtype="f8").tobytes()
    assert typed.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert _arrays.new_array(Layout("bfloat16", 2, (2, 3)))[0].shape == (12,)
    assert _arrays.new_array(Layout("<f8", 8, (0, 3)))[0].nbytes == 0


@pytest.mark.parametrize(
    "dtype",
    ["|O8", "O", '[["a", "|O"]]', "<f4", "T", pytest.param("[" * 9999, id="deep"), "[1]", ""],
)
def test_a_dtype_from_the_wire_never_makes_objects(dtype):
    assert _arrays.new_array(Layout(dtype, 8, (2,)))[0].dtype == np.uint64
