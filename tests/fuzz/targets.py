"""One function for each parser. It may refuse its input only in the way that the parser documents.

Where a checksum or a header would stop the fuzzer at the door, the target supplies it.
"""

import json
import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address

import ibpy
from ibpy.bench._errors import BenchError
from ibpy.bench._report import tables
from ibpy.bench._results import store
from ibpy.cm import HandshakeError, _private_data
from ibpy.cm._providers.socket import handshake as _handshake
from ibpy.cm._providers.socket import messages as _messages
from ibpy.ipoib import _packet
from ibpy.ipoib._dhcp import messages as _dhcp
from ibpy.ipoib._transport import connection as _connection
from ibpy.ipoib._wire import frames as _frames
from ibpy.ipoib._wire import ip as _ip
from ibpy.ipoib._wire.addresses import LinkAddress
from ibpy.mad import Address, Mad, TransferError, _rmpp
from ibpy.mad._transfers import Transfers
from ibpy.sa import SAError, _path_query, _records
from ibpy.sa import _messages as sa_messages
from ibpy.transfer import _arrays, _protocol
from ibpy.transfer import _frames as transfer_frames
from ibpy.transfer._errors import ProtocolError
from tests.bench.made_up import made_up_run
from tests.ipoib import dhcp, twin

TARGETS = {}
NODE = LinkAddress(0x48, ibpy.Gid("fe80::1"))
V4, V6 = IPv4Address("203.0.113.1"), IPv6Address("2001:db8::1")
SEPARATOR = b"\xfe\xed\xfa\xce"  # between the packets of one input


def target(*seeds):
    def register(function):
        TARGETS[function.__name__] = function, seeds
        return function

    return register


SOLICITATION = _frames.Nd(_frames.NdType.SOLICITATION, V6, V6, V6, NODE).frame()


@target(
    _frames.Arp(_frames.ArpOperation.REQUEST, NODE, V4, NODE, V4).frame(),
    _frames.Offer(NODE, V4, 7).frame(),
    SOLICITATION,
    SOLICITATION[:4] + _ip.icmpv6_packet(V6, V6, bytes([134, *bytes(15), 1, 3, *bytes(22)])),
)
def frames(data):
    """The IPoIB header, ARP, ND, router messages and offers. What is accepted reads back."""
    candidates = [data]
    if len(data) >= 48:
        message = data[44:46] + bytes(2) + data[48:]
        addresses = IPv6Address(data[12:28]), IPv6Address(data[28:44])
        candidates.append(SOLICITATION[:4] + _ip.icmpv6_packet(*addresses, message))
    for frame in candidates:
        try:
            message = _frames.parse_frame(frame)
        except _frames.BadFrame:
            continue
        is_routers = isinstance(message, _frames.RouterMessage)
        rebuilt = frame[:4] + message.packet if is_routers else message.frame()
        assert _frames.parse_frame(rebuilt) == message


DHCP_REPLY = dhcp.reply(classless_routes=bytes([8, 10, 203, 0, 113, 9]), mtu=b"\x05\xdc")


@target(DHCP_REPLY, _ip.Udp(V4, 67, V4, 68, DHCP_REPLY).pack())
def dhcp_replies(data):
    """As an IP packet, and as its payload. A lease that is accepted has its times in order."""
    if udp := _ip.Udp.unpack(data):
        assert _ip.Udp.unpack(udp.pack()) == udp
    with suppress(_frames.BadFrame):
        if lease := _dhcp.Reply.unpack(data).lease:
            assert 0 < lease.renew_after <= lease.rebind_after <= lease.duration


PACKETS = [
    twin.Packet(version=version, protocol=protocol, payload=bytes(range(90)))
    for version in (4, 6)
    for protocol in (twin.TCP, twin.UDP)
]


@target(*(packet.for_tun(size) for packet in PACKETS for size in (0, 30)))
def offloads(data):
    """Segmenting a read from TUN, and coalescing what that gives, whose checksums are right."""
    if packets := _packet.segment(data):
        _coalesce(packets[:64])
        outgoing = _ip.Outgoing(data, max(map(len, packets)))
        assert isinstance(outgoing.is_dhcp or outgoing.reports_membership, bool)
        for error in _ip.too_big(outgoing, 1280), _ip.unreachable(outgoing):
            assert error is None or len(error) <= 1280 + _ip.OFFLOAD_HEADER_SIZE


@target(*(SEPARATOR.join(p.on_wire() for p in twin.segment(packet, 30)) for packet in PACKETS))
def coalescing(data):
    """A batch of arbitrary packets from the wire."""
    _coalesce(data.split(SEPARATOR)[:64])


def _coalesce(packets):
    writes = _packet.coalesce(tuple(packets), _packet.COALESCE_TCP | _packet.COALESCE_UDP)
    assert len(writes) <= len(packets)


def _reply(record):
    header = struct.pack("!20xH10x", -(-record.SIZE // 8))
    return Mad(3, 2, 0x81, record.ATTRIBUTE, header + b"\x04" * record.SIZE).pack()


RECORDS = (
    _records.PathRecord,
    _records.MCMemberRecord,
    _records.NodeRecord,
    _records.SL2VLRecord,
    _records.ClassPortInfo,
)


@target(*map(_reply, RECORDS))
def sa_replies(data):
    """The MAD header, and each SA record alone and in a table."""
    try:
        mad = Mad.unpack(data)
    except ibpy.InvalidArgument:
        return
    assert Mad.unpack(mad.pack()) == mad
    with suppress(SAError):
        assert 0 <= _path_query.decode_path(data, "sa").sl <= 15
    for kind in RECORDS:
        with suppress(SAError):
            record = sa_messages.one(data, kind, "a query")
            assert kind.unpack(record.pack()) == record
        for by_rmpp in True, False:
            with suppress(SAError):
                sa_messages.table(data, by_rmpp, kind, "a query")


LONG_MAD = Mad(3, 2, 0x92, 0x35, bytes(500)).pack()
LIMITS = _rmpp.RmppLimits(size=1000)


def _transfer():
    sender = _rmpp.Sender(LONG_MAD, 0, LIMITS)
    (first,) = sender.start(0)
    (ack,) = _rmpp.Receiver(first, 0, LIMITS).receive(first, 0)
    return b"".join([first, *sender.receive(ack, 0)]), ack


@target(*_transfer())
def rmpp(data):
    """A run of 256-byte packets, at both ends of a transfer."""
    sent, outcomes, peer = [], [], Address(lid=1)
    transfers = Transfers(lambda packet, _: sent.append(packet), LIMITS)
    transfers.send(LONG_MAD, peer, 0, lambda *_: None)
    packets = (data[n : n + 256] for n in range(0, len(data), 256))
    for now, packet in enumerate(filter(_rmpp.is_active, packets)):
        if not transfers.resume(packet, peer, now):
            transfers.accept(packet, peer, now, lambda outcome, _: outcomes.append(outcome))
    assert all(len(packet) == 256 for packet in sent)
    assert all(isinstance(each, TransferError) or len(each) <= LIMITS.size for each in outcomes)


def _framed(code, body):
    return struct.pack("!4sBBH", _handshake.MAGIC, _handshake.VERSION, code, len(body)) + body


HELLO = _framed(_messages.Hello.CODE, _handshake.Handshake("client").hello().pack())
QUEUE = _messages.Queue(17, 1, 12, 0xFFFF, 1024, 4).pack()
KINDS = _messages.Request, _messages.Accept, _messages.Route, _messages.Ready, _messages.Abort


@target(
    HELLO,
    QUEUE + b"\x01" * 40,
    _messages.Route(ibpy.Path(dgid=NODE.gid)).pack(),
    _private_data.wrap(b"data", 48),
    _connection.Hello(NODE, 0xFFFF).pack(),
)
def handshake(data):
    """The socket handshake, as raw bytes and as the body of each message, and private data."""
    with suppress(HandshakeError):
        listener = _handshake.Handshake("listener")
        for chunk in data.split(SEPARATOR):
            listener.receive(chunk)
    for kind in KINDS:
        step = next((n for n, (_, k) in enumerate(_handshake._SCRIPT) if k is kind), 2)
        end = _handshake.Handshake("client" if step % 2 else "listener")
        end._step = step
        with suppress(HandshakeError):
            assert isinstance(end.receive(_framed(kind.CODE, data)), kind)
    assert data.startswith(_private_data.unwrap(data, 48)[0])
    if hello := _connection.Hello.unpack(data):
        assert _connection.Hello.unpack(hello.pack()) == hello


REGION = ibpy.RemoteRegion(4096, _protocol.RING_SIZE, 7)
TRANSFER_HELLO = transfer_frames.Hello(_protocol.MIN_WINDOW, REGION)
RECORDS_LAYOUT = transfer_frames.Layout('[["x", "<f4", [2]]]', 8, (2, 3))


def _transfer_packets(*sent):
    bodies = [(transfer_frames.KIND_OF[type(f)], transfer_frames.pack(f)) for f in sent]
    return SEPARATOR.join(_protocol.HEADER.pack(k, 0, len(body), 0, 0) + body for k, body in bodies)


@target(
    _transfer_packets(TRANSFER_HELLO, transfer_frames.Offer(1, REGION), transfer_frames.Recall(1)),
    _transfer_packets(
        TRANSFER_HELLO,
        transfer_frames.Grant("kv", REGION[:48], True, RECORDS_LAYOUT),
        transfer_frames.Revoke("kv"),
        transfer_frames.Lookup("other"),
    ),
)
def transfer(data):
    """Packets for an end that has asked for an array. No dtype makes NumPy hold objects."""
    end = _protocol.Protocol(TRANSFER_HELLO, True, patience=9, now=0)
    end.queue(transfer_frames.Lookup("kv"))
    ring = memoryview(data.ljust(_protocol.RING_SIZE))
    with suppress(ProtocolError, ibpy.InvalidArgument):
        for packet in data.split(SEPARATOR):
            while end.next_packet():
                pass
            frame = end.receive(memoryview(packet[: _protocol.SLOT_SIZE]), ring, now=0)
            if isinstance(frame, transfer_frames.Grant) and len(frame.data) < 4096:
                array, view = _arrays.new_array(frame.layout)
                assert (len(view), array.dtype.hasobject) == (len(frame.data), False)


@target(ibpy.Endpoint(gid=NODE.gid, qp_num=17).pack(), ibpy.RemoteRegion(4096, 64, 7).pack())
def endpoints(data):
    for kind in ibpy.Endpoint, ibpy.RemoteRegion:
        with suppress(ibpy.InvalidArgument):
            value = kind.unpack(data)
            assert kind.unpack(value.pack()) == value


def _result_file():
    axes = {"layouts": ("shared", "split"), "strategies": ("tasklet",), "senders": ("each",)}
    document = store.document(made_up_run(repeats=2, **axes))
    kept = "format", *store.Run.__dataclass_fields__
    return json.dumps({key: document[key] for key in kept if key in document}).encode()


@target(_result_file())
def result_files(data):
    """A file as it is, and with its checksum mended. What loads can also be reported."""
    candidates = [data]
    with suppress(ValueError, TypeError, RecursionError):
        stored = json.loads(data)
        checksum = store._checksum(json.dumps(stored))
        candidates.append(json.dumps(stored | {"checksum": checksum}).encode())
    for candidate in candidates:
        try:
            run = store._parse(candidate)
        except (BenchError, ibpy.InvalidArgument):
            continue
        tables.all_tables(store.document(run))
