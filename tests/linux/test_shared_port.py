"""ibpy beside ib0 on one port.

The embedded device delivers to a group whatever the SA holds, so memberships are asked of the SA.
"""

import re
import subprocess
import time
from contextlib import suppress
from ipaddress import ip_address

import pytest

from ibpy.ipoib import Namespace
from ibpy.ipoib._wire.addresses import group_address
from ibpy.sa import MCMemberRecord, SAError
from ibpy.verbs import Gid
from tests.ipoib.traffic import new_socket, ping
from tests.linux.nodes import ibpy_node
from tests.linux.test_link import join, reach_each_other
from tests.waiting import eventually

PORT_GID = Gid("fe80::2:c903:0:21")
LINK_LOCAL_OF_IB0 = "fe80::202:c903:0:21"


def mlid(sa, group):
    """None if the port is not in the group, which is an MGID or an IP address."""
    mgid = group if group.startswith("ff12") else group_address(ip_address(group), 0xFFFF).gid
    with suppress(SAError):
        return sa.get(MCMemberRecord, mgid=Gid(mgid), port_gid=PORT_GID).mlid
    return None


def groups_in_subnet(sa):
    """OpenSM on ibsim sends no long table, so each multicast LID is asked for."""
    found = set()
    for lid in range(0xC000, 0xC060):
        with suppress(SAError):
            found.add(str(sa.get(MCMemberRecord, mlid=lid).mgid))
    return found


def memberships(node):
    groups = node.interface.status()["groups"]
    return {g["mgid"]: g["mlid"] for g in groups if g["membership"] == "full"}


def link_local(node):
    def found():
        return [a for a in node.interface.status()["addresses"] if a.startswith("fe80")]

    return eventually(found)[0].partition("/")[0]


def test_the_two_reach_each_other_and_a_third(linux, sibling, peer):
    for pair in (linux, sibling), (sibling, peer), (linux, peer):
        reach_each_other(*pair)


def test_ibpy_names_the_settings_that_keep_ib0_from_answering_for_it(linux, node2, caplog):
    def ib0_answers(number):
        """Linux makes an entry for an asker only when it answers."""
        with ibpy_node(number, 3, host=node2) as asker:
            ping(asker, beside.address)
            return bool(linux.ip(f"neighbour show {asker.address} dev @"))

    with Namespace("/proc/1/ns/net") as first, ibpy_node(3, 3, namespace=first) as beside:
        (warning,) = [message for message in caplog.messages if "sysctl" in message]
        settings = re.search(r"sysctl (.*?)`", warning)[1].split()
        assert settings == ["net.ipv4.conf.ib0.arp_ignore=1", "net.ipv4.conf.ib0.arp_announce=2"]
        assert ib0_answers(4)
        subprocess.run(["sysctl", *settings], check=True)
        try:
            assert not ib0_answers(5)
        finally:
            subprocess.run(["sysctl", *(setting[:-1] + "0" for setting in settings)], check=True)
        assert not beside.interface.status()["duplicates"]


def test_ibpy_joins_again_when_ib0_takes_the_port_out_of_its_groups(sa, linux, sibling, peer):
    def is_member():
        return all(mlid(sa, group) == lid for group, lid in memberships(sibling).items())

    link_local(sibling)
    eventually(is_member)
    for change in 2 * [lambda: linux.ip("link set @ down"), linux.up]:
        change()
        time.sleep(1)  # for the kernel to tell the SA
        eventually(is_member, timeout=20)  # too soon for the renewal of each minute to do it twice
        reach_each_other(sibling, peer)
    reach_each_other(linux, peer)


def test_ibpy_leaves_its_own_groups_and_none_of_ib0s(sa, linux):
    shared, own = "239.1.1.1", "239.2.2.2"
    solicited_of_both, own_solicited = "ff02::1:ff00:1", "ff02::1:ff00:3"
    addresses = ["10.0.0.3/24", "2001:db8:9::1/64", "2001:db8:9::3/64"]
    with new_socket(linux, shared) as kernels:
        join(linux, kernels, shared)
        with ibpy_node(3, addresses=addresses) as node, new_socket(node, own) as ours:
            join(node, ours, shared)
            join(node, ours, own)
            eventually(lambda: mlid(sa, own) and mlid(sa, own_solicited) and mlid(sa, shared))
        assert [mlid(sa, group) for group in (own, own_solicited)] == [None, None]
        for group in "255.255.255.255", "224.0.0.1", "ff02::1", shared, solicited_of_both:
            assert mlid(sa, group), group


@pytest.mark.parametrize("restarts", [2, pytest.param(100, marks=pytest.mark.soak)])
def test_restarts_leave_no_more_groups_than_one(sa, linux, restarts):
    def start(number):
        with ibpy_node(number) as node:
            return link_local(node)

    first = start(100)
    before = groups_in_subnet(sa)
    assert {start(101 + n) for n in range(restarts)} == {first}
    assert groups_in_subnet(sa) <= before


def test_ib0_gets_its_link_local_address_although_ibpy_came_first(linux):
    linux.ip("link set @ down")
    with ibpy_node(3) as sibling:
        ours = link_local(sibling)
        linux.up()
        settled = "address show dev @ scope link -tentative"
        assert LINK_LOCAL_OF_IB0 in eventually(lambda: linux.ip(settled))
        ping(linux, f"{ours}%ib0")


def test_an_address_that_ib0_has_stays_with_ib0(linux, peer, caplog):
    reach_each_other(peer, linux)
    with ibpy_node(1) as twin:
        eventually(lambda: len(twin.interface.status()["duplicates"]) == 2)
        assert set(twin.interface.status()["duplicates"]) == {linux.address, linux.address6}
        assert linux.link_address in caplog.text
        reach_each_other(peer, linux)
        linux.ip("address flush dev @ scope global")
        reach_each_other(peer, twin)
        assert not twin.interface.status()["duplicates"]


def test_linux_finds_that_ibpy_has_an_address(linux, sibling):
    ping(linux, sibling.address6)
    linux.ip(f"address add {sibling.address6}/64 dev @")
    eventually(lambda: linux.ip("address show dev @ dadfailed"))
