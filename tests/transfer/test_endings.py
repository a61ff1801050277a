"""Peers that close, die, fall silent or will not let go, and networks that lose packets."""

import errno
import gc
import os
import signal
import time

import numpy as np
import pytest

import ibpy
from ibpy import cm, transfer
from ibpy.transfer._frames import greeting
from tests.cm.support import PATIENCE, raise_descriptor_limit, soak_if_emulated
from tests.leaks import interrupt_everywhere, nothing_left_behind
from tests.processes import in_fork
from tests.waiting import eventually

from .support import KIB, MIB, in_thread, is_free, noise, stop


def test_what_was_sent_before_a_close_still_arrives(ends):
    client, peer, server = ends.pair()
    waiting = in_thread(client.recv)
    for number in range(20):
        client.send(bytes([number]) * 1000)
    client.close()
    assert isinstance(waiting.exception(PATIENCE), ibpy.ClosedError)
    assert [peer.recv(PATIENCE)[0] for _ in range(20)] == list(range(20))
    with pytest.raises(ConnectionError, match="the peer has closed it"):
        peer.recv(PATIENCE)
    with pytest.raises(transfer.PeerGone):
        peer.send(b"")
    server.close()
    for call in client.recv, server.accept, lambda: server.expose("a", b""):
        with pytest.raises(ibpy.ClosedError):
            call()


@soak_if_emulated
@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_nothing_is_left_behind(each_provider, how):
    theirs = bytearray(5 * MIB)
    each_provider.net.pair()  # librdmacm opens every device at its first use, for good
    with nothing_left_behind():
        server = transfer.listen((each_provider.net.host, 0), **each_provider.listening())
        server.expose("a", theirs)
        client = transfer.connect(server.address, **each_provider.connecting())
        client.get("a")
        if how == "closed":
            server.close()
            assert is_free(theirs)
            with pytest.raises(transfer.PeerGone):
                client.recv(PATIENCE)
        del server, client
    assert is_free(theirs)


def test_a_killed_client_fails_every_call_and_the_server_carries_on(each_provider):
    server = each_provider.listen()
    server.expose("a", theirs := bytearray(b"abc"))
    message = bytearray(17 * MIB)
    with each_provider.client_process(server, lambda peer: peer.get("a")) as (pid, peer):
        calls = in_thread(peer.recv), in_thread(peer.send, message)
        os.kill(pid, signal.SIGKILL)
        assert {type(call.exception(PATIENCE)) for call in calls} == {transfer.PeerGone}
    assert is_free(message)
    assert each_provider.connect(server.address).get("a").tobytes() == b"abc"
    server.withdraw("a")
    assert is_free(theirs)


@soak_if_emulated
def test_a_server_that_is_killed_in_the_middle_of_a_get(each_provider):
    out = bytearray(9 * MIB)
    with each_provider.server_process({"a": bytearray(b"\x01") * len(out)}) as (pid, client):

        def get():
            while True:
                client.get("a", out=out)

        getting = in_thread(get)
        eventually(lambda: out[0], PATIENCE)
        os.kill(pid, signal.SIGKILL)
        assert isinstance(getting.exception(PATIENCE), transfer.PeerGone)
    assert is_free(out)


@soak_if_emulated
def test_a_silent_peer_is_given_up(each_provider):
    server = each_provider.listen(peer_timeout=1.5)
    with each_provider.client_process(server) as (pid, peer):
        stop(pid)
        with pytest.raises(transfer.PeerGone, match=r"silent for 1\.5 s"):
            peer.recv(PATIENCE)


@pytest.mark.soak
def test_an_idle_peer_is_not_silent(each_provider):
    client, peer, _ = each_provider.pair(peer_timeout=3)
    time.sleep(10)
    client.send(b"still here")
    assert peer.recv(PATIENCE) == b"still here"


@soak_if_emulated
def test_a_peer_that_will_not_let_go_is_disconnected(ends):
    server = ends.listen(grace=0.2)
    server.expose("a", theirs := bytearray(8), writable=True)
    with ends.client_process(server, lambda peer: peer.get("a")) as (pid, peer):
        stop(pid)
        server.withdraw("a")
        assert is_free(theirs)
        with pytest.raises(transfer.PeerGone, match="did not let go of 'a'"):
            peer.recv(PATIENCE)
    with ends.client_process(server) as (pid, peer):
        stop(pid)
        with pytest.raises(transfer.PeerGone, match=r"0\.2 s of grace"):
            peer.send(message := bytearray(MIB), timeout=0.05)
        assert is_free(message)


def embedded_only(ends):
    if not ends.net.device.startswith("soft"):
        pytest.skip("a real device serves reads while its process is stopped")


@soak_if_emulated
@pytest.mark.parametrize("size", [64, 20 * MIB])
def test_a_get_that_timed_out_drains_before_it_raises(ends, size):
    embedded_only(ends)
    out = bytearray(size)
    with ends.server_process({"a": bytearray(b"\x01") * size}) as (pid, client):
        client.get("a", rows=[0])
        stop(pid)
        getting = in_thread(client.get, "a", out=out, timeout=0.01)
        eventually(lambda: any(call.abandoned for call in client._session.sleepers.copy()))
        assert not getting.done()
        os.kill(pid, signal.SIGCONT)
        assert isinstance(getting.exception(PATIENCE), ibpy.Timeout)
        assert is_free(out)
        out[:] = bytes(size)
        assert client.get("a", rows=[0]).tolist() == [1]
        assert out == bytes(size)


@soak_if_emulated
def test_a_get_that_cannot_drain_ends_the_connection(ends):
    embedded_only(ends)
    out = bytearray(MIB)
    with ends.server_process({"a": bytearray(b"\x01") * MIB}, grace=0.2) as (pid, client):
        client.get("a", rows=[0])
        stop(pid)
        with pytest.raises(transfer.PeerGone, match="grace"):
            client.get("a", out=out, timeout=0.01)
        assert is_free(out)
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.1)
        assert out == bytes(MIB)


@soak_if_emulated
def test_dropped_packets(ends, faults):
    client, peer, server = ends.pair(ack_timeout=12, retry_count=7)
    theirs, mine = np.zeros((64, 4 * KIB), "u1"), np.frombuffer(noise(256 * KIB), "u1")
    server.expose("a", theirs, writable=True)
    messages = [noise(size, n) for n, size in enumerate([10, 5 * KIB, 100 * KIB] * 8)]
    faults.impair(drop=0.02, reliable=True)
    for sender, receiver in (client, peer), (peer, client):
        for message in messages:
            sender.send(message, PATIENCE)
        assert [receiver.recv(PATIENCE) for _ in messages] == messages
    client.put("a", mine, rows=range(63, -1, -1), notify=b"done")
    assert peer.recv(PATIENCE) == b"done"
    assert theirs[::-1].tobytes() == mine.tobytes()
    assert (client.get("a") == theirs).all()


@soak_if_emulated
def test_a_buffer_that_cannot_be_registered_fails_only_its_own_call(ends, faults):
    embedded_only(ends)
    client, peer, server = ends.pair()
    server.expose("a", noise(MIB))
    for error, words, call in [
        (ibpy.Error, "cannot serve 'a'.*locked memory", lambda: client.get("a")),
        (ibpy.VerbsError, "locked memory", lambda: peer.send(bytes(MIB))),
    ]:
        faults.fail_registration(errno.ENOMEM, count=1)
        with pytest.raises(error, match=words):
            call()
    client.get("a")
    faults.on(ends.net.client_device).fail_registration(errno.ENOMEM, count=1)
    with pytest.raises(ibpy.VerbsError, match="locked memory"):
        client.get("a")
    assert client.get("a").tobytes() == noise(MIB)


@soak_if_emulated
def test_ctrl_c_at_any_point_gives_the_buffer_back(ends):
    server, out = ends.listen(), bytearray(100 * KIB)
    server.expose("a", noise(len(out)))
    clients = [ends.connect(server.address)]
    clients[-1].get("a")

    def job():
        clients[-1].get("a", out=out)

    def check():
        gc.collect(0)
        assert is_free(out)
        try:
            assert clients[-1].get("a", timeout=PATIENCE).tobytes() == noise(len(out))
        except transfer.PeerGone:
            clients.append(ends.connect(server.address))
            clients[-1].get("a")

    assert interrupt_everywhere(job, every=3, after=check) > 10


@soak_if_emulated
def test_a_forked_child_can_only_close(ends):
    client, peer, server = ends.pair()

    def child():
        for call in client.recv, lambda: peer.send(b"child"), server.accept:
            with pytest.raises(ibpy.ClosedError):
                call()
        client.close()
        server.close()
        return True

    assert in_fork(child)
    peer.send(b"parent")
    assert client.recv(PATIENCE) == b"parent"


@soak_if_emulated
def test_strangers_are_turned_away_and_the_server_carries_on(ends):
    server, net = ends.listen(), ends.net
    with pytest.raises(cm.Rejected, match="only one of the two ends"):
        net.connect(server)
    with pytest.raises(cm.Rejected, match="versions 0 and 1"):
        net.connect(server, private_data=greeting()[:-1] + b"\0")
    with pytest.raises(cm.HandshakeError, match="only one of the two ends"):
        ends.connect(net.listen().address)
    net.connect(server, private_data=greeting()).qp.post_send(b"nonsense")
    with pytest.raises(transfer.PeerGone, match="broke the protocol"):
        server.accept(PATIENCE).recv(PATIENCE)
    ends.connect(server.address).send(b"hello")
    assert server.accept(PATIENCE).recv(PATIENCE) == b"hello"


@soak_if_emulated
@pytest.mark.rdma("direct_connect")
def test_a_secret(ends):
    server = ends.listen(secret="right")
    server.expose("a", b"abc")
    with pytest.raises(cm.AuthenticationError):
        ends.connect(server.address, secret="wrong")
    assert ends.connect(server.address, secret="right").get("a").tobytes() == b"abc"


@soak_if_emulated
def test_a_server_that_never_accepts_keeps_only_its_last_past_peers(ends):
    server = ends.listen(backlog=2)
    for number in range(5):
        with ends.connect(server.address) as client:
            client.send(bytes([number]))
        eventually(lambda: not server._sessions.live)
    assert [server.accept(0).recv(0) for _ in range(2)] == [b"\x03", b"\x04"]
    with pytest.raises(ibpy.Timeout):
        server.accept(0)


@pytest.mark.soak
def test_a_thousand_peers(ends):
    embedded_only(ends)
    raise_descriptor_limit()
    server = ends.listen()
    server.expose("a", theirs := np.zeros(1000, "u2"), writable=True)
    clients = [ends.connect(server.address) for _ in theirs]
    for number, client in enumerate(clients):
        client.put("a", np.uint16(number), rows=[number], notify=b"done")
    assert {server.accept(PATIENCE).recv(PATIENCE) for _ in clients} == {b"done"}
    server.withdraw("a")
    assert theirs.tolist() == list(range(1000))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"max_unread": 10}, ibpy.InvalidArgument, "at least 128 KiB"),
        ({"max_alloc": "lots"}, ibpy.InvalidArgument, "max_alloc"),
        ({"grace": 0}, ibpy.InvalidArgument, "more than 0"),
        ({"peer_timeout": "1"}, TypeError, "must be seconds"),
        ({"max_send_wr": 1}, ibpy.InvalidArgument, "from 2"),
        ({"setup": print}, TypeError, "the options are max_unread"),
    ],
)
def test_bad_options(options, error, words):
    for function in transfer.listen, transfer.connect:
        with pytest.raises(error, match=words):
            function("127.0.0.1:0", **options)
