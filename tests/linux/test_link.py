"""Traffic between Linux's driver on one port and ibpy on another."""

import os
import random
import signal
import socket
import struct
from contextlib import ExitStack

import pytest

from tests.ipoib.traffic import arrives, new_socket, ping, run, transfer
from tests.linux.nodes import ibpy_node, linux_node
from tests.waiting import eventually


def each_way(one, other):
    """A source, a sink and the sink's address, for both directions and both versions of IP."""
    pairs = (one, other), (other, one)
    return [(a, b, address) for a, b in pairs for address in (b.address, b.address6)]


def datagram_arrives(source, sink, address, size=100):
    message = random.Random(size).randbytes(size)
    with new_socket(source, address) as sender, new_socket(sink, address) as receiver:
        receiver.bind(("", 0))
        to = address, receiver.getsockname()[1]
        eventually(lambda: arrives(sender, to, receiver, message))


def reach_each_other(one, other, size=100):
    for way in each_way(one, other):
        datagram_arrives(*way, size)


def join(node, receiver, group):
    index = node.namespace.call(socket.if_nametoindex, getattr(node, "name", "py0"))
    if ":" in group:
        request = socket.inet_pton(socket.AF_INET6, group) + struct.pack("i", index)
        receiver.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_JOIN_GROUP, request)
    else:
        request = socket.inet_aton(group) + struct.pack("4xi", index)
        receiver.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)


@pytest.mark.parametrize("asker", ["linux", "ibpy"])
def test_each_finds_the_other_by_arp_and_neighbour_discovery(linux, peer, asker):
    source, target = (linux, peer) if asker == "linux" else (peer, linux)
    ping(source, target.address)
    ping(source, target.address6)
    status = peer.interface.status()
    ours = {n["ip"]: n["link_address"] for n in status["neighbours"]}
    assert ours[linux.address] == ours[linux.address6] == linux.link_address
    qp_num = int(status["link_address"].partition("@")[0], 16)
    for address in peer.address, peer.address6:
        theirs = linux.ip(f"neighbour show {address} dev @")
        assert f"lladdr {qp_num.to_bytes(4).hex(':')}:fe:80:" in theirs


def test_data_arrives_whole(linux, peer):
    for source, sink, address in each_way(linux, peer):
        for size in 1, 1997, 30_000:  # the last goes in fragments
            datagram_arrives(source, sink, address, size)
        transfer(source, sink, 1 << 18, address)
    assert not any("checksum" in reason for reason in peer.interface.stats()["drops"])
    assert not run(linux, "nstat -as *CsumErrors").splitlines()[1:]


def test_linux_takes_packets_from_each_of_several_queues(linux, node2):
    with ibpy_node(2, host=node2, queues=4) as peer:
        for source, sink, address in 3 * each_way(linux, peer):  # each time from other ports
            transfer(source, sink, 1 << 15, address)


@pytest.mark.soak
def test_much_data_arrives_whole(linux, peer):
    for source, sink, address in each_way(linux, peer):
        transfer(source, sink, 50 << 20, address)


def test_broadcasts_and_multicasts_arrive(linux, peer):
    for source, sink in (linux, peer), (peer, linux):
        for group in "10.0.0.255", "255.255.255.255", "239.1.2.3", "ff05::1234":
            with new_socket(source, group) as sender, new_socket(sink, group) as receiver:
                device = getattr(source, "name", "py0").encode()
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device)
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                receiver.bind(("", 0))
                if not group.endswith("255"):
                    join(sink, receiver, group)
                to = group, receiver.getsockname()[1]
                eventually(lambda: arrives(sender, to, receiver, bytes(3000)))  # noqa: B023


def test_both_take_a_partitions_sl_from_the_sa(node2, fabric):
    def sent(sl):
        return [fabric.port(host).counters(sl)["tx_bytes"] for host in ("node1", "node2")]

    with linux_node(0x8010, 1) as linux, ibpy_node(2, 1, host=node2, pkey=0x8010) as peer:
        before = sent(3)
        transfer(linux, peer, 1 << 18)
        transfer(peer, linux, 1 << 18)
        assert all(now - then > 1 << 18 for now, then in zip(sent(3), before, strict=True))
        assert [(p["sl"], p["sl_source"]) for p in peer.interface.status()["paths"]] == [(3, "sa")]


@pytest.mark.parametrize(("pkey", "ibpy_has"), [(0x8041, 0x0041), (0x8042, 0x8042)])
def test_a_limited_member_reaches_a_full_one(node2, fabric, pkey, ibpy_has):
    eventually(lambda: ibpy_has in fabric.port("node2").settings().pkeys)
    with linux_node(pkey, 2) as linux, ibpy_node(2, 2, host=node2, pkey=pkey) as peer:
        assert peer.interface.status()["pkey"] == ibpy_has
        reach_each_other(linux, peer)


@pytest.mark.parametrize("mode", ["datagram", "connected"])
def test_linux_in_connected_mode_falls_back_to_datagrams(node2, mode):
    with (
        linux_node(0x8010, 1) as linux,
        ibpy_node(2, 1, host=node2, pkey=0x8010, mode=mode) as peer,
    ):
        linux.ip("link set @ type ipoib mode connected", "link set @ mtu 65520")
        for source, sink, address in each_way(linux, peer):
            transfer(source, sink, 1 << 17, address)
        assert not peer.interface.status()["connections"]


def test_linux_follows_ibpy_to_a_new_queue_pair(linux, node2):
    seen = set()
    for _ in range(2):
        with ibpy_node(2, host=node2) as peer:
            reach_each_other(linux, peer)
            seen.add(peer.interface.status()["link_address"])
    assert len(seen) == 2


@pytest.mark.parametrize("first", ["linux", pytest.param("ibpy", marks=pytest.mark.soak)])
def test_ibpy_follows_linux_to_a_new_queue_pair(node2, first):
    """Linux announces nothing. So if ibpy speaks first, its entry must time out."""
    seen = set()
    with ibpy_node(2, 1, host=node2, pkey=0x8010) as peer:
        for _ in range(2):
            with linux_node(0x8010, 1) as linux:
                reach_each_other(*((linux, peer) if first == "linux" else (peer, linux)))
                seen.add(linux.link_address)
    assert len(seen) == 2


@pytest.mark.soak
@pytest.mark.skipif("IBPY_IBSIM_STANDBY_PID" not in os.environ, reason="needs --standby")
def test_the_link_outlives_the_subnet_manager(linux, node2, fabric):
    with ExitStack() as stack:
        peer = stack.enter_context(ibpy_node(2, host=node2))
        reach_each_other(linux, peer)
        master = fabric.port("node1").settings().sm_lid
        os.kill(int(os.environ["IBPY_IBSIM_SM_PID"]), signal.SIGKILL)
        reach_each_other(linux, peer)
        eventually(lambda: fabric.port("node1").settings().sm_lid != master)
        reach_each_other(linux, peer)
        # Only the new SM can give these paths and groups.
        child = stack.enter_context(linux_node(0x8010, 1))
        reach_each_other(child, stack.enter_context(ibpy_node(2, 1, host=node2, pkey=0x8010)))
        reach_each_other(linux, stack.enter_context(ibpy_node(4, host=node2)))
