import ipaddress

import pytest

import ibpy
from ibpy.sa._destination import Destination, parse_destination

GID, GUID = ibpy.Gid("fe80::2:c903:0:41"), 0x0002C90300000041
SPELLINGS = {
    Destination(GID): [
        "fe80::2:c903:0:41",
        " FE80:0000:0000:0000:0002:C903:0000:0041\r\n",
        "fe80:0:0:0:2:c903:0:41",
        "[fe80::2:c903:0:41]",
        "0xfe800000000000000002c90300000041",
        bytes(GID),
        bytearray(GID),
        ipaddress.ip_address("fe80::2:c903:0:41"),
    ],
    # Sixteen hex digits, as in a GUID.
    Destination(ibpy.Gid("fe80::2:c903:100:1041")): ["fe80::2:c903:100:1041"],
    Destination(ibpy.Gid("192.0.2.1")): ["192.0.2.1", "::ffff:192.0.2.1"],
    Destination(guid=GUID): [
        GUID,
        "0x0002c90300000041",
        "0X2C90300000041",
        "0002c90300000041",
        "0002:c903:0000:0041",
        "2:c903:0:41",
        "00:02:c9:03:00:00:00:41",
    ],
    Destination(lid=14): [14, "14", "0xe", "0x000E", "lid 14", "LID:0xe"],
    Destination(name="node3"): ["node3", " node3\n"],
    Destination(name="MF0;leaf:MQM8700/U1"): ["MF0;leaf:MQM8700/U1"],
    Destination(name="beef01"): ["beef01"],
}


@pytest.mark.parametrize(
    ("spelling", "meaning"), [(s, meaning) for meaning in SPELLINGS for s in SPELLINGS[meaning]]
)
def test_the_usual_spellings(spelling, meaning):
    assert parse_destination(spelling) == meaning


@pytest.mark.parametrize(
    "value",
    [
        *("", " ", "0", "-1", "49152", "0xffff", "lid x", "fe80::g", "fe80:1", "0x", "192.0.2"),
        *("0x0000000000000000", "a\0b", "n" * 65, 0, -1, 0xC000, 2**64, True, 1.5, None, b"short"),
    ],
)
def test_anything_else_is_refused_in_one_line(value):
    with pytest.raises(ibpy.InvalidArgument) as refusal:
        parse_destination(value)
    assert "\n" not in str(refusal.value)
