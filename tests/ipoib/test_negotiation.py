from ipaddress import IPv4Address
from types import SimpleNamespace

import pytest

from ibpy import Gid
from ibpy.ipoib._settings import HostPort
from ibpy.ipoib._transport import negotiation
from ibpy.ipoib._transport.connection import Hello, supersedes
from ibpy.ipoib._transport.negotiation import Changed, Connect, Negotiator, SendOffer
from ibpy.ipoib._wire.addresses import LinkAddress
from ibpy.ipoib._wire.frames import Offer

LESSER, GREATER = (LinkAddress(qp_num, Gid("fe80::1")) for qp_num in (10, 20))
PEER = HostPort("192.0.2.1", 4755)


def offer(sender, asking):
    return Offer(sender, IPv4Address(PEER.host), PEER.port, asking)


def run(negotiator, start, end, connected=()):
    """The actions of each half second."""
    times = (step / 2 for step in range(2 * start, 2 * end))
    return [(now, action) for now in times for action in negotiator.expire(connected, now=now)]


@pytest.mark.parametrize(("ours", "theirs"), [(LESSER, GREATER), (GREATER, LESSER)])
def test_the_one_with_traffic_connects_and_only_once(ours, theirs):
    asker, asked = Negotiator(ours, []), Negotiator(theirs, [])
    assert asker.want(theirs, now=0) == [SendOffer(theirs, asking=True)]
    assert asked.receive(offer(ours, asking=True), now=0) == [SendOffer(ours, asking=False)]
    assert asked.want(ours, now=0) == []
    assert asker.receive(offer(theirs, asking=False), now=0) == [Connect(PEER, theirs)]
    assert asker.receive(offer(theirs, asking=False), now=0) == []


def test_when_both_ask_at_once_the_greater_address_connects():
    lesser, greater = Negotiator(LESSER, []), Negotiator(GREATER, [])
    lesser.want(GREATER, now=0)
    greater.want(LESSER, now=0)
    assert lesser.receive(offer(GREATER, True), now=0) == [SendOffer(GREATER, asking=False)]
    assert greater.receive(offer(LESSER, True), now=0) == [Connect(PEER, LESSER)]


def test_an_offer_that_was_not_asked_for_is_ignored():
    assert Negotiator(GREATER, []).receive(offer(LESSER, asking=False), now=0) == []


def test_a_silent_neighbour_gets_datagrams_and_is_asked_again_later():
    negotiator = Negotiator(GREATER, [])
    negotiator.want(LESSER, now=0)
    asked = [(now, SendOffer(LESSER, True)) for now in (0, 0.5, 1, 1.5)]
    assert run(negotiator, 0, 3) == [*asked, (2, Changed(LESSER))]
    assert (negotiator.want(LESSER, now=3), negotiator.is_connecting(LESSER)) == ([], False)
    assert run(negotiator, 3, 60) == [(2 + negotiation.BACKOFF_SECONDS, Changed(LESSER))]
    assert negotiator.want(LESSER, now=60) == [SendOffer(LESSER, True)]


def test_a_refusal_or_a_failed_connect_ends_the_wait_at_once():
    declined, failed = Negotiator(GREATER, []), Negotiator(GREATER, [])
    declined.want(LESSER, now=0)
    failed.want(LESSER, now=0)
    assert declined.receive(Offer.declining(LESSER), now=0) == [Changed(LESSER)]
    (connect,) = failed.receive(offer(LESSER, False), now=0)
    assert failed.finished(connect, None, now=0) == [Changed(LESSER)]


def test_a_named_peer_is_tried_until_it_is_connected_and_again_after_that():
    negotiator, connect = Negotiator(GREATER, [PEER]), Connect(PEER, None)
    assert run(negotiator, 0, 5) == [(0, connect)]
    negotiator.finished(connect, None, now=5)
    assert run(negotiator, 5, 10) == [(5.5, connect)]
    negotiator.finished(connect, LESSER, now=10)
    assert run(negotiator, 10, 20, connected={LESSER}) == []
    assert run(negotiator, 20, 30) == [(20, connect)]


def test_a_node_that_is_its_own_peer_stops_trying():
    negotiator = Negotiator(GREATER, [PEER])
    negotiator.finished(negotiator.expire((), now=0)[0], GREATER, now=0)
    assert run(negotiator, 0, 60) == []


@pytest.mark.parametrize("first", [LESSER, GREATER])
@pytest.mark.parametrize(("ours", "theirs"), [(LESSER, GREATER), (GREATER, LESSER)])
def test_of_two_that_cross_each_end_keeps_the_same_whichever_came_first(ours, theirs, first):
    old, new = (SimpleNamespace(active=mine) for mine in (first == ours, first != ours))
    assert supersedes(new, old, ours, theirs) == (first == LESSER)
    assert supersedes(old, old, ours, theirs)


def test_a_hello_has_a_version():
    data = Hello(LESSER, 0x8010).pack()
    assert Hello.unpack(data) == Hello(LESSER, 0x8010)
    assert [Hello.unpack(bad) for bad in (b"", data[:-1], data.replace(b"y\1", b"y\2"))] == [
        None
    ] * 3
