import pytest

from ibpy.ipoib._wire.ip import OFFLOAD_HEADER_SIZE, Outgoing, too_big, unreachable
from tests.ipoib import twin


def outgoing(version, **patches):
    """A long UDP packet, with the bytes at the offsets `at_N` replaced."""
    wire = bytearray(twin.Packet(version, twin.UDP, payload=bytes(3000)).on_wire())
    wire[16 if version == 4 else 24] = 10
    for name, data in patches.items():
        offset = int(name.removeprefix("at_"))
        wire[offset : offset + len(data)] = data
    return Outgoing(bytes(OFFLOAD_HEADER_SIZE) + wire, len(wire))


def test_ipv4_is_told_that_fragmentation_is_needed():
    packet = outgoing(4)
    error = too_big(packet, 2044)
    assert (len(error), error[20:22], error[24:28]) == (576, b"\3\4", (2044).to_bytes(4))
    assert error[12:20] == packet.destination.packed + packet.source.packed
    assert error[28:] == packet.ip[:548]
    assert twin.checksum(error[:20]) == twin.checksum(error[20:]) == 0


def test_ipv6_is_told_that_the_packet_is_too_big_even_for_multicast():
    error = too_big(outgoing(6, at_24=b"\xff"), 2044)
    assert (len(error), error[40:42], error[44:48]) == (1280, b"\2\0", (2044).to_bytes(4))
    assert error[8] != 0xFF
    assert twin.checksum(error[8:] + (1240).to_bytes(2) + b"\0\x3a") == 0


@pytest.mark.parametrize(
    "packet",
    [
        outgoing(4, at_16=b"\xe0"),
        outgoing(4, at_16=b"\xff" * 4),
        outgoing(4, at_12=bytes(4)),
        outgoing(4, at_6=b"\0\x10"),
        outgoing(4, at_9=b"\1", at_20=b"\3"),
        outgoing(6, at_6=b"\x3a", at_40=b"\1"),
        outgoing(6, at_8=bytes(16)),
    ],
    ids=["group", "broadcast", "nobody", "later fragment", "error", "error6", "nobody6"],
)
def test_some_packets_are_never_answered(packet):
    assert too_big(packet, 2044) is unreachable(packet) is None
