"""Routes and multicast joins through rdma_cm."""

import errno
import socket
from ipaddress import ip_address
from pathlib import Path

import pytest

import ibpy
from ibpy import Gid
from ibpy._rdmacm import identifier as _rdmacm
from ibpy._rdmacm import route
from ibpy._rdmacm.address import GidAddress, IpAddress, interface_of
from ibpy._rdmacm.multicast import Groups
from ibpy._runtime import deadline_after, run_blocking
from ibpy.verbs._internal import PathRequest
from tests.lab.soft.support import without_rdma_cm

guest = pytest.mark.guest
GROUP = "239.1.2.3"


@pytest.fixture
def rxe0():
    with ibpy.open("rxe0") as device:
        yield device


def resolve_route(port, host, timeout=60, **fields):
    on_iwarp = port.device.transport is ibpy.Transport.IWARP
    source = Gid(bytes(16)) if on_iwarp else port.select_gid().gid
    request = PathRequest(port, source, Gid(host), **fields)
    return run_blocking(route.resolve_route(request, deadline_after(timeout)))


def igmp_members():
    return Path("/proc/net/igmp").read_text().count(socket.inet_aton(GROUP)[::-1].hex().upper())


@pytest.mark.parametrize(
    ("host", "ifindex", "text"),
    [
        ("192.0.2.1", 0, "192.0.2.1:80"),
        ("2001:db8::1", 0, "[2001:db8::1]:80"),
        ("fe80::1", 3, "[fe80::1%3]:80"),
    ],
)
def test_an_ip_address_survives_its_c_form(host, ifindex, text):
    address = IpAddress(ip_address(host), 80, ifindex)
    assert IpAddress.unpack(address.pack()) == address
    assert str(address) == text


def test_a_gid_address_is_laid_out_as_sockaddr_ib():
    raw = GidAddress(Gid("fe80::41"), 0x8010, 0x01061388).pack()
    assert len(raw) == 48
    assert (raw[2:4].hex(), raw[8:24], raw[24:40].hex()) == (
        "8010", Gid("fe80::41"), "0000000001061388" + "ff" * 8
    )  # fmt: skip


def test_the_interface_of_an_address():
    assert interface_of(IpAddress(ip_address("127.0.0.1"))) == "lo"
    assert interface_of(IpAddress(ip_address("203.0.113.99"))) is None


@without_rdma_cm
def test_a_device_that_is_not_the_kernels_is_unavailable_at_once():
    with ibpy.open("soft0") as device:
        for call in lambda port: resolve_route(port, "192.0.2.2"), Groups:
            with pytest.raises(_rdmacm.Unavailable, match="does not know soft0"):
                call(device.port)


def test_a_missing_device_node_is_named_with_its_fix(monkeypatch, tmp_path):
    monkeypatch.setattr(_rdmacm, "DEVICE_NODE", tmp_path / "rdma_cm")
    with pytest.raises(_rdmacm.Unavailable, match="rdma_cm is missing; .* modprobe rdma_ucm"):
        _rdmacm.Id()


@guest
def test_a_route_carries_the_type_of_service_and_no_lids(rxe0):
    for _ in range(8):  # the flow label is random, and the bits beside it are not zero
        path = resolve_route(rxe0.port, "192.0.2.2", traffic_class=0x68, timeout=60)
        assert (path.sgid, path.dgid) == (Gid("192.0.2.1"), Gid("192.0.2.2"))
        assert (path.sl_source, path.traffic_class, path.mtu) == ("route", 0x68, 4096)
        assert (path.slid, path.dlid) == (0, 0)


@guest
def test_on_iwarp_a_route_is_two_addresses():
    with ibpy.open("siw0") as device:
        path = resolve_route(device.port, "198.51.100.1", timeout=60)
        assert path.sgid == path.dgid == Gid("198.51.100.1")
        with pytest.raises(_rdmacm.NoRoute, match="not on siw0"):
            resolve_route(device.port, "192.0.2.1", timeout=60)


@guest
def test_a_silent_address_is_no_route_or_else_a_timeout(rxe0):
    with pytest.raises(ibpy.Timeout, match="resolve 192.0.2.77"):
        resolve_route(rxe0.port, "192.0.2.77", timeout=0.2)
    with pytest.raises(_rdmacm.NoRoute) as caught:
        resolve_route(rxe0.port, "192.0.2.77", timeout=60)
    assert caught.value.errno == errno.EHOSTUNREACH


@guest
def test_a_closed_identifier_raises():
    with _rdmacm.Id() as cm_id:
        assert cm_id.poll() is None
    cm_id.close()
    with pytest.raises(ibpy.ClosedError):
        cm_id.poll()


@guest
def test_only_a_full_join_tells_the_network(rxe0):
    with Groups(rxe0.port) as groups:
        path = groups.join(GROUP, send_only=True)
        assert (path.dgid, igmp_members()) == (Gid(GROUP), 0)
        assert groups.join(GROUP) == groups.join(GROUP, send_only=True) == path
        assert igmp_members() == 1
        groups.leave(GROUP)
        groups.leave(GROUP)
        assert igmp_members() == 0
        groups.join(GROUP)
        with pytest.raises(ibpy.NotSupported, match="IPv4 groups only"):
            groups.join("ff02::1:3")
        with pytest.raises(ibpy.InvalidArgument, match="not a multicast address"):
            groups.join("192.0.2.2")
    assert igmp_members() == 0


@guest
def test_a_datagram_to_a_group_reaches_its_member(rxe0):
    def ud_qp(device):
        cq = device.create_cq(4)
        return device.alloc_pd().create_qp(ibpy.QPType.UD, send_cq=cq, recv_cq=cq)

    with ibpy.open("rxe1") as rxe1, Groups(rxe0.port) as ours, Groups(rxe1.port) as theirs:
        sender, member = ud_qp(rxe0), ud_qp(rxe1)
        member.attach(theirs.join(GROUP).dgid)
        member.post_recv(inbox := member.pd.alloc(64))
        group = sender.pd.create_ah(ours.join(GROUP, send_only=True))
        sender.post_send(b"to all", to=group.to(0xFFFFFF, member.endpoint.qkey))
        member.recv_cq.wait(1, 60)
        assert inbox.view[40:46] == b"to all"
