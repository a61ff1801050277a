"""The DHCP client's messages and states, with no link and no clock."""

import math
from ipaddress import IPv4Address, IPv4Interface
from itertools import pairwise
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibpy.ipoib._dhcp.client import Bound, Client, Lost, Send, State
from ibpy.ipoib._dhcp.messages import MessageType, Reply, client_identifier
from ibpy.ipoib._errors import Drop
from ibpy.ipoib._wire.frames import BadFrame
from ibpy.ipoib._wire.ip import Udp
from tests.ipoib.dhcp import ACK, NAK, OFFER, OFFERED, SERVER, ip, reply

CLIENT_ID = client_identifier(0x0002C90300317B11, "ib9")
OTHER = "203.0.113.2"


def lease(**options):
    return Reply.unpack(reply(**options)).lease


def routes(**options):
    return [(str(to), via and str(via)) for to, via in lease(**options).routes]


class Exchange:
    """A client, a clock, and what the client has sent and when."""

    def __init__(self):
        self.client, self.now, self.sent = Client(CLIENT_ID, Random(0)), 0.0, []
        self.note(self.client.link_up(now=0))

    @property
    def last(self):
        return self.sent[-1][1]

    def note(self, actions):
        self.sent += [(self.now, action) for action in actions if isinstance(action, Send)]
        return [action for action in actions if not isinstance(action, Send)]

    def answer(self, kind, **options):
        message = Reply.unpack(reply(kind, **{"xid": self.last.request.xid} | options))
        return self.note(self.client.receive(message, now=self.now))

    def run_until(self, end):
        actions = []
        while self.now < end:
            self.now += 0.5
            actions += self.note(self.client.expire(now=self.now))
        return actions

    def bind(self, **options):
        self.answer(OFFER)
        assert self.answer(ACK, **options) == [Bound(lease(**options))]
        return self


def test_requests_have_the_form_of_rfc_4390():
    exchange = Exchange().bind()
    exchange.run_until(500)
    exchange.note(exchange.client.release())
    discover, request, renewal, release = (send.request.pack() for _, send in exchange.sent)
    identifier = bytes.fromhex("3d11 ff") + CLIENT_ID[1:5] + bytes.fromhex("0003 0020 0002c9030031")
    for kind, data in (1, discover), (3, request), (3, renewal), (7, release):
        assert (data[:3], data[28:44], len(data)) == (bytes([1, 32, 0]), bytes(16), 300)
        assert data[240:243] == bytes([53, 1, kind])
        assert identifier in data
    assert discover[10:16] == request[10:16] == b"\x80\0" + bytes(4)
    assert renewal[10:16] == release[10:16] == b"\0\0" + ip(OFFERED)
    wanted, server = b"\x32\x04" + ip(OFFERED), b"\x36\x04" + ip(SERVER)
    found = [(wanted in data, server in data) for data in (discover, request, renewal, release)]
    assert found == [(False, False), (True, True), (False, False), (False, True)]
    assert [str(send.to) for _, send in exchange.sent] == ["255.255.255.255"] * 2 + [SERVER] * 2


def test_classless_routes_take_the_place_of_routers():
    routers = ip(SERVER) + ip(OTHER)
    classless = bytes([9, 10, 255]) + ip(OTHER) + bytes([32]) + ip("198.51.100.7") + bytes(4)
    assert routes() == []
    assert routes(routers=routers) == [("0.0.0.0/0", SERVER)]
    assert routes(routers=routers, classless_routes=classless) == [
        ("10.128.0.0/9", OTHER),
        ("198.51.100.7/32", None),
    ]


def test_an_option_may_be_split_and_go_on_in_the_file_field():
    rest = b"\0\0\x79\x03" + ip(OTHER)[1:] + b"\xff"
    found = routes(classless_routes=bytes([8, 10, 203]), overload=b"\x01", file=rest)
    assert found == [("10.0.0.0/8", OTHER)]


@pytest.mark.parametrize(
    ("seconds", "times"),
    [
        ({}, (500, 875, 1000)),
        ({"t1": 10, "t2": 20}, (10, 20, 1000)),
        ({"t1": 900}, (500, 875, 1000)),
        ({"t2": 2000}, (500, 875, 1000)),
        ({"duration": 2**31}, (2**30, 7 * 2**28, 2**31)),
        ({"duration": 2**32 - 1}, (math.inf,) * 3),
    ],
)
def test_the_times_of_a_lease(seconds, times):
    found = lease(**{name: value.to_bytes(4) for name, value in seconds.items()})
    assert (found.renew_after, found.rebind_after, found.duration) == times


def test_what_a_lease_may_leave_out():
    assert lease(mask=None, address="10.1.2.3").address == IPv4Interface("10.1.2.3/8")
    assert lease(mask=ip("255.255.255.255")).address == IPv4Interface(f"{OFFERED}/32")
    assert [lease(mtu=n.to_bytes(2)).mtu for n in (68, 576)] == [None, 576]


MANY_ROUTES = b"".join(b"\x79\x06\x08" + bytes([n]) + ip(SERVER) for n in range(1, 66))
UNUSABLE = "0.0.0.0", "127.0.0.1", "224.0.0.1", "255.255.255.255", "203.0.113.0", "203.0.113.255"
BAD_REPLIES = {
    "short": [reply()[:length] for length in (0, 100, 239, 241, len(reply()) - 2)],
    "not a reply": [b"\x01" + reply()[1:], reply(1), reply(99), reply().replace(b"Sc", b"XX")],
    "missing": [reply(**{name: None}) for name in ("type", "server", "duration")],
    "size": [reply(**{name: bytes(3)}) for name in ("type", "server", "mask", "mtu", "t1")],
    "address": [reply(address=address) for address in (*UNUSABLE, SERVER)],
    "mask": [reply(mask=ip(mask)) for mask in ("0.0.0.0", "255.0.255.0", "0.0.0.255")],
    "server": [reply(NAK, server=ip("224.0.0.1"))],
    "duration": [reply(duration=bytes(4))],
    "router": [reply(routers=value) for value in (b"\x01", ip("127.0.0.1"), ip(OFFERED))],
    "routes": [
        reply(classless_routes=b"\x21" + bytes(9)),
        reply(classless_routes=b"\x18\x0a"),
        reply(tail=MANY_ROUTES),
    ],
}


@pytest.mark.parametrize("fault", BAD_REPLIES)
def test_a_bad_reply_is_refused_in_silence(fault, caplog):
    for data in BAD_REPLIES[fault]:
        with pytest.raises(BadFrame, match="bad_dhcp"):
            Reply.unpack(data)
    assert not caplog.records


@given(st.integers(0, 35), st.integers(0, 7))
def test_any_flipped_bit_spoils_a_datagram(at, bit):
    udp = Udp(IPv4Address(SERVER), 67, IPv4Address(OFFERED), 68, b"8 bytes!")
    packet = bytearray(udp.pack())
    assert Udp.unpack(bytes(packet)) == udp
    assert Udp.unpack(bytes(packet[:at])) is None
    packet[at] ^= 1 << bit
    assert Udp.unpack(bytes(packet)) is None


def test_discovery_backs_off_and_never_gives_up():
    exchange = Exchange()
    exchange.run_until(1000)
    times = [when for when, _ in exchange.sent]
    for tries, (earlier, later) in enumerate(pairwise(times)):
        assert 0.75 <= (later - earlier) / min(2**tries, 64) <= 1.5
    assert times[-1] > 900


def test_without_answers_a_lease_is_renewed_then_rebound_then_lost():
    exchange = Exchange().bind()
    assert exchange.run_until(999.5) == []
    first = {str(send.to): when for when, send in reversed(exchange.sent[2:])}
    assert first == {SERVER: 500, "255.255.255.255": 875}
    assert exchange.run_until(1000) == [Lost(lease(), "it has expired")]
    exchange.run_until(1002)
    assert exchange.last.request.type is MessageType.DISCOVER


def test_a_renewed_lease_counts_from_the_request():
    exchange = Exchange().bind()
    exchange.run_until(500.5)
    assert exchange.answer(ACK) == [Bound(lease())]
    assert exchange.client.expires_at == 1500


def test_only_a_client_that_rebinds_listens_to_another_server():
    exchange = Exchange().bind()
    exchange.run_until(874)
    with pytest.raises(Drop):
        exchange.answer(NAK, server=ip(OTHER))
    exchange.run_until(875)
    assert exchange.answer(ACK, server=ip(OTHER)) == [Bound(lease(server=ip(OTHER)))]


def test_a_link_that_returns_checks_its_lease():
    exchange = Exchange().bind()
    exchange.note(exchange.client.link_up(now=0))
    assert (exchange.run_until(100), exchange.client.lease) == ([], lease())
    assert exchange.answer(NAK, server=ip(OTHER)) == [Lost(lease(), f"{OTHER} has refused it")]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ACK, {"xid": 1}),
        (ACK, {"client_id": b"\xffanother"}),
        (ACK, {"address": "203.0.113.51"}),
        (ACK, {"server": ip(OTHER)}),
        (NAK, {"server": ip(OTHER)}),
        (OFFER, {}),
    ],
)
def test_a_reply_that_was_not_asked_for_changes_nothing(kind, options):
    exchange = Exchange()
    exchange.answer(OFFER)
    with pytest.raises(Drop, match="unexpected_dhcp"):
        exchange.answer(kind, **options)
    assert exchange.answer(ACK, client_id=CLIENT_ID) == [Bound(lease())]


@pytest.mark.parametrize("kind", [ACK, NAK])
def test_a_client_that_has_made_no_request_takes_no_verdict(kind):
    for exchange, state in (Exchange(), State.SELECTING), (Exchange().bind(), State.BOUND):
        with pytest.raises(Drop):
            exchange.answer(kind)
        assert exchange.client.state is state


def test_a_server_that_offers_and_falls_silent_is_given_up():
    exchange = Exchange()
    exchange.answer(OFFER)
    exchange.run_until(30)
    assert [send.request.type for _, send in exchange.sent[:6]] == [1, 3, 3, 3, 3, 1]


def test_a_server_that_offers_and_refuses_causes_no_storm():
    exchange = Exchange()
    while exchange.now < 300:
        if exchange.client.state is State.SELECTING:
            exchange.answer(OFFER)
            exchange.answer(NAK)
        exchange.run_until(exchange.now + 0.5)
    assert 10 < len(exchange.sent) < 30
