from ipaddress import IPv4Address, IPv6Address, ip_address, ip_interface

import pytest

from ibpy import Gid
from ibpy.ipoib._neighbours import table as neighbours
from ibpy.ipoib._neighbours.discovery import Announced, Conflict, Discovery, Send
from ibpy.ipoib._neighbours.table import Found, Gone, Idle, NotFound, State, TableFull
from ibpy.ipoib._wire.addresses import BROADCAST, LinkAddress, group_address, solicited_node
from ibpy.ipoib._wire.frames import Arp, ArpOperation, Nd, NdFlags, NdType, parse_frame


class Wire:
    """Nodes that hear each other's frames, and a clock."""

    def __init__(self):
        self.nodes, self.events, self.sent = {}, {}, []
        self.now = 0.0
        self.packets = 0

    def add(self, qp_num, *addresses, announce=True):
        link = link_address(qp_num)
        node = self.nodes[link] = Discovery(link, 0xFFFF)
        self.events[node] = []
        actions = node.set_addresses(map(ip_interface, addresses), now=self.now)
        if announce:
            self.perform(node, actions)
        else:
            node._announcements.clear()
            node.detection._checks.clear()
        return node

    def perform(self, node, actions):
        for action in actions:
            if not isinstance(action, Send):
                self.events[node].append(action)
                continue
            self.sent.append(action)
            for link, other in list(self.nodes.items()):
                if other is not node and (action.to.is_group or action.to == link):
                    message = parse_frame(action.message.frame())
                    self.perform(other, other.receive(message, now=self.now))

    def want(self, node, ip):
        self.perform(node, node.want(ip, now=self.now))

    def wait(self, seconds, *, busy=False):
        for _ in range(int(2 * seconds)):
            self.now += 0.5
            self.packets += busy
            for node in list(self.nodes.values()):
                self.perform(node, node.expire(lambda link: self.packets, now=self.now))


def link_address(qp_num):
    return LinkAddress(qp_num, Gid(f"fe80::{qp_num}"))


@pytest.fixture(params=["203.0.113.{}/24", "2001:db8::{}/64"], ids=["arp", "nd"])
def subnet(request):
    return request.param


@pytest.fixture
def two(subnet):
    return ip_interface(subnet.format(2)).ip


@pytest.fixture
def wire():
    return Wire()


@pytest.fixture
def node(wire, subnet, two):
    """A node that has resolved its neighbour, `two`, at QP 20."""
    node = wire.add(10, subnet.format(1), announce=False)
    wire.add(20, subnet.format(2), announce=False)
    wire.want(node, two)
    assert wire.events[node] == [Found(two)]
    wire.events[node].clear()
    return node


def test_one_question_teaches_both_ends(wire, node, subnet, two):
    question, answer = wire.sent
    assert question.to == group_address(
        BROADCAST if two.version == 4 else solicited_node(two), 0xFFFF
    )
    assert answer.to == link_address(10)
    assert node.table.link_of(two) == link_address(20)
    one = ip_interface(subnet.format(1)).ip
    assert wire.nodes[link_address(20)].table.link_of(one) == link_address(10)


def test_a_bystander_learns_nothing(wire, subnet, two):
    bystander = wire.add(30, subnet.format(3))
    wire.add(20, subnet.format(2))
    wire.want(wire.add(10, subnet.format(1)), two)
    assert bystander.table.entries == {}


def test_silence_gets_three_questions_a_second_apart(wire, subnet, two):
    node = wire.add(10, subnet.format(1), announce=False)
    wire.want(node, two)
    wire.want(node, two)
    wire.wait(2.5)
    assert (len(wire.sent), wire.events[node]) == (3, [])
    wire.wait(0.5)
    assert (len(wire.sent), wire.events[node], node.table.entries) == (3, [NotFound(two)], {})


def test_a_neighbour_in_use_is_probed_by_unicast_and_kept(wire, node, two):
    wire.sent.clear()
    wire.wait(100, busy=True)
    assert wire.sent
    assert not any(send.to.is_group for send in wire.sent)
    assert (wire.events[node], node.table.entries[two].state) == ([], State.REACHABLE)


def test_an_idle_neighbour_goes_stale_and_then_goes(wire, node, two):
    wire.wait(neighbours.REACHABLE_SECONDS)
    assert wire.events[node] == [Idle(link_address(20))]
    assert node.table.link_of(two) == link_address(20)
    wire.wait(neighbours.STALE_SECONDS)
    assert node.table.entries == {}
    assert len(wire.sent) == 2


def test_a_stale_neighbour_is_probed_when_wanted(wire, node, two):
    wire.wait(neighbours.REACHABLE_SECONDS)
    wire.want(node, two)
    assert wire.sent[2].to == link_address(20)
    assert node.table.entries[two].state is State.REACHABLE


def test_a_restarted_neighbour_is_followed_at_once(wire, node, subnet, two):
    del wire.nodes[link_address(20)]
    wire.add(21, subnet.format(2))
    assert wire.events[node] == [Announced(link_address(21)), Gone(link_address(20))]
    assert node.table.link_of(two) == link_address(21)


def test_a_restart_that_was_not_heard_is_found_by_probing(wire, node, subnet, two):
    del wire.nodes[link_address(20)]
    wire.add(21, subnet.format(2), announce=False)
    wire.wait(neighbours.REACHABLE_SECONDS + 3, busy=True)
    assert wire.events[node] == [Gone(link_address(20))]
    wire.want(node, two)
    assert node.table.link_of(two) == link_address(21)


def test_an_address_is_announced_and_probed_for_three_times(wire, subnet):
    wire.add(10, subnet.format(1))
    wire.wait(10)
    senders = [
        getattr(send.message, "sender_ip", None) or send.message.source for send in wire.sent
    ]
    assert sorted(sender.is_unspecified for sender in senders) == 3 * [False] + 3 * [True]


def test_an_address_is_in_use_while_it_is_checked(wire, subnet, two):
    wire.add(20, subnet.format(2))
    wire.want(asker := wire.add(10, subnet.format(1)), two)
    assert asker.table.link_of(two) == link_address(20)


def test_a_duplicate_is_left_to_its_owner_until_that_has_gone(wire, node, subnet, two):
    newcomer = wire.add(30, subnet.format(2))
    wire.wait(10)
    assert newcomer.detection.duplicates == {two}
    assert not wire.nodes[link_address(20)].detection.duplicates
    assert node.table.link_of(two) == link_address(20)
    del wire.nodes[link_address(20)]
    wire.wait(5)
    assert not newcomer.detection.duplicates
    assert node.table.link_of(two) == link_address(30)


@pytest.mark.parametrize("is_router", [False, True])
def test_a_router_says_so_in_its_advertisements(wire, is_router):
    wire.add(20, "2001:db8::2/64", announce=False).is_router = is_router
    wire.want(wire.add(10, "2001:db8::1/64", announce=False), ip_address("2001:db8::2"))
    assert (NdFlags.ROUTER in wire.sent[-1].message.flags) == is_router


def test_a_second_owner_is_reported(wire, node, subnet):
    wire.add(30, subnet.format(1))
    assert wire.events[node] == [Conflict(ip_interface(subnet.format(1)).ip, link_address(30))]


def test_a_node_without_an_address_can_still_ask(wire, subnet, two):
    node, owner = wire.add(10), wire.add(20, subnet.format(2), announce=False)
    wire.want(node, two)
    assert node.table.link_of(two) == link_address(20)
    assert owner.table.entries == {}


def test_the_question_comes_from_the_targets_subnet(wire):
    node = wire.add(10, "198.51.100.1/24", "203.0.113.1/24", announce=False)
    wire.want(node, ip_address("203.0.113.2"))
    assert wire.sent[0].message.sender_ip == ip_address("203.0.113.1")


def test_the_connected_mode_flag_of_a_linux_peer_is_never_taken_for_ours(wire):
    node = wire.add(10, "203.0.113.1/24")
    linux = LinkAddress(20, Gid("fe80::20"), flags=0x80)
    request = Arp(
        ArpOperation.REQUEST, linux, IPv4Address("203.0.113.2"), linux, IPv4Address("203.0.113.1")
    )
    frame = node.receive(request, now=0)[-1].message.frame()
    assert (frame[12], frame[36]) == (0, 0x80)


@pytest.mark.parametrize("subnet", ["2001:db8::{}/64"])
def test_advertisements_without_an_address_or_the_right_to_override(wire, node, two):
    def advertise(link, flags):
        nd = Nd(NdType.ADVERTISEMENT, two, IPv6Address("2001:db8::1"), two, link, flags)
        return node.receive(nd, now=wire.now)

    assert advertise(link_address(66), NdFlags.SOLICITED) == []
    del wire.nodes[link_address(20)]
    wire.wait(neighbours.REACHABLE_SECONDS, busy=True)
    assert node.table.entries[two].state is State.PROBING
    advertise(None, NdFlags.SOLICITED)
    assert node.table.entries[two].state is State.REACHABLE
    assert node.table.link_of(two) == link_address(20)


def test_a_sweep_is_bounded_and_passes(wire, node, two):
    def sweep():
        for number in range(2**16):
            node.want(IPv4Address("10.1.0.0") + number, now=wire.now)

    with pytest.raises(TableFull):
        sweep()
    assert len(node.table.entries) == neighbours.MAX_INCOMPLETE + 1
    assert node.want(two, now=wire.now) == []
    wire.wait(3)
    assert list(node.table.entries) == [two]
    assert node.want(IPv4Address("10.2.0.0"), now=wire.now)


def test_the_table_has_a_limit():
    table = neighbours.NeighbourTable()
    for number in range(neighbours.MAX_NEIGHBOURS):
        table.heard(IPv4Address(number), link_address(20), now=0, create=True)
    with pytest.raises(TableFull):
        table.heard(IPv4Address("10.0.0.1"), link_address(20), now=0, create=True)
