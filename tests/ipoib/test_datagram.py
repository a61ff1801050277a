"""What is particular to datagram mode: limits, bad frames, strangers and captures."""

import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack
from dataclasses import replace
from ipaddress import IPv4Address

import pytest

import ibpy
from ibpy.ipoib import Interface, LinkError, Namespace
from ibpy.ipoib._neighbours import table
from ibpy.ipoib._pair import await_reachable, linked_pair, node
from ibpy.ipoib._transport.datagram import DatagramMode
from ibpy.ipoib._wire.frames import Arp, ArpOperation, parse_frame
from ibpy.lab.soft import SoftFabric
from tests.ipoib import twin
from tests.ipoib.stranger import stranger
from tests.ipoib.test_frames import BAD_FRAMES
from tests.ipoib.traffic import PATIENCE, drops, new_socket, ping, run, transfer
from tests.waiting import eventually

needs_ud = pytest.mark.rdma("multicast")
IPV4, IPV6 = b"\x08\0\0\0", b"\x86\xdd\0\0"


@needs_ud
def test_bad_frames_are_dropped_and_counted(rdma_device, devices, link):
    a, b = link
    tcp, udp6 = twin.Packet(payload=b"data").on_wire(), twin.Packet(6, twin.UDP).on_wire()
    bad = {reason: list(frames) for reason, frames in BAD_FRAMES.items()}
    bad["runt"] += [b"", IPV4, IPV4 + tcp[:19]]
    bad["bad_header"] = [IPV6 + tcp, IPV4 + udp6, IPV4 + b"\x44" + tcp[1:], IPV6 + udp6[:39]]
    bad["bad_length"] = [IPV4 + tcp[:-1], IPV6 + udp6[:44] + b"\0\x09" + udp6[46:]]
    bad["bad_checksum"] += [IPV4 + tcp[:-1] + b"!", IPV4 + tcp[:8] + b"\1" + tcp[9:]]
    bad["unknown_type"] += [b"\0\0\0\x20"]  # credits mean nothing here
    with stranger(devices[1], a) as other:
        for reason, frames in bad.items():
            expected = drops(a, reason) + len(frames)
            for frame in frames:
                other.send(frame)
            eventually(lambda reason=reason, expected=expected: drops(a, reason) == expected)
    ping(b, a.address)


@needs_ud
@pytest.mark.parametrize("mode", ["datagram", "connected"])
def test_a_peer_that_acts_like_linux_is_served_by_datagram(rdma_device, devices, mode):
    ours, theirs = IPv4Address("203.0.113.1"), IPv4Address("203.0.113.7")
    with node(devices[0], 1, mode=mode) as a, stranger(devices[1], a) as linux:
        linux.send(Arp(ArpOperation.REQUEST, linux.address, theirs, linux.address, ours).frame())
        reply = parse_frame(linux.receive(0x0806))
        assert (reply.operation, reply.sender.flags, reply.target_ip) == (2, 0, theirs)
        with new_socket(a, a.address) as sender:
            sender.sendto(b"hello", (str(theirs), 9))
            frame = linux.receive(0x0800)
        assert (frame[:4], frame[-5:]) == (IPV4, b"hello")
        assert twin.checksum(frame[16:24] + b"\0\x11\0\x0d" + frame[24:]) == 0
        if mode == "connected":  # its offers go unanswered, so the host must learn the real MTU
            assert "mtu = 4092" in run(a, f"ping -c1 -W30 -Mdo -s9000 {theirs}", check=False)


@needs_ud
def test_a_packet_that_is_too_long_gets_icmp_and_the_next_passes(rdma_device, devices, caplog):
    with linked_pair(*devices) as (a, b):
        limit = a.interface.mtu
        run(a, "ip link set ib0 mtu 9000")
        for address, words in ((b.address, f"mtu = {limit}"), (b.address6, f"mtu={limit}")):
            assert words in run(a, f"ping -c1 -W30 -s8000 {address}", check=False)
            assert "8008 bytes from" in run(a, f"ping -c1 -W30 -s8000 {address}")
        assert drops(a, "too_long") == 2
        eventually(lambda: f"the link carries only {limit}" in caplog.text)


@needs_ud
def test_a_full_send_queue_resumes_with_no_inbound_packet(rdma_device, devices):
    with linked_pair(*devices, queue_depth=8, layout="split") as (a, b):
        with new_socket(a, b.address) as sender, new_socket(b, b.address) as receiver:
            receiver.bind((b.address, 9000))
            before = a.interface.stats()["tx_packets"]
            for _ in range(5):  # each is 15 fragments, and the queue holds 8
                sender.sendto(bytes(60000), (b.address, 9000))
            eventually(lambda: a.interface.stats()["tx_packets"] >= before + 5 * 15)
        assert drops(a, "send_queue_full") == 0


@needs_ud
def test_a_restarted_peer_is_found_again(rdma_device, devices):
    with node(devices[0], 1) as a:
        addresses = set()
        for _ in range(2):
            with node(devices[1], 2) as b:
                await_reachable(a, b.address, timeout=table.REACHABLE_SECONDS - 5)
                await_reachable(a, b.address6, timeout=table.REACHABLE_SECONDS - 5)
                addresses.add(b.interface.status()["link_address"])
        assert len(addresses) == 2


@needs_ud
def test_the_service_level_can_be_overridden(rdma_device, devices):
    with linked_pair(*devices, sl=6) as (a, _):
        (path,) = a.interface.status()["paths"]
    assert (path["sl"], path["sl_source"]) == (6, "override")


@pytest.mark.guest
def test_ipv6_gids_on_rxe(privilege):
    with (
        ibpy.open("rxe0", gid_index=0) as first,
        ibpy.open("rxe1", gid_index=0) as second,
        linked_pair(first, second) as (a, b),
    ):
        transfer(a, b)
        assert "@fe80::" in a.interface.status()["link_address"]


@pytest.mark.guest
def test_two_nodes_on_one_rxe_device(privilege):
    with linked_pair("rxe0", "rxe0") as (a, b):
        transfer(a, b)


def test_sixteen_nodes_all_reach_each_other(privilege):
    with SoftFabric.create(16) as fabric, fabric.activated(), ExitStack() as stack:
        nodes = [stack.enter_context(node(f"soft{n}", n + 1, queue_depth=64)) for n in range(16)]
        for source in nodes:
            for target in nodes:
                await_reachable(source, target.address)
                await_reachable(source, target.address6)
        assert [len(each.interface.status()["paths"]) for each in nodes] == [15] * 16


def test_a_sweep_of_a_16_is_bounded_and_known_neighbours_go_on(soft_fabric):
    with linked_pair("soft0", "soft1") as (a, b), new_socket(a, a.address) as sweeper:
        run(a, "ip route add 10.1.0.0/16 dev ib0")
        for start in range(0, 2**16, 2**12):
            for number in range(start, start + 2**12):
                sweeper.sendto(b"?", (f"10.1.{number >> 8}.{number & 255}", 9))
            await_reachable(a, b.address)
            assert len(a.interface.status()["neighbours"]) <= table.MAX_INCOMPLETE + 1
        assert drops(a, "neighbour_table_full") > 0
        eventually(lambda: len(a.interface.status()["neighbours"]) == 1)
        assert len(a.interface._driver.link.pending) == 0


def test_on_a_1500_byte_ethernet_ipv4_works_and_the_log_says_how_to_get_ipv6(soft_fabric, caplog):
    for port in soft_fabric.ports:
        port.configure(mtu=1024)
    with linked_pair("soft0", "soft1") as (a, b):
        assert a.interface.mtu == 1020
        transfer(a, b)
    assert "IPv6 needs an MTU of 1280" in caplog.text
    assert "2128" in caplog.text
    with Namespace() as namespace, pytest.raises(LinkError, match="2128"):
        Interface("ib0", device="soft0", netns=namespace, addresses=["2001:db8::1/64"])


@pytest.mark.skipif(not shutil.which("tshark"), reason="needs tshark")
def test_tshark_decodes_a_capture(soft_fabric, tmp_path):
    capture = tmp_path / "a link.pcap"
    with node("soft0", 1, capture=capture) as a, node("soft1", 2) as b:
        transfer(a, b, 100_000)
        transfer(b, a, 100_000, a.address6)
        with new_socket(a, a.address) as sender:
            sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"ib0")
            sender.sendto(b"everyone", ("239.1.2.3", 5555))
        eventually(lambda: b"everyone" in capture.read_bytes())

    fields = ["frame.protocols", "_ws.col.Info", "ip.dst", "_ws.malformed"]
    fields += [f"{layer}.checksum.status" for layer in ("ip", "tcp", "udp", "icmpv6")]
    command = ["tshark", "-r", capture, "-Tfields", *(f"-e{field}" for field in fields)]
    command += [f"-o{layer}.check_checksum:TRUE" for layer in ("ip", "tcp", "udp")]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for expected in (
        "Who has 203.0.113.2? Tell 203.0.113.1", "203.0.113.2 is at", "Neighbor Solicitation",
        "Neighbor Advertisement", "ipoib:ip:tcp", "ipoib:ipv6:tcp", "239.1.2.3",
    ):  # fmt: skip
        assert expected in text
    rows = [line.split("\t") for line in text.splitlines()]
    assert {row[3] for row in rows} == {""}
    assert {status for row in rows for status in row[4:]} == {"", "1"}
    assert capture.stat().st_mode & 0o777 == 0o600


def test_a_full_disk_ends_the_capture_but_not_the_link(soft_fabric, caplog):
    with linked_pair("soft0", "soft1", capture="/dev/full") as (a, b):
        transfer(a, b)
    assert "the capture /dev/full ends here: No space left" in caplog.text


@pytest.mark.parametrize("change", [None, "route", "neighbour"])
def test_a_packet_that_waited_adds_its_flow_unless_that_changed_meanwhile(
    soft_fabric, monkeypatch, change
):
    real, go_on = DatagramMode._make_route, threading.Event()
    ours, theirs = IPv4Address("203.0.113.1"), IPv4Address("203.0.113.7")

    def slow(self, link, path):
        assert link.is_group or go_on.wait(PATIENCE)
        return real(self, link, path)

    def claim(link):
        other.send(Arp(ArpOperation.REPLY, link, theirs, link, ours).frame())
        eventually(lambda: str(link) in str(a.interface.status()["neighbours"]))

    monkeypatch.setattr(DatagramMode, "_make_route", slow)
    with node("soft0", 1) as a, stranger("soft1", a) as other, new_socket(a, a.address) as sender:
        datapath = a.interface._datapath
        eventually(lambda: any("fe80" in x for x in a.interface.status()["addresses"]))
        sender.sendto(b"hello", (str(theirs), 9))
        eventually(lambda: a.interface.status()["neighbours"])
        claim(other.address)
        if change == "route":
            before = datapath.flow_generation
            run(a, f"ip route add {theirs} via 203.0.113.9")
            eventually(lambda: datapath.flow_generation > before)
        elif change == "neighbour":
            claim(replace(other.address, qp_num=other.address.qp_num + 1))
        go_on.set()
        assert other.receive(0x0800).endswith(b"hello")
        a.interface.status()  # answered once the packet is done with
        assert (ours.packed + theirs.packed in datapath._native.hops) == (change is None)
