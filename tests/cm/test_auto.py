"""Choosing between the providers, and the device by the address."""

import ctypes
import errno
import logging
import socket
import subprocess
import threading

import pytest

import ibpy
import ibpy.cm
from ibpy._rdmacm import identifier as _rdmacm
from ibpy.cm._providers.socket import provider
from tests.lab.soft.support import without_rdma_cm
from tests.processes import forked

from .support import PATIENCE, carries, ip, post_receive

guest = pytest.mark.guest

CLONE_NEWNS = 0x20000


def hide_device_node():
    """Gives this process a /dev/infiniband of its own, with everything but rdma_cm."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    script = """mount --make-rprivate / && cp -a /dev/infiniband /dev/shm/nodes$$ &&
        rm /dev/shm/nodes$$/rdma_cm && mount --bind /dev/shm/nodes$$ /dev/infiniband"""
    subprocess.run(script, shell=True, check=True)


@without_rdma_cm
def test_a_device_that_rdma_cm_does_not_know_falls_back_and_says_why(caplog):
    caplog.set_level(logging.INFO, "ibpy.cm")
    options = {"device": "soft0", "setup": post_receive}
    with (
        ibpy.cm.listen(("127.0.0.1", 0), **options) as listener,
        ibpy.cm.connect(("localhost", listener.address[1]), **options) as client,
        listener.accept(PATIENCE) as server,
    ):
        assert carries(client, server)
        assert (client.provider, server.provider, listener.providers) == ("socket",) * 2 + (
            ("socket",),
        )
        for each in client, server, listener:
            assert "rdma_cm does not know soft0" in each.fallback_reason
        assert caplog.text.count(client.fallback_reason) >= 2
        with pytest.raises(ibpy.NotSupported, match="rdma_cm does not know soft0"):
            ibpy.cm.connect(listener.address, provider="rdmacm", **options)


@pytest.mark.rdma("rdma_cm", "rc", "direct_connect")
@pytest.mark.parametrize(
    ("host", "used"), [("127.0.0.1", "socket"), ("localhost", "socket"), ("192.0.2.2", "rdmacm")]
)
def test_in_a_lab_the_embedded_device_connects_by_either_address(rdma_device, host, used):
    if rdma_device.name != "soft0" or rdma_device.port.query().lid:
        pytest.skip("the addresses are those of the embedded device on RoCE")
    with (
        ibpy.cm.listen((host, 0), device="soft1", setup=post_receive) as listener,
        ibpy.cm.connect(listener.address, device="soft0", setup=post_receive) as client,
        listener.accept(PATIENCE) as server,
    ):
        assert (client.provider, client.device.name, server.device.name) == (used, "soft0", "soft1")
        assert carries(client, server)


@guest
@pytest.mark.parametrize(
    ("listens", "connects", "used", "reason"),
    [
        ("auto", "auto", "rdmacm", None),
        ("auto", "rdmacm", "rdmacm", None),
        ("auto", "socket", "socket", None),
        ("rdmacm", "auto", "rdmacm", None),
        ("socket", "auto", "socket", "no rdma_cm listener is on that port"),
    ],
)
def test_any_two_stacks_connect_and_setup_runs_once(rxe, listens, connects, used, reason):
    calls = []
    client, server = rxe.pair({"provider": listens}, provider=connects, setup=calls.append)
    assert (client.provider, server.provider, client.fallback_reason) == (used, used, reason)
    assert (client.device.name, server.device.name, calls) == ("rxe1", "rxe1", [client])
    assert carries(client, server)


@guest
def test_a_reject_is_final(rxe):
    asked = []

    def refuse(conn):
        asked.append(conn.provider)
        raise ibpy.cm.Reject

    with pytest.raises(ibpy.cm.Rejected):
        rxe.connect(rxe.listen(setup=refuse))
    assert asked == ["rdmacm"]


@guest
def test_a_silent_rdma_cm_is_given_up_halfway_if_a_socket_answers(rxe, monkeypatch):
    monkeypatch.setattr(_rdmacm.Id, "connect", lambda self, request: None)
    client, server = rxe.pair(timeout=8)
    assert (client.provider, client.fallback_reason) == ("socket", "no rdma_cm listener answers")
    assert carries(client, server)


@guest
def test_a_slow_rdma_cm_listener_gets_the_whole_time_if_no_socket_answers(rxe, monkeypatch):
    probed, open_link = threading.Event(), provider.open_link
    monkeypatch.setattr(provider, "open_link", lambda *a: probed.set() or open_link(*a))
    listening = {"provider": "rdmacm", "setup": lambda conn: probed.wait(PATIENCE)}
    assert rxe.pair(listening, timeout=6)[0].provider == "rdmacm"


@guest
def test_loopback_falls_back(rxe):
    listener = rxe.stack.enter_context(ibpy.cm.listen(("127.0.0.1", 0), setup=post_receive))
    client = rxe.connect(listener)
    assert "rdma_cm cannot use 127.0.0.1" in client.fallback_reason
    assert carries(client, rxe.accept(listener))


@guest
def test_an_address_without_an_rdma_route_falls_back(rxe):
    ip("link add plain0 up type dummy")
    rxe.stack.callback(ip, "link delete plain0")
    ip("address add 203.0.113.1/32 dev plain0")
    listener = rxe.stack.enter_context(ibpy.cm.listen(("203.0.113.1", 0), setup=post_receive))
    client = rxe.connect(listener)
    assert listener.fallback_reason == "no RDMA device has 203.0.113.1"
    assert "rdma_cm finds no route to 203.0.113.1" in client.fallback_reason
    assert carries(client, rxe.accept(listener))


@guest
def test_without_librdmacm_auto_falls_back_and_iwarp_says_that_it_cannot(rxe, siw, monkeypatch):
    listener, real = siw.listen(), _rdmacm.Library
    monkeypatch.setattr(_rdmacm, "Library", lambda _, *a, **k: real("libabsent.so.1", *a, **k))
    monkeypatch.setattr(_rdmacm, "_load", _rdmacm._load.__wrapped__)
    client, server = rxe.pair()
    assert "install librdmacm" in client.fallback_reason == server.fallback_reason
    assert carries(client, server)
    for attempt in siw.listen, lambda: siw.connect(listener):
        with pytest.raises(ibpy.NotSupported, match="siw0 .* no fallback exists; .* librdmacm"):
            attempt()


@guest
def test_with_the_device_node_hidden_from_either_side_auto_moves_data(rxe):
    listener = rxe.listen()

    def talk(conn):
        conn.qp.post_send(conn.fallback_reason.encode())
        conn.wait_disconnect()

    def peer(pipe):
        hide_device_node()
        theirs = ibpy.cm.listen(("192.0.2.1", 0))
        pipe.send(theirs.address)
        talk(rxe.connect(listener))
        talk(theirs.accept())

    def heard(conn):
        with conn:
            length = conn.recv_cq.wait(1, PATIENCE)[0].byte_len
            return conn.provider, bytes(conn.context.view[:length]).partition(b";")[0]

    with forked(peer) as (_, pipe):
        address = pipe.recv()
        expected = "socket", b"/dev/infiniband/rdma_cm is missing"
        assert heard(rxe.accept(listener)) == expected
        assert heard(ibpy.cm.connect(address, **rxe.connecting())) == expected


@guest
def test_a_secret_leaves_no_way_in_through_rdma_cm(rxe, siw):
    listener = rxe.listen(secret="sesame")
    assert listener.providers == ("socket",)
    with pytest.raises(ibpy.cm.Refused):
        rxe.connect(listener, provider="rdmacm")
    with pytest.raises(ibpy.cm.AuthenticationError):
        rxe.connect(listener)
    assert "secret" in rxe.connect(listener, secret="sesame").fallback_reason
    with pytest.raises(ibpy.NotSupported, match="no fallback exists; a secret is set"):
        siw.listen(secret="sesame")


@guest
def test_on_an_iwarp_address_rdma_cm_listens_alone(siw):
    listener = siw.listen()
    assert (listener.providers, listener.fallback_reason) == (("rdmacm",), None)
    assert carries(siw.connect(listener), siw.accept(listener))
    with pytest.raises(ibpy.NotSupported, match="no fallback exists"):
        siw.connect(listener, provider="socket")


@pytest.fixture(scope="module")
def ipv6():
    addresses = {"veth0": "2001:db8::1", "veth1": "2001:db8::2", "dummy0": "2001:db8:1::1"}
    for interface, address in addresses.items():
        ip(f"address add {address}/64 dev {interface} nodad")
    yield
    for interface, address in addresses.items():
        ip(f"address delete {address}/64 dev {interface}")


@guest
@pytest.mark.usefixtures("ipv6")
def test_a_wildcard_listener_serves_rxe_and_siw_by_both_providers_and_families(rxe):
    listener = rxe.stack.enter_context(ibpy.cm.listen(("", 0), setup=post_receive))
    for host, connects, used, device in [
        ("192.0.2.1", "auto", "rdmacm", "rxe0"),
        ("192.0.2.2", "socket", "socket", "rxe1"),
        ("198.51.100.1", "auto", "rdmacm", "siw0"),
        ("2001:db8::2", "auto", "rdmacm", "rxe1"),
        ("2001:db8::1", "socket", "socket", "rxe0"),
        ("2001:db8:1::1", "auto", "rdmacm", "siw0"),
    ]:
        with (
            ibpy.cm.connect(
                (host, listener.address[1]), **rxe.connecting(provider=connects)
            ) as client,
            listener.accept(PATIENCE) as server,
        ):
            assert (server.provider, server.device.name, server.peer[0]) == (used, device, host)
            assert server.path.sgid == ibpy.Gid(host)
            assert carries(client, server)


@guest
def test_a_wildcard_listener_with_a_device_serves_on_that_device_alone(rxe):
    listener = rxe.stack.enter_context(
        ibpy.cm.listen(("0.0.0.0", 0), **rxe.listening(device="rxe0"))
    )
    with ibpy.cm.connect(("192.0.2.2", listener.address[1]), **rxe.connecting()) as client:
        assert "rdma_cm puts 192.0.2.2 on rxe1:1, not on rxe0:1" in client.fallback_reason
        server = rxe.accept(listener)
        assert server.device.name == "rxe0"
        assert carries(client, server)


@guest
@pytest.mark.parametrize("host", ["192.0.2.2", "0.0.0.0"])
def test_auto_does_not_share_its_port_with_another_tcp_service(rxe, host):
    with socket.create_server((host, 0)) as other, pytest.raises(ibpy.VerbsError) as caught:
        ibpy.cm.listen(other.getsockname())
    assert caught.value.errno == errno.EADDRINUSE


@guest
@pytest.mark.parametrize("connects", ["rdmacm", "socket"])
def test_the_source_address_picks_the_clients_device(rxe, connects):
    client, server = rxe.pair(provider=connects, source="192.0.2.1")
    assert (client.device.name, server.peer[0]) == ("rxe0", "192.0.2.1")
    assert carries(client, server)
