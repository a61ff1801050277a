"""Wireshark's InfiniBand dissector reads our RMPP packets."""

import shutil
import struct
import subprocess

import pytest

from ibpy.mad._rmpp import ACK
from ibpy.sa import PathRecord
from tests.mad.test_rmpp import transfer
from tests.mad.wired import Bench

pytestmark = pytest.mark.skipif(not shutil.which("tshark"), reason="tshark is not installed")

FIELDS = "rmpptype", "rmppflags", "rmppstatus", "segmentnumber", "payloadlength", "newwindowlast"
RAW_IP, ROCE_PORT, UD_SEND = 101, 4791, 0x64


def frame(lid, mad):
    """A MAD as RoCE v2 carries it to QP 1, from a host whose address ends in `lid`."""
    transport = struct.pack(">BxHIIII", UD_SEND, 0xFFFF, 1, 0, 0x80010000, 1) + mad + bytes(4)
    udp = struct.pack(">HHHH", 49152, ROCE_PORT, 8 + len(transport), 0) + transport
    source, destination = (bytes([192, 0, 2, host]) for host in (lid, 3 - lid))
    return struct.pack(">BxH4xBB2x", 0x45, 20 + len(udp), 64, 17) + source + destination + udp


def dissect(folder, log, *fields):
    frames = [frame(source.lid, packet) for source, packet in log]
    capture = folder / "rmpp.pcap"
    capture.write_bytes(
        struct.pack("<IHHQII", 0xA1B2C3D4, 2, 4, 0, 65535, RAW_IP)
        + b"".join(struct.pack("<QII", 0, len(f), len(f)) + f for f in frames)
    )
    options = [word for field in fields for word in ("-e", field)]
    command = ["tshark", "-n", "-r", capture, "-T", "fields", *options]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [line.split("\t") for line in output.splitlines()]


def test_segments_acks_stop_and_abort_are_dissected_without_complaint(tmp_path):
    payload = b"".join(PathRecord(dlid=100 + n).pack() for n in range(10))
    whole = transfer(payload)[2].log[1:]
    stop, abort = (
        next(entry for entry in transfer(payload, client=client)[2].log if entry[1][25] > ACK)
        for client in (Bench(size=256), Bench(seconds=1e-4))
    )
    rows = dissect(
        tmp_path,
        [*whole, stop, abort],
        *(f"infiniband.rmpp.{field}" for field in FIELDS),
        *("infiniband.pathrecord.dlid", "_ws.expert", "_ws.malformed"),
    )
    assert [row[-2:] for row in rows] == [["", ""]] * 8
    numbers = [[int(cell, 0) if cell else None for cell in row[:6]] for row in rows]
    # tshark counts the lowest bit of the response time among the flags.
    assert [[type, flags & 7, *rest] for type, flags, *rest in numbers] == [
        [1, 3, 0, 1, 720, None],
        [2, 1, 0, 1, None, 65],
        [1, 1, 0, 2, 0, None],
        [1, 1, 0, 3, 0, None],
        [1, 5, 0, 4, 60, None],
        [2, 1, 0, 4, None, 65],
        [3, 1, 1, None, None, None],
        [4, 1, 118, None, None, None],
    ]
    assert int(rows[0][6], 0) == 100
