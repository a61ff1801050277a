from ipaddress import IPv4Address
from types import SimpleNamespace

import pytest

from ibpy import Gid
from ibpy.ipoib import _dialling
from ibpy.ipoib._addresses import LinkAddress
from ibpy.ipoib._connection import Hello, supersedes
from ibpy.ipoib._dialling import Dial, Dialler, Reconsider, SendOffer
from ibpy.ipoib._frames import Offer
from ibpy.ipoib._settings import HostPort

LESSER, GREATER = (LinkAddress(qp_num, Gid("fe80::1")) for qp_num in (10, 20))
PEER = HostPort("192.0.2.1", 4755)


def offer(sender, asking):
    return Offer(sender, IPv4Address(PEER.host), PEER.port, asking)


def run(dialler, start, end, connected=()):
    """The actions of each half second."""
    times = (step / 2 for step in range(2 * start, 2 * end))
    return [(now, action) for now in times for action in dialler.expire(connected, now=now)]


@pytest.mark.parametrize(("ours", "theirs"), [(LESSER, GREATER), (GREATER, LESSER)])
def test_the_one_with_traffic_dials_and_only_once(ours, theirs):
    asker, asked = Dialler(ours, []), Dialler(theirs, [])
    assert asker.want(theirs, now=0) == [SendOffer(theirs, asking=True)]
    assert asked.receive(offer(ours, asking=True), now=0) == [SendOffer(ours, asking=False)]
    assert asked.want(ours, now=0) == []
    assert asker.receive(offer(theirs, asking=False), now=0) == [Dial(PEER, theirs)]
    assert asker.receive(offer(theirs, asking=False), now=0) == []


def test_when_both_ask_at_once_the_greater_address_dials():
    lesser, greater = Dialler(LESSER, []), Dialler(GREATER, [])
    lesser.want(GREATER, now=0)
    greater.want(LESSER, now=0)
    assert lesser.receive(offer(GREATER, True), now=0) == [SendOffer(GREATER, asking=False)]
    assert greater.receive(offer(LESSER, True), now=0) == [Dial(PEER, LESSER)]


def test_an_offer_that_was_not_asked_for_is_not_dialled():
    assert Dialler(GREATER, []).receive(offer(LESSER, asking=False), now=0) == []


def test_a_silent_neighbour_gets_datagrams_and_is_asked_again_later():
    dialler = Dialler(GREATER, [])
    dialler.want(LESSER, now=0)
    asked = [(now, SendOffer(LESSER, True)) for now in (0, 0.5, 1, 1.5)]
    assert run(dialler, 0, 3) == [*asked, (2, Reconsider(LESSER))]
    assert (dialler.want(LESSER, now=3), dialler.is_connecting(LESSER)) == ([], False)
    assert run(dialler, 3, 60) == [(2 + _dialling.REST_SECONDS, Reconsider(LESSER))]
    assert dialler.want(LESSER, now=60) == [SendOffer(LESSER, True)]


def test_a_refusal_or_a_failed_dial_ends_the_wait_at_once():
    declined, failed = Dialler(GREATER, []), Dialler(GREATER, [])
    declined.want(LESSER, now=0)
    failed.want(LESSER, now=0)
    assert declined.receive(Offer.declining(LESSER), now=0) == [Reconsider(LESSER)]
    (dial,) = failed.receive(offer(LESSER, False), now=0)
    assert failed.dialled(dial, None, now=0) == [Reconsider(LESSER)]


def test_a_named_peer_is_dialled_until_it_is_connected_and_again_after_that():
    dialler, dial = Dialler(GREATER, [PEER]), Dial(PEER, None)
    assert run(dialler, 0, 5) == [(0, dial)]
    dialler.dialled(dial, None, now=5)
    assert run(dialler, 5, 10) == [(5.5, dial)]
    dialler.dialled(dial, LESSER, now=10)
    assert run(dialler, 10, 20, connected={LESSER}) == []
    assert run(dialler, 20, 30) == [(20, dial)]


def test_a_node_that_is_its_own_peer_stops_dialling():
    dialler = Dialler(GREATER, [PEER])
    dialler.dialled(dialler.expire((), now=0)[0], GREATER, now=0)
    assert run(dialler, 0, 60) == []


@pytest.mark.parametrize("first", [LESSER, GREATER])
@pytest.mark.parametrize(("ours", "theirs"), [(LESSER, GREATER), (GREATER, LESSER)])
def test_of_two_that_cross_each_end_keeps_the_same_whichever_came_first(ours, theirs, first):
    old, new = (
        SimpleNamespace(dialled=PEER if mine else None) for mine in (first == ours, first != ours)
    )
    assert supersedes(new, old, ours, theirs) == (first == LESSER)
    assert supersedes(old, old, ours, theirs)


def test_a_hello_has_a_version():
    data = Hello(LESSER, 0x8010).pack()
    assert Hello.unpack(data) == Hello(LESSER, 0x8010)
    assert [Hello.unpack(bad) for bad in (b"", data[:-1], data.replace(b"y\1", b"y\2"))] == [
        None
    ] * 3
