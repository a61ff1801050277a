"""Segmenting and coalescing, done slowly and obviously: the judge of native/packet.

Packets are described by their fields, and bytes are made from those from scratch.
"""

import struct
from dataclasses import dataclass, replace

TCP, UDP = 6, 17
FIN, SYN, RST, PSH, ACK, URG, ECE, CWR = (1 << bit for bit in range(8))
OFFLOAD = struct.Struct("=BBHHHH")
NEEDS_CHECKSUM, CHECKSUM_VALID = 1, 2


def ones_complement_sum(data):
    total = sum(int.from_bytes(data[i : i + 2].ljust(2, b"\0")) for i in range(0, len(data), 2))
    while total > 0xFFFF:
        total = (total & 0xFFFF) + (total >> 16)
    return total


def checksum(data):
    return 0xFFFF - ones_complement_sum(data)


@dataclass(frozen=True)
class Packet:
    version: int = 4
    protocol: int = TCP
    host: int = 1
    port: int = 1000
    traffic_class: int = 0
    hop_limit: int = 64
    id: int = 0
    dont_fragment: bool = True
    ip_options: bytes = b""
    sequence: int = 0
    acknowledged: int = 0
    flags: int = ACK
    window: int = 512
    tcp_options: bytes = b""
    payload: bytes = b""

    @property
    def addresses(self):
        size = 4 if self.version == 4 else 16
        return bytes([self.host]) * size + b"\xfe" * size

    @property
    def flow(self):
        return self.version, self.protocol, self.host, self.port

    @property
    def checksum_offset(self):
        return 16 if self.protocol == TCP else 6

    def ip_header(self, length):
        if self.version == 6:
            first = 6 << 28 | self.traffic_class << 20
            return (
                struct.pack("!IHBB", first, length, self.protocol, self.hop_limit) + self.addresses
            )
        size = 20 + len(self.ip_options)
        start = struct.pack(
            "!BBHHHBB",
            *(0x40 + size // 4, self.traffic_class, size + length, self.id),
            *(self.dont_fragment << 14, self.hop_limit, self.protocol),
        )
        rest = self.addresses + self.ip_options
        return start + checksum(start + rest).to_bytes(2) + rest

    def transport(self, check):
        if self.protocol == UDP:
            return struct.pack("!4H", self.port, 80, 8 + len(self.payload), check) + self.payload
        header = struct.pack(
            "!HHIIBBHHH",
            *(self.port, 80, self.sequence, self.acknowledged),
            *((5 + len(self.tcp_options) // 4) << 4, self.flags, self.window, check, 0),
        )
        return header + self.tcp_options + self.payload

    def pseudo_header(self):
        return self.addresses + struct.pack("!II", len(self.transport(0)), self.protocol)

    def on_wire(self):
        check = checksum(self.pseudo_header() + self.transport(0))
        transport = self.transport(check or (0xFFFF if self.protocol == UDP else 0))
        return self.ip_header(len(transport)) + transport

    def for_tun(self, segment_size=0):
        """With the offload header, and with the checksum left for the other side to finish."""
        transport = self.transport(ones_complement_sum(self.pseudo_header()))
        ip = self.ip_header(len(transport))
        kind = 0 if not segment_size else 5 if self.protocol == UDP else {4: 1, 6: 4}[self.version]
        headers = len(ip + transport) - len(self.payload)
        offload = NEEDS_CHECKSUM, kind, headers, segment_size, len(ip), self.checksum_offset
        return OFFLOAD.pack(*offload) + ip + transport


def segment(packet, size):
    pieces = []
    for number, start in enumerate(range(0, len(packet.payload), size)):
        flags = packet.flags
        if start > 0:
            flags &= ~CWR
        if start + size < len(packet.payload):
            flags &= ~(FIN | PSH)
        pieces.append(
            replace(
                packet,
                id=(packet.id + number) % 2**16,
                sequence=(packet.sequence + start) % 2**32,
                flags=flags,
                payload=packet.payload[start : start + size],
            )
        )
    return pieces


def join(run):
    return replace(run[0], flags=run[-1].flags, payload=b"".join(p.payload for p in run))


def is_run(packets, protocols):
    """Packets may be joined if they are ordinary, and cutting them up again gives them back."""
    first, whole = packets[0], join(packets)
    unusual = first.protocol == TCP and any(p.flags & (SYN | RST | URG | CWR) for p in packets)
    if unusual or first.protocol not in protocols or (first.version == 4 and first.ip_options):
        return False
    headers = len(first.on_wire()) - len(first.payload)
    if not first.payload or len(packets) > 64 or headers + len(whole.payload) > 65535:
        return False
    again = segment(whole, len(first.payload))
    return [p.on_wire() for p in again] == [p.on_wire() for p in packets]


def coalesce(packets, protocols):
    """What is written to TUN."""
    runs, latest = [], {}
    for packet in packets:
        run = latest.get(packet.flow)
        if run and is_run([*run, packet], protocols):
            run.append(packet)
        else:
            runs.append([packet])
            latest[packet.flow] = runs[-1]
    return [
        join(run).for_tun(len(run[0].payload))
        if len(run) > 1
        else OFFLOAD.pack(CHECKSUM_VALID, 0, 0, 0, 0, 0) + run[0].on_wire()
        for run in runs
    ]
