"""The socket provider against peers that misbehave. Those peers are plain sockets of the test's."""

import contextlib
import errno
import os
import socket
import threading

import pytest

import ibpy
import ibpy.cm
from ibpy import Gid, GidEntry, GidType
from ibpy._paths import resolver
from ibpy.cm._providers.socket.exchange import require_pairs
from ibpy.cm._providers.socket.messages import PortGid
from ibpy.lab.soft import PortSpec, SoftFabric
from tests.lab.soft.support import without_rdma_cm
from tests.leaks import nothing_left_behind
from tests.waiting import eventually

from .support import PATIENCE, Net, carries, ip

SECRET = "correct horse battery staple"


@pytest.fixture
def net(socket_net):
    return socket_net


def knock(net, listener):
    return net.stack.enter_context(socket.create_connection(listener.address, PATIENCE))


def is_dropped(sock):
    with contextlib.suppress(ConnectionResetError):
        while sock.recv(4096):
            pass
    return True


def last_failure(listener):
    with pytest.raises(ibpy.Timeout) as caught:
        listener.accept(0)
    return str(caught.value)


class Relay:
    """Passes on the first few messages of one handshake, records them, and then hangs up."""

    def __init__(self, listener, messages):
        self.recorded = []
        self._door = socket.create_server((listener.address[0], 0))
        self.address = self._door.getsockname()
        self.thread = threading.Thread(target=self._run, args=[listener.address, messages])
        self.thread.start()

    def _run(self, address, messages):
        with self._door, self._door.accept()[0] as client, socket.create_connection(address) as far:
            for turn in range(messages):
                source, target = (client, far) if turn % 2 == 0 else (far, client)
                self.recorded.append(source.recv(4096))
                target.sendall(self.recorded[-1])


@pytest.mark.parametrize("messages", range(6))
def test_a_peer_that_dies_at_any_step(net, messages):
    net.pair()
    listener = net.listen()
    with nothing_left_behind():
        relay = Relay(listener, messages)
        with pytest.raises(ibpy.cm.HandshakeError, match="the listener went away") as caught:
            net.connect(relay)
        assert caught.value.errno == errno.ECONNRESET
        relay.thread.join()
        if messages == 5:  # the listener had said its last word
            with listener.accept(PATIENCE) as server:
                server.wait_disconnect(PATIENCE)
        else:
            eventually(lambda: "the client went away" in last_failure(listener))


@pytest.mark.parametrize(
    ("nonsense", "words"),
    [(b"GET / HTTP/1.1\r\n\r\n", "does not speak"), (b"ibpy\x01\x01\xff\xff", "65543 bytes")],
)
def test_nonsense_is_dropped_before_anything_is_made_for_it(net, nonsense, words):
    served = []
    listener = net.listen(setup=served.append)
    sock = knock(net, listener)
    sock.sendall(nonsense)
    assert is_dropped(sock)
    eventually(lambda: words in last_failure(listener))
    net.connect(listener)
    assert served == [net.accept(listener)]


def test_a_client_that_stalls_is_dropped_in_time(net):
    listener = net.listen(handshake_timeout=0.2)
    sock = knock(net, listener)
    sock.sendall(b"ib")
    assert is_dropped(sock)
    eventually(lambda: "waiting for the client's Hello" in last_failure(listener))


@pytest.mark.parametrize("backlog", [256, 2])
def test_stalled_clients_hold_up_nobody_even_when_they_fill_the_backlog(net, backlog):
    listener = net.listen(backlog=backlog, handshake_timeout=10 * PATIENCE)
    for _ in range(3):
        knock(net, listener)
    assert carries(net.connect(listener), net.accept(listener))


def test_a_client_that_was_too_busy_to_speak_and_was_dropped_tries_again(net):
    listener, calls = net.listen(backlog=1), []

    def slow_setup(conn):
        calls.append(knock(net, listener))
        eventually(lambda: "silent while other clients waited" in last_failure(listener))
        calls[0].close()

    client = net.connect(listener, setup=slow_setup)
    assert (carries(client, net.accept(listener)), len(calls)) == (True, 1)


def test_closing_the_listener_ends_a_stalled_handshake(net):
    net.pair()
    with nothing_left_behind():
        listener = net.listen(handshake_timeout=10 * PATIENCE)
        with knock(net, listener) as sock:
            sock.sendall(b"ibpy\x01\x01\x00\x11" + bytes(17))
            assert sock.recv(4) == b"ibpy"
            listener.close()
            assert is_dropped(sock)


def test_another_service_on_the_port_is_named_as_such(net):
    with socket.create_server((net.host, 0)) as door:

        def greet():
            with door.accept()[0] as sock:
                sock.sendall(b"SSH-2.0-OpenSSH\r\n")
                is_dropped(sock)

        threading.Thread(target=greet).start()
        with pytest.raises(ibpy.cm.HandshakeError, match="does not speak ibpy's socket handshake"):
            ibpy.cm.connect(door.getsockname(), **net.connecting())


def test_the_same_secret_connects_as_text_or_bytes(net):
    assert carries(*net.pair({"secret": SECRET}, secret=SECRET.encode()))


@pytest.mark.parametrize(("ours", "theirs"), [("guess", SECRET), (None, SECRET), (SECRET, None)])
def test_without_the_secret_there_is_no_setup_and_no_private_data(net, ours, theirs):
    served = []
    listener = net.listen(secret=theirs, setup=served.append)
    with pytest.raises(ibpy.cm.AuthenticationError, match="secret") as caught:
        net.connect(listener, secret=ours)
    assert served == []
    assert "horse" not in str(caught.value)


def test_a_recording_holds_no_secret_and_cannot_be_replayed(net):
    served = []
    listener = net.listen(secret=SECRET, setup=served.append)
    relay = Relay(listener, 6)
    net.connect(relay, secret=SECRET)
    net.accept(listener)
    relay.thread.join()
    assert b"horse" not in b"".join(relay.recorded)

    sock = knock(net, listener)
    sock.sendall(relay.recorded[0])
    sock.recv(4096)
    sock.sendall(relay.recorded[2])
    assert is_dropped(sock)
    eventually(lambda: "another secret" in last_failure(listener))
    assert len(served) == 1


def test_a_partition_that_the_port_lacks_fails_at_once(net):
    with pytest.raises(ibpy.StateError, match="not in partition 0x8123"):
        net.connect(net.listen(), pkey=0x8123)


def test_a_pinned_gid_is_used_and_the_listener_follows(net):
    with ibpy.open(net.client_device, gid_index=0) as device:
        client, server = net.pair(device=device)
        assert client.path.sgid == server.path.dgid == device.port.gids()[0].gid
        assert client.path.dgid.ip.is_link_local


def entries(*rows):
    return [GidEntry(index, Gid(gid), kind, 0) for index, (kind, gid) in enumerate(rows)]


def test_the_first_offered_gid_of_a_kind_that_the_listener_has_wins():
    offered = [
        PortGid(2, Gid("192.0.2.1")),
        PortGid(2, Gid("2001:db8::1")),
        PortGid(1, Gid("fe80::1")),
    ]
    ours = entries((GidType.ROCE_V1, "fe80::2"), (GidType.ROCE_V2, "2001:db8::2"))
    assert require_pairs(ours, offered)[0] == (ours[1], Gid("2001:db8::1"), 1)


def test_gids_that_cannot_talk_are_listed():
    words = r"client has 192.0.2.1 \(RoCE v2\), the listener fe80::2 \(IB\)"
    with pytest.raises(ibpy.cm.HandshakeError, match=words):
        require_pairs(entries((GidType.IB, "fe80::2")), [PortGid(2, Gid("192.0.2.1"))])


def moves_a_mebibyte_each_way(client, server):
    for sender, receiver in (client, server), (server, client):
        data, inbox = os.urandom(1 << 20), receiver.pd.alloc(1 << 20)
        receiver.qp.post_recv(inbox)
        sender.qp.post_send(sender.pd.register(bytearray(data)))
        for conn in sender, receiver:
            conn.send_cq.wait(1, PATIENCE)
        assert inbox.view == data


@pytest.mark.parametrize("small", ["soft0", "soft1"])
def test_ports_of_different_mtus_agree_on_the_smaller(small):
    net = Net("socket", "127.0.0.1", "soft0", "soft1")
    with SoftFabric.create(2) as fabric, fabric.activated(), net.stack:
        fabric.port(small).configure(mtu=1024)
        pair = net.pair({"setup": None}, setup=None)
        assert [conn.qp.query().path_mtu for conn in pair] == [1024, 1024]
        moves_a_mebibyte_each_way(*pair)


@pytest.mark.guest
@pytest.mark.parametrize("source", ["192.0.2.1", "192.0.2.2"])
def test_on_rxe_too(rxe, source):
    ip("link set veth0 mtu 1500")
    rxe.stack.callback(ip, "link set veth0 mtu 9000")
    rxe.host = ({"192.0.2.1", "192.0.2.2"} - {source}).pop()
    pair = rxe.pair({"setup": None}, setup=None, provider="socket", source=source)
    assert [conn.qp.query().path_mtu for conn in pair] == [1024, 1024]
    moves_a_mebibyte_each_way(*pair)


@without_rdma_cm
def test_on_infiniband_without_an_sa_it_warns_and_connects(monkeypatch):
    monkeypatch.setattr(resolver, "_warned", set())
    net = Net("socket", "127.0.0.1", "soft0", "soft1")
    ports = [PortSpec(guid=0x100 + lid, lid=lid) for lid in (1, 2)]
    with SoftFabric.create(ports) as fabric, fabric.activated(), net.stack:
        with pytest.warns(RuntimeWarning, match="no subnet administrator answered"):
            client, server = net.pair()
        assert (client.path.dlid, server.path.dlid, server.path.sl_source) == (1, 2, "default")
        assert carries(client, server)


@pytest.mark.guest
@pytest.mark.soak
def test_a_host_that_falls_silent_is_given_up(rxe):
    client, server = rxe.pair(provider="socket")
    ip("link set lo down")  # both ends are on this host, so TCP goes that way
    try:
        for conn in client, server:
            assert conn.wait_disconnect(PATIENCE) == "the peer stopped answering"
    finally:
        ip("link set lo up")
