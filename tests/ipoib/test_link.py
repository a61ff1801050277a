"""What any IP program expects, on every device: siw in connected mode, the others by datagram."""

import errno
import socket
import struct
from ipaddress import ip_address

import pytest

from ibpy.completion import LAYOUTS, SENDERS, STRATEGIES
from ibpy.ipoib._pair import linked_pair
from ibpy.ipoib._wire.addresses import group_address
from tests.ipoib.traffic import (
    EMULATED,
    arrives,
    drops,
    iperf3,
    new_socket,
    ping,
    run,
    transfer,
)
from tests.waiting import eventually

pytestmark = pytest.mark.rdma

COMBINATIONS = [(x, y, z) for x in STRATEGIES for y in LAYOUTS for z in SENDERS]


@pytest.mark.parametrize("size", [56, 30000])
def test_ping_and_ping_6(link, size):
    a, b = link
    assert f"{size + 8} bytes from {b.address}" in ping(a, b.address, f"-s{size}")
    assert f"{size + 8} bytes from {a.address6}" in ping(b, a.address6, f"-6 -s{size}")


def test_link_local_addresses_work(link):
    a, b = link
    (address,) = eventually(lambda: [x for x in b.interface.status()["addresses"] if "fe80" in x])
    ping(a, address.replace("/64", "%ib0"))


@pytest.mark.parametrize("offload", [True, False], ids=["offload", "plain"])
def test_20_mb_arrive_intact(devices, offload):
    with linked_pair(*devices, offload=offload, mtu=2044) as (a, b):
        transfer(a, b, 20_000_000)
        sent, received = a.interface.stats(), b.interface.stats()
    assert sent["tx_packets"] > 20_000_000 / 2044
    assert (sent["tun_reads"] < 0.9 * sent["tx_packets"]) == offload
    assert (received["tun_writes"] < 0.99 * received["rx_packets"]) == offload
    assert not [reason for reason in received["drops"] if reason.startswith("bad")]


def test_tcp_over_ipv6_runs_no_python_per_packet(link, monkeypatch):
    a, b = link
    ping(a, b.address6)
    handed_up = []
    for node in link:
        datapath = node.interface._datapath
        real = datapath._on_packet
        monkeypatch.setattr(
            datapath,
            "_on_packet",
            lambda packet, real=real: handed_up.append(packet) or real(packet),
        )
    transfer(a, b, 4 << 20, b.address6)
    assert len(handed_up) < 20


@pytest.mark.parametrize("address", ["address", "address6"])
def test_udp_that_the_host_leaves_to_us_to_segment(link, address):
    a, b = link
    address, size = getattr(b, address), 1000
    ping(a, address)
    datagrams = [bytes([number]) * size for number in range(30)] + [b"short"]
    with new_socket(a, address) as sender, new_socket(b, address) as receiver:
        receiver.bind((address, 0))
        segments = (socket.SOL_UDP, 103, struct.pack("H", size))
        sender.sendmsg([b"".join(datagrams)], [segments], 0, receiver.getsockname())
        assert [receiver.recv(2 * size) for _ in datagrams] == datagrams


@pytest.mark.parametrize("options", ["", "--udp --bitrate 4M --length 1400"], ids=["tcp", "udp"])
def test_iperf3_both_ways_at_once(link, options):
    assert min(iperf3(*link, options)) > 10_000


@pytest.mark.parametrize(
    ("strategy", "layout", "sender"), COMBINATIONS[::7] if EMULATED else COMBINATIONS
)
@pytest.mark.rdma("multicast")
def test_any_way_of_handling_completions(rdma_device, devices, strategy, layout, sender):
    options = {"strategy": strategy, "layout": layout, "sender": sender, "queue_depth": 32}
    with linked_pair(*devices, **options) as (a, b):
        transfer(a, b)
        assert a.interface.engine.strategy.name == strategy


@pytest.mark.parametrize("group", ["239.1.2.3", "ff05::1:3"])
def test_multicast_follows_the_hosts_memberships(link, group):
    a, b = link
    mgid = str(group_address(ip_address(group), 0xFFFF))
    index = b.namespace.call(socket.if_nametoindex, "ib0")

    def is_member():
        groups = b.interface.status()["groups"]
        return any(g["mgid"] == mgid and g["membership"] == "full" for g in groups)

    with new_socket(a, group) as sender, new_socket(b, group) as receiver:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"ib0")
        receiver.bind(("", 5000))
        packed = ip_address(group).packed
        if ":" in group:
            request = socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, packed + struct.pack("I", index)
        else:
            request = socket.SOL_IP, socket.IP_ADD_MEMBERSHIP, packed + ip_address(b.address).packed
        receiver.setsockopt(*request)
        eventually(lambda: arrives(sender, (group, 5000), receiver))
        assert is_member() == (b.interface.status()["qkey"] is not None)  # siw has no groups
    eventually(lambda: not is_member())


@pytest.mark.parametrize("address", ["203.0.113.255", "255.255.255.255"])
def test_broadcast_reaches_the_other_node_and_comes_back_only_once(link, address):
    a, b = link
    with new_socket(a, address) as sender, new_socket(b, address) as receiver:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"ib0")
        for end in (sender, receiver):
            end.bind(("", 5000))
        before = a.interface.stats()["tun_writes"]
        for _ in range(20):
            sender.sendto(b"all", (address, 5000))
        assert [receiver.recv(9) for _ in range(20)] == [b"all"] * 20
        assert a.interface.stats()["tun_writes"] - before < 10


@pytest.mark.parametrize(
    ("far", "network", "gateway"),
    [
        ("198.51.100.7", "198.51.100.0/24", "203.0.113.{}"),
        ("2001:db8:1::7", "2001:db8:1::/64", "2001:db8::{}"),
        ("192.0.2.7", "192.0.2.0/24", "inet6 2001:db8::{}"),
    ],
)
def test_a_routed_hop_and_a_change_of_gateway(link, far, network, gateway):
    a, b = link
    run(b, f"ip address add {far} dev lo")
    run(a, f"ip route add {network} via {gateway.format(2)} dev ib0")
    ping(a, far)
    assert far not in [entry["ip"] for entry in a.interface.status()["neighbours"]]

    run(a, f"ip route replace {network} via {gateway.format(9)} dev ib0")
    nobody = gateway.format(9).split()[-1]
    with new_socket(a, far) as sender:
        eventually(lambda: sender.sendto(b"?", (far, 9)) and nobody in str(a.interface.status()))


def test_addresses_can_be_changed_while_it_runs(link):
    a, b = link
    for address in ("203.0.113.22/24", "2001:db8::22/64"):
        run(b, f"ip address add {address} dev ib0")
        ping(a, address.partition("/")[0])
        run(b, f"ip address del {address} dev ib0")
        eventually(lambda address=address: address not in b.interface.status()["addresses"])


def test_the_mtu_can_be_changed_while_it_runs(link):
    a, b = link
    before = a.interface.mtu
    run(a, "ip link set ib0 mtu 1500")
    eventually(lambda: a.interface.mtu == 1500)
    transfer(a, b)
    run(a, f"ip link set ib0 mtu {before}")
    ping(a, b.address, f"-Mdo -s{before - 28}")


def test_a_neighbour_that_never_answers_is_reported_unreachable(link):
    a, _ = link
    sockets = [new_socket(a, x, socket.SOCK_STREAM) for x in ("203.0.113.99", "2001:db8::99")]
    with sockets[0] as ipv4, sockets[1] as ipv6:
        ipv6.setblocking(False)
        ipv6.connect_ex(("2001:db8::99", 9))
        assert ipv4.connect_ex(("203.0.113.99", 9)) == errno.EHOSTUNREACH
        error = eventually(lambda: ipv6.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
        assert error == errno.EHOSTUNREACH
    assert drops(a, "no_neighbour") >= 2


def test_a_dhcp_client_is_told_once(link, caplog):
    a, _ = link
    with new_socket(a, a.address) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"ib0")
        before = a.interface.stats()["tx_packets"]
        for port in (5000, 67, 67):
            client.sendto(bytes(300), ("255.255.255.255", port))
    eventually(lambda: "DHCP" in caplog.text and a.interface.stats()["tx_packets"] >= before + 3)
    a.interface.status()
    assert caplog.text.count("use --dhcp") == 1


@pytest.mark.parametrize(("far", "version"), [("198.51.100.9", ""), ("2001:db8:2::9", "6")])
def test_a_rule_chooses_the_gateway_by_source(link, far, version):
    a, b = link
    source, gateway = (getattr(end, f"address{version}") for end in link)
    ip = "ip -6" if version else "ip"
    run(b, f"ip address add {far} dev lo")
    run(a, f"{ip} route add {far} via {gateway} dev ib0 table 100")
    run(a, f"{ip} rule add from {source} table 100")
    ping(a, far, f"-I {source}")
    assert far not in [entry["ip"] for entry in a.interface.status()["neighbours"]]
