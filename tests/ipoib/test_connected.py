import random
import socket
from contextlib import ExitStack

import pytest

import ibpy
from ibpy import cm
from ibpy.ipoib._pair import host_address, linked_pair, node
from ibpy.ipoib._settings import parse_host_port
from ibpy.ipoib._transport import connected, negotiation
from tests.ipoib.traffic import (
    Transfer,
    arrives,
    iperf3,
    new_socket,
    ping,
    run,
    transfer,
)
from tests.waiting import eventually


def connections(node):
    return [entry["link_address"] for entry in node.interface.status()["connections"]]


def are_connected_once(a, b):
    queues = [len(x.interface._driver.link.transport.connected._by_queue) for x in (a, b)]
    return queues == [1, 1] and connections(a) == [b.interface.status()["link_address"]]


@pytest.fixture(scope="module")
def link(devices):
    with linked_pair(*devices, mode="connected") as nodes:
        yield nodes


@pytest.mark.rdma
def test_the_largest_packet_crosses_whole(link):
    a, b = link
    assert a.interface.mtu == 65520
    ping(a, b.address, "-Mdo -s65492")
    ping(b, a.address6, "-Mdo -s65472")
    eventually(lambda: are_connected_once(a, b))


@pytest.mark.rdma
@pytest.mark.parametrize("options", ["", "--udp --bitrate 4M --length 1400"], ids=["tcp", "udp"])
def test_iperf3_both_ways_at_once(link, options):
    assert min(iperf3(*link, options)) > 10_000


@pytest.mark.rdma
@pytest.mark.parametrize(("strategy", "layout"), [("napi", "split-lazy"), ("softirq", "shared")])
def test_credits_keep_floods_both_ways_within_the_receives(devices, strategy, layout):
    options = {"mode": "connected", "strategy": strategy, "layout": layout}
    with linked_pair(*devices, **options) as (a, b), ExitStack() as stack:
        eventually(lambda: are_connected_once(a, b))
        before = [x.interface._driver.link.transport.connected._by_queue.copy() for x in (a, b)]
        ends = [stack.enter_context(new_socket(x, x.address)) for x in (a, b)]
        for end in ends:
            end.bind(("", 9000))
        while min(x.interface.stats()["rx_packets"] for x in (a, b)) < 1500:
            for end, other in zip(ends, (b, a), strict=True):
                for _ in range(200):
                    end.sendto(b"x", (other.address, 9000))
        transfer(a, b)
        assert before == [x.interface._driver.link.transport.connected._by_queue for x in (a, b)]


@pytest.mark.rdma
def test_peers_that_connect_to_each_other_keep_one_connection(rdma_device, devices):
    host = host_address(rdma_device) if rdma_device.transport is ibpy.Transport.IWARP else None
    hosts = [
        host or {"rxe0": "192.0.2.1", "rxe1": "192.0.2.2"}.get(x, "127.0.0.1") for x in devices
    ]
    with socket.create_server(("127.0.0.1", 0)) as x, socket.create_server(("127.0.0.1", 0)) as y:
        everyone = [(host, s.getsockname()[1]) for host, s in zip(hosts, (x, y), strict=True)]
    with (
        node(devices[0], 1, listen=everyone[0], peers=everyone) as a,
        node(devices[1], 2, listen=everyone[1], peers=everyone) as b,
    ):
        peers = [x.interface._driver.link.transport.connected._negotiator._peers for x in (a, b)]
        eventually(lambda: all(peer.link for each in peers for peer in each.values()))
        eventually(lambda: are_connected_once(a, b))
        transfer(a, b)


@pytest.mark.rdma
def test_a_broken_connection_is_made_again_under_a_transfer(link):
    a, b = link
    eventually(lambda: are_connected_once(a, b))
    with Transfer(a, b) as stream:
        (old,) = a.interface._driver.link.transport.connected.connections.values()
        old.cm.qp.modify(ibpy.QPState.ERR)
        eventually(lambda: old.queue.closed and are_connected_once(a, b))
        stream.flows()


@pytest.mark.rdma
def test_a_connection_whose_first_message_is_lost_is_given_up_and_made_again(devices, monkeypatch):
    grant, silenced = connected.ConnectedMode._grant_credits, []

    def lose_the_first(self, connection):
        if silenced:
            grant(self, connection)
        else:
            silenced.append(connection)

    monkeypatch.setattr(connected.ConnectedMode, "_grant_credits", lose_the_first)
    for module in connected, negotiation:
        monkeypatch.setattr(module, "CONNECT_SECONDS", 3)
    monkeypatch.setattr(negotiation, "BACKOFF_SECONDS", 0)
    with linked_pair(*devices, mode="connected") as (a, b):
        eventually(lambda: ping(a, b.address) and are_connected_once(a, b))
        assert silenced[0].queue.closed


@pytest.mark.rdma
def test_a_client_that_is_no_link_is_turned_away(rdma_device, link):
    a, b = link
    address = parse_host_port(b.interface.status()["listening_on"])
    if address.host == "0.0.0.0":
        address = address._replace(host=host_address(rdma_device))
    with pytest.raises(cm.Rejected, match="IP links"):
        cm.connect(address, device=rdma_device, private_data=b"hello", timeout=60)
    ping(a, b.address)


@pytest.mark.rdma("multicast")
def test_a_peer_in_datagram_mode_gets_datagrams(rdma_device, devices):
    with node(devices[0], 1, mode="connected") as a, node(devices[1], 2) as b:
        assert f"mtu = {b.interface.mtu}" in run(
            a, f"ping -c1 -W30 -s9000 {b.address}", check=False
        )
        transfer(a, b)
        transfer(b, a)
        assert connections(a) == []


def test_connections_are_made_on_demand_and_up_to_a_limit(soft_fabric, monkeypatch):
    monkeypatch.setattr(connected, "MAX_CONNECTIONS", 1)
    with ExitStack() as stack:
        a, b, c = (stack.enter_context(node("soft0", n, mode="connected")) for n in (1, 2, 3))
        assert connections(a) == []
        ping(a, b.address, "-Mdo -s60000")
        transfer(c, a)
        assert (len(connections(a)), connections(c)) == (1, [])


@pytest.mark.parametrize("mtu", [65520, 5000], ids=["whole", "already in fragments"])
def test_ipv4_multicast_beyond_the_datagram_mtu_arrives(soft_fabric, mtu):
    group, message = "239.1.2.3", random.Random(0).randbytes(12_001)
    with (
        linked_pair("soft0", "soft1", mode="connected", mtu=mtu) as (a, b),
        new_socket(a, group) as sender,
        new_socket(b, group) as receiver,
    ):
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"ib0")
        receiver.bind(("", 5000))
        membership = socket.inet_aton(group) + socket.inet_aton(b.address)
        receiver.setsockopt(socket.SOL_IP, socket.IP_ADD_MEMBERSHIP, membership)
        eventually(lambda: arrives(sender, (group, 5000), receiver, message))
