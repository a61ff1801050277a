"""Leases from dnsmasq, which runs on another ibpy interface."""

import json
import signal
import socket
from contextlib import contextmanager

import pytest

import ibpy
from ibpy.cli import main
from ibpy.ipoib import Interface, Namespace
from ibpy.ipoib._pair import Node, node
from tests.ipoib.dhcp import ACK, OFFER, OFFERED, SERVER, dnsmasq, ip, reply
from tests.ipoib.traffic import PATIENCE, daemon, drops, new_socket, ping, run
from tests.waiting import eventually


@contextmanager
def client(device="soft1", name="ib0", **options):
    with (
        Namespace() as namespace,
        Interface(name, device=device, netns=namespace, dhcp=True, **options) as interface,
    ):
        yield Node(interface, namespace, "", None)


@pytest.fixture
def server(soft_fabric):
    with node("soft0", 1) as made:
        yield made


def routes(end):
    listed = json.loads(run(end, "ip -json route show proto dhcp"))
    return {route["dst"]: route.get("gateway") for route in listed}


def ipv4_addresses(end):
    return [address for address in end.interface.status()["addresses"] if "." in address]


def test_a_lease_is_applied_and_released_on_every_device(link, devices, tmp_path):
    server, _ = link
    status = server.interface.status()
    options = {"peers": [status["listening_on"]]} if status["listening_on"] else {}
    if status["qkey"] is not None and status["paths"][0]["dlid"] == 0:  # RoCE
        options["qkey"] = status["qkey"]
    route = f"--dhcp-option=121,198.51.100.0/24,{SERVER},10.0.0.0/8,0.0.0.0"
    with (
        dnsmasq(server.namespace.popen, tmp_path, route, "--dhcp-option=26,1000") as dhcpd,
        client(devices[1], **options) as end,
    ):
        address = end.interface.wait_for_lease(PATIENCE)
        assert (ipv4_addresses(end), end.interface.mtu) == ([f"{address.ip}/24"], 1000)
        assert routes(end) == {"198.51.100.0/24": SERVER, "10.0.0.0/8": None}
        client_id = end.interface.status()["dhcp"]["client_id"]
        eventually(lambda: dhcpd.leases() == {client_id: str(address.ip)})
        ping(server, str(address.ip))
        end.interface.close()
        eventually(lambda: dhcpd.logged(f"DHCPRELEASE(ib0) {address.ip}"))


def test_the_command_keeps_its_identifier_and_releases_to_a_server_it_has_not_resolved(
    server, tmp_path, capsys
):
    leases = []
    with dnsmasq(server.namespace.popen, tmp_path, pool="203.0.113.50,203.0.113.250") as dhcpd:
        for how in signal.SIGKILL, signal.SIGTERM:
            with Namespace() as ns, daemon(ns, 2, "--device=soft1", "--dhcp") as up:
                eventually(lambda: up.await_carrier().status()["dhcp"]["address"])
                leases.append(up.status()["dhcp"] | {"seconds_left": None})
                with pytest.raises(SystemExit):
                    main(["ipoib", "status", "ib0", "--netns", ns.path])
                assert not up.status()["neighbours"]
                status, errors = up.end(how)
        eventually(lambda: dhcpd.logged("DHCPRELEASE") and not dhcpd.leases())
    assert (status, leases[0]) == (0, leases[1])
    assert f"leased {leases[0]['address']} from {SERVER}" in errors
    assert f"DHCP: bound, {leases[0]['address']} from {SERVER} for 3" in capsys.readouterr().out


def test_a_renewal_brings_the_servers_changes(server, tmp_path):
    start, soon = server.namespace.popen, "--dhcp-option=option:T1,3"
    with client(addresses=["2001:db8::9/64"]) as end:
        with dnsmasq(start, tmp_path, soon, "--dhcp-option=26,600"):
            address = end.interface.wait_for_lease(PATIENCE)
            assert (routes(end), end.interface.mtu) == ({"default": SERVER}, 1280)
        with dnsmasq(start, tmp_path, "--dhcp-option=121,10.0.0.0/8,198.51.100.1") as dhcpd:
            eventually(lambda: routes(end) == {"10.0.0.0/8": "198.51.100.1"})
            assert (ipv4_addresses(end), end.interface.mtu) == ([str(address)], 4092)
            assert not dhcpd.logged("DHCPDISCOVER")


def test_a_port_that_returns_on_another_network_gets_another_lease(server, soft_faults, tmp_path):
    start, faults = server.namespace.popen, soft_faults.on("soft1")
    with dnsmasq(start, tmp_path), client() as end:
        end.interface.wait_for_lease(PATIENCE)
        faults.port_down()
        eventually(lambda: not end.interface.carrier)
        run(server, "ip address flush dev ib0")
        run(server, "ip address add 198.51.100.1/24 dev ib0")
        (tmp_path / "new").mkdir()
        with dnsmasq(
            start, tmp_path / "new", "--dhcp-authoritative", pool="198.51.100.7,198.51.100.7"
        ):
            faults.port_up()
            eventually(lambda: ipv4_addresses(end) == ["198.51.100.7/24"])
            assert routes(end) == {"default": "198.51.100.1"}


def test_routes_return_with_the_interface_and_spare_the_hosts_own(server, tmp_path):
    with client(mtu=2000) as end:
        run(end, "ip route add default dev lo metric 1024")
        with dnsmasq(server.namespace.popen, tmp_path, "--dhcp-option=26,1500"):
            end.interface.wait_for_lease(PATIENCE)
        bounce = "link set ib0 down\nlink set ib0 up"
        end.namespace.run(["ip", "-batch", "-"], input=bounce, text=True, check=True)
        eventually(lambda: routes(end) == {"default": SERVER})
        assert "dev lo" in run(end, "ip route get 198.51.100.1")
        assert end.interface.mtu == 2000


def test_interfaces_on_one_port_are_different_clients(server, tmp_path):
    with dnsmasq(server.namespace.popen, tmp_path), client() as a, client(name="ib1") as b:
        assert a.interface.wait_for_lease(PATIENCE) != b.interface.wait_for_lease(PATIENCE)


def test_bad_replies_are_counted_and_a_lease_that_runs_out_is_removed(server, caplog):
    with new_socket(server, SERVER) as udp:
        udp.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        udp.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"ib0")
        udp.bind(("", 67))
        with client() as end:
            xid = int.from_bytes(udp.recv(999)[4:8])
            for data in (
                b"junk",
                reply(OFFER, xid, "127.0.0.1"),
                reply(OFFER, xid ^ 1),
                reply(OFFER, xid),
                reply(ACK, xid, duration=(2).to_bytes(4), routers=ip(SERVER)),
            ):
                udp.sendto(data, ("255.255.255.255", 68))
            eventually(lambda: f"lost the lease of {OFFERED}/24: it has expired" in caplog.text)
            assert (ipv4_addresses(end), routes(end)) == ([], {})
            assert (drops(end, "bad_dhcp"), drops(end, "unexpected_dhcp")) == (2, 1)


def test_a_reply_for_another_address_still_reaches_the_host(server, tmp_path):
    with (
        dnsmasq(server.namespace.popen, tmp_path),
        client(addresses=["203.0.113.2/24"]) as end,
        new_socket(server, SERVER) as sender,
        new_socket(end, SERVER) as receiver,
    ):
        end.interface.wait_for_lease(PATIENCE)
        receiver.bind(("", 68))
        sender.sendto(b"hello", ("203.0.113.2", 68))
        assert receiver.recv(9) == b"hello"


def test_waiting_says_why_there_is_no_lease(server, soft_faults):
    with pytest.raises(ibpy.InvalidArgument, match="dhcp=True"):
        server.interface.wait_for_lease(0)
    with client() as end, pytest.raises(ibpy.Timeout, match="no DHCP server .* client ff:"):
        end.interface.wait_for_lease(0)
    soft_faults.on("soft1").port_down()
    with client() as end, pytest.raises(ibpy.Timeout, match="(?i)down"):
        end.interface.wait_for_lease(0)
