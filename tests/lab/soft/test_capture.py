"""tshark is the judge."""

import subprocess

import pytest

import ibpy
from tests.lab.soft.support import PATIENCE, End, need, open_ends

# RoCE sends none, which tshark frowns on over IPv6.
ZERO_UDP_CHECKSUM = "Illegal checksum value (0)"


def decode(file, *fields):
    """One list of the fields that are present for each packet. None may be malformed."""
    command = [need("tshark"), "-n", "-r", file, "-o", "ip.check_checksum:TRUE", "-T", "fields"]
    for field in "_ws.expert.message", *fields:
        command += ["-e", field]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    lines = [line.removeprefix(ZERO_UDP_CHECKSUM) for line in lines]
    assert [line for line in lines if not line.startswith("\t")] == []
    return [line.split() for line in lines]


def finish(end):
    end.sends.wait(1, PATIENCE)


def test_rc_over_roce(fabric, rc, tmp_path):
    a, b = rc
    b.expect()
    a.send(0)
    with fabric.capture(file := tmp_path / "a b.pcap"):
        for post in (
            lambda: a.qp.post_send(b"odd", immediate=0x01020304),
            lambda: a.qp.post_write(a.memory[:2500], b.memory.remote[:2500]),
            lambda: a.qp.post_read(a.memory[:2500], b.memory.remote[:2500]),
            lambda: a.qp.post_compare_swap(a.memory[:8], b.memory.remote[:8], 5, 6),
        ):
            post()
            finish(a)
    a.send(0)

    fields = "bth.opcode", "reth.dmalen", "atomiceth.cmpdt", "atomiceth.swapdt", "aeth.syndrome"
    packets = decode(file, "ip.src", *(f"infiniband.{field}" for field in fields))
    there, back, ack = "192.0.2.1", "192.0.2.2", "31"
    assert packets == [
        [there, "5"],
        [back, "17", ack],
        [there, "6", "2500"],
        [there, "7"],
        [there, "8"],
        [back, "17", ack],
        [there, "12", "2500"],
        [back, "13", ack],
        [back, "14"],
        [back, "15", ack],
        [there, "19", "5", "6"],
        [back, "18", ack],
    ]


def test_ud_over_ipv6(fabric, tmp_path):
    with ibpy.open("soft0", gid_index=0) as device, fabric.capture(file := tmp_path / "ud.pcap"):
        end = End(device, "UD", qkey=0xB1B)
        end.send(1, to=end.qp.endpoint)
        wanted = [str(end.qp.endpoint.gid), 100, end.qp.qp_num, 0xB1B]
    fields = "infiniband.bth.opcode", "infiniband.bth.destqp", "infiniband.deth.q_key"
    ((address, *numbers),) = decode(file, "ipv6.dst", *fields)
    assert [address, *(int(number, 0) for number in numbers)] == wanted


def test_infiniband_with_and_without_a_grh(subnet, tmp_path):
    with open_ends("UD", pkey=0x8010, sl=3) as (a, _), subnet.capture(file := tmp_path / "ib.pcap"):
        a.send(1)
        group = a.pd.create_ah(ibpy.Path(dgid="ff12:401b:8010::1", dlid=0xC001, pkey=0x8010))
        a.send(2, to=group.to(0xFFFFFF, 0xB1B))
    fields = "lrh.slid", "lrh.dlid", "lrh.sl", "bth.p_key", "grh.dgid"
    assert decode(file, *(f"infiniband.{field}" for field in fields)) == [
        ["12", "13", "3", str(0x8010)],
        ["12", str(0xC001), "0", str(0x8010), "ff12:401b:8010::1"],
    ]


def test_a_capture_needs_a_file_that_can_be_written(fabric, tmp_path):
    with pytest.raises(FileNotFoundError), fabric.capture(tmp_path / "missing" / "a.pcap"):
        pass
    with pytest.raises(ibpy.InvalidArgument, match="regular file"), fabric.capture(tmp_path):
        pass
