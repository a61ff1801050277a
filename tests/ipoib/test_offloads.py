import random
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ibpy.ipoib import _packet
from tests.ipoib import twin
from tests.ipoib.twin import OFFLOAD, TCP, UDP, Packet

BOTH = _packet.COALESCE_TCP | _packet.COALESCE_UDP
KINDS = {0: [], _packet.COALESCE_TCP: [TCP], BOTH: [TCP, UDP]}


def payloads(longest):
    noise = st.builds(
        lambda size, seed: random.Random(seed).randbytes(size),
        st.integers(1, longest),
        st.integers(),
    )
    return noise | st.integers(1, longest).map(lambda size: b"\xff" * size)


def words(most):
    return st.integers(0, most).flatmap(lambda n: st.binary(min_size=4 * n, max_size=4 * n))


FIELDS = {
    "version": st.sampled_from([4, 6]),
    "protocol": st.sampled_from([TCP, UDP]),
    "host": st.integers(1, 2),
    "port": st.integers(1, 2),
    "traffic_class": st.integers(0, 255),
    "hop_limit": st.integers(1, 255),
    "id": st.integers(0, 0xFFFF) | st.just(0xFFFE),
    "dont_fragment": st.booleans(),
    "ip_options": st.just(b"") | st.just(b"") | words(10),
    "sequence": st.integers(0, 2**32 - 1) | st.just(2**32 - 9),
    "acknowledged": st.integers(0, 2**32 - 1),
    "flags": st.sampled_from([twin.ACK, twin.ACK | twin.PSH, twin.ACK | twin.FIN])
    | st.integers(0, 255),
    "window": st.integers(0, 0xFFFF),
    "tcp_options": words(10),
    "payload": payloads(300),
}
PACKETS = st.builds(Packet, **FIELDS)


@st.composite
def traffic(draw):
    """Runs of a few flows, shuffled together, with a packet changed or lost here and there."""
    flows = [
        twin.segment(draw(PACKETS), draw(st.integers(20, 80)))
        for _ in range(draw(st.integers(1, 3)))
    ]
    turns = draw(st.permutations([n for n, flow in enumerate(flows) for _ in flow]))
    packets = [flows[n].pop(0) for n in turns]
    for index in draw(st.sets(st.integers(0, len(packets) - 1), max_size=3)):
        name = draw(st.sampled_from(sorted(FIELDS)))
        packets[index] = replace(packets[index], **{name: draw(FIELDS[name])})
    lost = draw(st.sets(st.integers(0, len(packets) - 1), max_size=1))
    return [packet for index, packet in enumerate(packets) if index not in lost]


def coalesce(packets, kinds=BOTH):
    return _packet.coalesce(
        tuple(p if isinstance(p, bytes) else p.on_wire() for p in packets), kinds
    )


@given(st.binary(max_size=200) | payloads(65535))
@example(bytes.fromhex("0001f203f4f5f6f7"))  # RFC 1071
def test_checksum(data):
    assert _packet.checksum(data) == twin.checksum(data)


@given(PACKETS)
def test_a_single_packet_gets_its_checksum(packet):
    assert _packet.segment(packet.for_tun()) == [packet.on_wire()]


@given(PACKETS, st.integers(1, 400))
def test_segments_are_the_twins(packet, size):
    expected = [piece.on_wire() for piece in twin.segment(packet, size)]
    assert _packet.segment(packet.for_tun(size)) == expected


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize("protocol", [TCP, UDP])
def test_the_largest_packet_is_cut_and_joined_again(version, protocol):
    empty = Packet(version=version, protocol=protocol)
    packet = replace(empty, payload=random.Random(0).randbytes(65535 - len(empty.on_wire())))
    segments = _packet.segment(packet.for_tun(1992))
    assert segments == [piece.on_wire() for piece in twin.segment(packet, 1992)]
    assert coalesce(segments) == [packet.for_tun(1992)]


def test_a_udp_checksum_of_zero_is_sent_as_all_ones():
    packet = Packet(protocol=UDP, payload=bytes(2))
    packet = replace(packet, payload=packet.on_wire()[26:28])
    assert _packet.segment(packet.for_tun())[0][26:28] == b"\xff\xff"


def test_the_length_of_the_headers_is_not_taken_on_trust():
    packet = Packet(payload=bytes(100))
    read = packet.for_tun(30)
    assert _packet.segment(read[:2] + b"\xff\xff" + read[4:]) == _packet.segment(read) != []


@given(traffic(), st.sampled_from(list(KINDS)))
def test_coalescing_is_the_twins(packets, kinds):
    assert coalesce(packets, kinds) == twin.coalesce(packets, KINDS[kinds])


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize(
    "change",
    [
        {"traffic_class": 3},
        {"hop_limit": 9},
        {"sequence": 11},
        {"acknowledged": 1},
        {"window": 1},
        {"tcp_options": b"\1\1\1\0"},
        {"flags": twin.ACK | twin.ECE},
        {"flags": twin.ACK | twin.RST},
        {"port": 2},
        {"host": 2},
        {"payload": bytes(11)},
        {"payload": b""},
    ],
    ids=str,
)
def test_any_difference_ends_a_run(version, change):
    first, second = twin.segment(Packet(version, tcp_options=b"\1" * 4, payload=bytes(20)), 10)
    assert len(coalesce([first, second])) == 1
    assert len(coalesce([first, replace(second, **change)])) == 2


@pytest.mark.parametrize(("size", "count", "runs"), [(10, 130, [64, 64, 2]), (4000, 20, [16, 4])])
def test_a_run_stays_within_64_packets_and_65535_bytes(size, count, runs):
    packets = twin.segment(Packet(payload=bytes(size * count)), size)
    assert [len(_packet.segment(write)) for write in coalesce(packets)] == runs


def test_nothing_overtakes_a_fragment():
    first, second = twin.segment(Packet(protocol=UDP, payload=bytes(20)), 10)
    header = bytearray(first.on_wire()[:20])
    header[6], header[10:12] = 0x20, bytes(2)
    header[10:12] = twin.checksum(header).to_bytes(2)
    fragment = bytes(header) + bytes(18)
    writes = coalesce([first, fragment, second])
    assert [w[OFFLOAD.size :] for w in writes] == [first.on_wire(), fragment, second.on_wire()]
    assert writes[1][0] == 0  # the kernel is not told that it was checked


@given(PACKETS, st.data())
def test_damage_is_never_passed_off_as_checked(packet, data):
    wire = bytearray(packet.on_wire())
    covered = 8 if packet.version == 6 else 0  # no checksum covers the start of an IPv6 header
    wire[data.draw(st.integers(covered, len(wire) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert [write for write in coalesce([bytes(wire)]) if write[0]] == []


@given(PACKETS, st.data())
def test_a_truncated_packet_is_dropped_and_padding_is_removed(packet, data):
    wire = packet.on_wire()
    assert coalesce([wire[: data.draw(st.integers(0, len(wire) - 1))]]) == []
    assert coalesce([wire + b"pad"]) == coalesce([wire])


@given(PACKETS, st.binary(min_size=10, max_size=10), st.integers(0, 400), st.integers(0, 9))
def test_no_offload_header_makes_more_payload_than_there_is(packet, noise, length, where):
    read = packet.for_tun(50)
    read = (read[:where] + noise[where : where + 2] + read[where + 2 :])[:length]
    assert all(len(piece) <= len(read) - OFFLOAD.size for piece in _packet.segment(read))
