"""Values that need no device: spellings, limits, and the packed formats."""

import pickle
from dataclasses import replace
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibpy
from ibpy import Endpoint, Gid, Path, QPType, RemoteRegion
from ibpy._text import printable
from ibpy.verbs._identifiers import format_guid, parse_guid, parse_pkey

GID = bytes.fromhex("fe800000000000000002c90300000041")

# Format version 1. These bytes must unpack to these values in every later release.
ENDPOINT_V1 = "4501fe800000000000000002c90300000041000e0000012300abcdef0800801000000b1b0410"
ENDPOINT = Endpoint(
    gid=GID, lid=14, qp_num=0x123, psn=0xABCDEF, mtu=2048, pkey=0x8010, qkey=0xB1B,
    qp_type=QPType.UD, max_rd_atomic=16,
)  # fmt: skip
REMOTE_V1 = "520100007f00000010000000000000002000000001ff"
REMOTE = RemoteRegion(0x7F0000001000, 8192, 0x1FF)


@pytest.mark.parametrize(
    "spelling",
    [
        "fe80::2:c903:0:41", " FE80:0000:0000:0000:0002:C903:0000:0041\r\n", "[fe80::2:c903:0:41]",
        "0xfe800000000000000002c90300000041", "0xfe80000000000000:0x0002c90300000041",
        GID.hex(":"), "fe80::2:c903:0:41%ib0", bytearray(GID), ip_address(GID),
    ],
)  # fmt: skip
def test_gid_spellings(spelling):
    assert (Gid(spelling), str(Gid(spelling))) == (GID, "fe80::2:c903:0:41")


def test_an_ipv4_address_is_its_mapped_gid():
    gid = Gid("192.0.2.1")
    assert gid == Gid("::ffff:192.0.2.1") == Gid("0000:0000:0000:0000:0000:ffff:c000:0201")
    assert (gid.ip, pickle.loads(pickle.dumps(gid))) == (ip_address("192.0.2.1"), gid)


@pytest.mark.parametrize(
    "spelling",
    ["0x0002c90300000041", "0X2C90300000041", "0002:c903:0000:0041", "2:c903:0:41",
     "0002c90300000041", "00:02:c9:03:00:00:00:41", "00-02-C9-03-00-00-00-41", 0x2C90300000041],
)  # fmt: skip
def test_guid_spellings(spelling):
    assert format_guid(parse_guid(spelling)) == "0002:c903:0000:0041"


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (parse_pkey, ["0xffff", "FFFF", " 65535 ", 0xFFFF], 0xFFFF),
        (parse_pkey, ["0x8010", "32784", "8010"], 0x8010),
        (parse_pkey, ["0x20", "32", "0020"], 0x20),
    ],
)
def test_number_spellings(parse, spellings, value):
    assert {parse(spelling) for spelling in spellings} == {value}


@pytest.mark.parametrize(
    ("parse", "bad"),
    [
        (Gid, ["", "fe80::g", "192.0.2", b"short", 5, None, "f" * 10_000]),
        (parse_guid, ["", "41", "0x" + "f" * 17, -1]),
        (parse_pkey, ["", "0x8000", 0, "0x10000", "pkey"]),
    ],
)
def test_bad_spellings_get_one_short_line(parse, bad):
    for spelling in bad:
        with pytest.raises(ibpy.InvalidArgument) as raised:
            parse(spelling)
        assert len(str(raised.value)) < 200


def test_control_characters_are_shown_not_obeyed():
    assert printable("naïve\x1b[2J\n\u202e") == "naïve\\x1b[2J\\n\\u202e"


@pytest.mark.parametrize(
    "change",
    [{"sl": 16}, {"mtu": 1500}, {"rate_gbps": 7}, {"flow_label": 1 << 20}, {"sl_source": "guess"}],
)
def test_a_path_names_the_field_that_is_out_of_range(change):
    with pytest.raises(ibpy.InvalidArgument, match=next(iter(change))):
        replace(Path(dgid=GID), **change)


@pytest.mark.parametrize(("value", "packed"), [(ENDPOINT, ENDPOINT_V1), (REMOTE, REMOTE_V1)])
def test_packed_values_of_version_1_keep_opening(value, packed):
    data, kind = bytes.fromhex(packed), type(value)
    assert (kind.unpack(data), value.pack(), len(data)) == (value, data, kind.PACKED_SIZE)
    assert kind.unpack(memoryview(bytearray(data))) == pickle.loads(pickle.dumps(value))
    for bad, message in (
        (b"", "not a packed"), (b"?" + data[1:], "not a packed"), (data[:-1], "bytes, not"),
        (data + b"\0", "bytes, not"), (data[:1] + b"\x02" + data[2:], "version 2.*upgrade"),
    ):  # fmt: skip
        with pytest.raises(ibpy.InvalidArgument, match=message):
            kind.unpack(bad)


def test_a_remote_region_is_a_value():
    same = RemoteRegion(address=REMOTE.address, rkey=0x1FF, length=8192)
    others = [REMOTE[1:], REMOTE[:-1], RemoteRegion(REMOTE.address, 8192, 0x200)]
    assert len({REMOTE, same, REMOTE[:], *others}) == 4
    assert (same.address, same.length, same.rkey) != REMOTE
    assert RemoteRegion.unpack(REMOTE[8:24].pack()) == RemoteRegion(REMOTE.address + 8, 16, 0x1FF)
    with pytest.raises(AttributeError):
        same.length = 1 << 30


@pytest.mark.parametrize(
    ("fields", "name"),
    [((-1, 8, 1), "address"), ((2**64 - 8, 9, 1), "length"), ((0, 8, 2**32), "rkey")],
)
def test_a_remote_region_names_the_field_that_is_out_of_range(fields, name):
    with pytest.raises(ibpy.InvalidArgument, match=name):
        RemoteRegion(*fields)


@given(st.sampled_from([ENDPOINT, REMOTE]), st.integers(0, 21), st.binary(min_size=1, max_size=16))
def test_damaged_bytes_unpack_faithfully_or_not_at_all(value, place, noise):
    data = bytearray(value.pack())
    data[place : place + len(noise)] = noise
    try:
        unpacked = type(value).unpack(data)
    except ibpy.InvalidArgument:
        return
    assert unpacked.pack() == data


def test_a_completion_error_crosses_to_another_process(ud_pair):
    ud_pair.a.qp.post_send(b"x", to=ud_pair.b.endpoint)
    error = ibpy.CompletionError("it failed", ud_pair.a.send_cq.wait(timeout=60))
    assert repr(pickle.loads(pickle.dumps(error))) == repr(error)
