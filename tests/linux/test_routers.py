"""Router advertisements and redirects, with radvd and dnsmasq as the judges."""

import subprocess
from contextlib import contextmanager

import pytest

from tests.ipoib.traffic import ping, run
from tests.linux.test_shared_port import LINK_LOCAL_OF_IB0, link_local
from tests.waiting import eventually

PREFIX = "2001:db8:aa:0"


@contextmanager
def forwarding(node):
    run(node, "sysctl net.ipv6.conf.all.forwarding=1")
    try:
        yield
    finally:
        run(node, "sysctl net.ipv6.conf.all.forwarding=0")


@contextmanager
def router(node, command, folder):
    with forwarding(node), node.namespace.popen(command.split(), cwd=folder) as process:
        try:
            yield
        finally:
            process.terminate()


def radvd(node, interface, folder):
    (folder / "radvd.conf").write_text(
        f"interface {interface} {{ AdvSendAdvert on; AdvLinkMTU 1500; "
        f"MinRtrAdvInterval 3; MaxRtrAdvInterval 4; prefix {PREFIX}::/64 {{ }}; }};"
    )
    return router(node, "radvd --nodaemon -m stderr -C radvd.conf -p radvd.pid", folder)


def dnsmasq(node, interface, folder):
    """Unlike radvd, it puts its link address in an advertisement."""
    options = f"--dhcp-range={PREFIX}::,ra-only --ra-param={interface},mtu:1500,4"
    return router(node, f"dnsmasq -d -C /dev/null -p0 -i {interface} {options}", folder)


def slaac_address(node, interface):
    command = f"ip -br address show dev {interface} dynamic -tentative to {PREFIX}::/64"
    return eventually(lambda: run(node, command).split()[2:])[0].partition("/")[0]


@pytest.mark.parametrize("daemon", [radvd, dnsmasq])
def test_ibpy_takes_an_address_and_a_route_from_linux(linux, peer, daemon, tmp_path):
    linux.ip(f"address add {PREFIX}::1/64 dev @ nodad")
    with daemon(linux, "ib0", tmp_path):
        ping(linux, slaac_address(peer, "py0"))
        route = run(peer, "ip -6 route show default")
        assert f"via {LINK_LOCAL_OF_IB0} dev py0 proto ra" in route
        assert "mtu 1500" in route


def test_linux_keeps_ibpy_as_its_router(linux, peer, tmp_path):
    ours = link_local(peer)
    run(peer, "ip address add 2001:db8:ffff::1/128 dev lo")
    with radvd(peer, "py0", tmp_path):
        slaac_address(linux, "ib0")
        linux.ip("neighbour flush dev @")  # so that Linux asks, and reads the answer's flags
        run(peer, f"ip route add {PREFIX}::/64 dev py0")
        ping(linux, "2001:db8:ffff::1")
        assert " router " in linux.ip(f"neighbour show {ours} dev @")
        assert ours in run(linux, "ip -6 route show default")


def test_ibpy_follows_a_redirect_from_linux(linux, peer, sibling):
    far, better = "2001:db8:ffff::1", link_local(sibling)
    run(sibling, f"ip address add {far}/128 dev lo")
    run(peer, f"ip route add {far} via {LINK_LOCAL_OF_IB0} dev py0")
    linux.ip(f"route add {far} via {better} dev @")
    try:
        with forwarding(linux):
            ping(linux, f"{better}%ib0")  # Linux names the target's link address once it knows it
            eventually(lambda: ping(peer, far) and better in run(peer, f"ip route get {far}"))
        ping(peer, far)  # Linux forwards no more
    finally:
        subprocess.run(["ip", "route", "delete", far], check=True)
