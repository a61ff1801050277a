import struct
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Address, IPv6Address, ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibpy import Gid
from ibpy.ipoib._wire.addresses import LinkAddress, group_address, link_local, solicited_node
from ibpy.ipoib._wire.frames import (
    Arp,
    ArpOperation,
    BadFrame,
    Nd,
    NdFlags,
    NdType,
    Offer,
    parse_frame,
)
from ibpy.ipoib._wire.ip import icmpv6_packet

LINK = LinkAddress(0x48, Gid("fe80::2:c903:0:21"))
GROUP = group_address(IPv6Address("ff02::1"), 0xFFFF)
ONE, TWO = IPv6Address("2001:db8::1"), IPv6Address("2001:db8::2")
ARP = Arp(ArpOperation.REQUEST, LINK, IPv4Address("203.0.113.1"), LINK, IPv4Address("203.0.113.2"))
SOLICITATION = Nd(NdType.SOLICITATION, ONE, solicited_node(TWO), TWO, LINK)
ADVERTISEMENT = Nd(NdType.ADVERTISEMENT, TWO, ONE, TWO, LINK, NdFlags.SOLICITED)
OFFER = Offer(LINK, IPv4Address("192.0.2.1"), 4755)
MESSAGES = [ARP, SOLICITATION, ADVERTISEMENT, OFFER]


def captured_frames(path):
    data, start = path.read_bytes(), 24
    while start < len(data):
        (length,) = struct.unpack_from("!I", data, start + 8)
        yield data[start + 16 + 40 : start + 16 + length]
        start += 16 + length


def patched(frame, offset, data):
    return frame[:offset] + data + frame[offset + len(data) :]


def solicitation_with(options):
    message = bytes([135, 0]) + bytes(6) + TWO.packed + options
    return b"\x86\xdd\0\0" + icmpv6_packet(ONE, TWO, message)


def test_real_arp_packets_are_parsed_and_rebuilt_byte_for_byte(shared_file):
    frames = [
        f for f in captured_frames(shared_file("captures/ipoib.pcap")) if f[:2] == b"\x08\x06"
    ]
    arps = [parse_frame(frame) for frame in frames]
    assert [arp.frame() for arp in arps] == frames
    assert [
        (a.operation.name, str(a.sender_ip), str(a.sender), a.sender.flags) for a in arps
    ] == 2 * [
        ("REQUEST", "192.168.56.10", "0x00004f@fe80::10:e000:14a:d211", 0x80),
        ("REPLY", "192.168.56.24", "0x000550@fe80::10:e000:664a:b451", 0x80),
    ]


@pytest.mark.parametrize(
    ("ip", "pkey", "mgid"),
    [
        ("255.255.255.255", 0xFFFF, "ff12:401b:ffff::ffff:ffff"),
        ("255.255.255.255", 0x0001, "ff12:401b:8001::ffff:ffff"),
        ("224.0.0.251", 0xFFFF, "ff12:401b:ffff::fb"),
        ("239.1.2.3", 0xFFFF, "ff12:401b:ffff::f01:203"),
        ("ff02::1:ff4a:b451", 0xFFFF, "ff12:601b:ffff::1:ff4a:b451"),
        ("ff05::1:3", 0xFFFF, "ff12:601b:ffff::1:3"),
    ],
)
def test_groups_are_those_of_rfc_4391(ip, pkey, mgid):
    assert group_address(ip_address(ip), pkey).pack() == b"\0\xff\xff\xff" + Gid(mgid)


def test_the_link_local_address_comes_from_the_guid():
    assert str(link_local(0x0010E000664AB451)) == "fe80::210:e000:664a:b451/64"


def test_flags_do_not_tell_link_addresses_apart():
    assert {LinkAddress.unpack(b"\x80" + LINK.pack()[1:])} == {LINK}


def test_the_address_option_is_24_bytes_with_the_padding_first():
    assert SOLICITATION.frame()[-24:] == b"\x01\x03\0\0" + b"\0\0\0\x48" + LINK.gid


def test_unknown_options_and_the_reserved_field_are_ignored():
    frame = solicitation_with(b"\x0e\x01nonce!" + b"\x01\x03\0\0" + LINK.pack())
    assert parse_frame(patched(frame, 2, b"\xff\xff")).link == LINK


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_message_survives_the_wire_but_not_truncation(message):
    frame = message.frame()
    assert parse_frame(frame) == message
    for length in range(len(frame)):
        with pytest.raises(BadFrame):
            parse_frame(frame[:length])


BAD_FRAMES = {
    "runt": [b"\x08"],
    "unknown_type": [b"\x80\x35\0\0" + bytes(56), patched(OFFER.frame(), 8, b"\x02")],
    "bad_arp": [
        patched(ARP.frame(), 4, b"\0\x01"),  # Ethernet
        patched(ARP.frame(), 8, b"\x06"),
        patched(ARP.frame(), 10, b"\0\x03"),
        replace(ARP, sender=GROUP).frame(),
        replace(ARP, sender=replace(LINK, qp_num=1)).frame(),
        replace(ARP, sender_ip=IPv4Address("224.0.0.1")).frame(),
    ],
    "bad_checksum": [patched(SOLICITATION.frame(), 60, b"\x55")],
    "bad_nd": [
        patched(SOLICITATION.frame(), 11, b"\xfe"),  # it has crossed a router
        replace(SOLICITATION, target=IPv6Address("ff02::1")).frame(),
        replace(SOLICITATION, source=IPv6Address("::")).frame(),
        replace(SOLICITATION, link=GROUP).frame(),
        replace(ADVERTISEMENT, destination=IPv6Address("ff02::1")).frame(),
        solicitation_with(b"\x01\x00" + bytes(6)),
        solicitation_with(b"\x01\x01" + bytes(6)),  # an Ethernet address
        solicitation_with(b"\x01\x03" + bytes(6)),
    ],
    "bad_offer": [replace(OFFER, sender=GROUP).frame()],
}


@pytest.mark.parametrize("reason", BAD_FRAMES)
def test_a_bad_frame_names_its_reason(reason):
    for frame in BAD_FRAMES[reason]:
        with pytest.raises(BadFrame, match=reason):
            parse_frame(frame)


@given(st.sampled_from(MESSAGES), st.integers(0, 90), st.binary(max_size=8), st.binary(max_size=60))
def test_damage_raises_only_bad_frame_and_what_parses_can_be_rebuilt(message, at, noise, options):
    for frame in (patched(message.frame(), at, noise), solicitation_with(options)):
        parsed = None
        with suppress(BadFrame):
            parsed = parse_frame(frame)
        assert parsed is None or parse_frame(parsed.frame()) == parsed
