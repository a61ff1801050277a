"""Leases between Linux's driver and ibpy, with dnsmasq and systemd-networkd as the judges."""

import subprocess

from tests.ipoib.dhcp import dnsmasq
from tests.ipoib.traffic import ping, run
from tests.linux.nodes import PATIENCE, ibpy_node, linux_node
from tests.waiting import eventually

POOL = "10.0.0.50,10.0.0.99"
NETWORKD = r"""
mount -t tmpfs tmpfs /run
mount -o remount,ro,bind /sys  # so that it does not wait for udev
mkdir -p /run/systemd/network
printf '[Match]\nName=ib0.8010\n[Network]\nDHCP=ipv4\n' > /run/systemd/network/ib0.network
exec /lib/systemd/systemd-networkd
"""


def test_ibpy_gets_renews_and_releases_a_lease_from_linux(linux, node2, tmp_path):
    options = "--dhcp-option=option:T1,3", "--dhcp-option=option:mtu,1400"
    with dnsmasq(subprocess.Popen, tmp_path, *options, pool=POOL) as server:
        with ibpy_node(2, host=node2, addresses=[], dhcp=True) as peer:
            address = str(peer.interface.wait_for_lease(PATIENCE).ip)
            status = peer.interface.status()
            assert status["mtu"] == 1400
            assert f"default via {linux.address} " in run(peer, "ip route")
            ping(linux, address)
            eventually(lambda: server.logged("DHCPACK") > 1)
            assert server.leases() == {status["dhcp"]["client_id"]: address}
        eventually(lambda: server.logged(f"DHCPRELEASE(ib0) {address}"))


def test_linux_gets_a_lease_from_a_server_on_ibpy(node2, tmp_path):
    """On a child of ib0, since networkd changes the settings of what it manages."""
    with linux_node(0x8010) as linux, ibpy_node(2, host=node2, pkey=0x8010) as peer:
        linux.ip("address flush dev @ scope global")
        with (
            dnsmasq(peer.namespace.popen, tmp_path, interface="py0", pool=POOL) as server,
            subprocess.Popen(["unshare", "--mount", "sh", "-ec", NETWORKD]) as client,
        ):
            try:
                (address,) = eventually(server.leases).values()
                ping(peer, address)
            finally:
                client.kill()
