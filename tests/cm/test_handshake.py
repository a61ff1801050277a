"""The socket handshake as a wired pair, with no sockets and no device."""

import contextlib
import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibpy.cm import AuthenticationError, HandshakeError, _private_data
from ibpy.cm._private_data import MAX_REASON, MAX_REPLY, MAX_REQUEST, Meaning
from ibpy.cm._providers.socket.handshake import MAX_MESSAGE, Handshake
from ibpy.cm._providers.socket.messages import (
    MAX_GIDS,
    Abort,
    Accept,
    Hello,
    PortGid,
    Queue,
    Ready,
    Request,
    Route,
)
from ibpy.verbs import Gid, Path
from ibpy.verbs._path import GBPS_BY_CODE, MTU_BY_CODE

SECRET = b"correct horse battery staple"
QUEUE = Queue(qp_num=0x11, psn=0x123456, lid=0, pkey=0xFFFF, mtu=4096, read_depth=16)
GID = PortGid(2, Gid("192.0.2.1"))
BODY = [
    Request(QUEUE, (GID,), b"hi"),
    Accept(QUEUE, GID, 0, b"ho"),
    Route(Path(dgid=Gid("::"), sl=5, sl_source="sa")),
    Ready(),
]

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)
secrets = st.sampled_from([None, SECRET])
mtus = st.sampled_from(list(MTU_BY_CODE.values()))


def bits(count):
    return st.integers(0, 2**count - 1)


queues = st.builds(
    Queue, st.integers(2, 0xFFFFFE), bits(24), bits(16), st.integers(1, 0x7FFF), mtus, bits(8)
)
gids = st.builds(PortGid, st.integers(0, 2), st.builds(Gid.from_guid, bits(64)))
paths = st.builds(
    Path,
    dgid=st.just(Gid("::")),
    slid=bits(16),
    dlid=bits(16),
    sl=bits(4),
    sl_source=st.sampled_from(["sa", "route", "override", "default"]),
    mtu=mtus,
    pkey=st.just(0xFFFF),
    rate_gbps=st.sampled_from([None, *GBPS_BY_CODE.values()]),
    packet_lifetime=bits(6),
    traffic_class=bits(8),
    flow_label=bits(20),
    hop_limit=bits(8),
)
bodies = st.tuples(
    st.builds(
        Request,
        queues,
        st.lists(gids, min_size=1, max_size=MAX_GIDS).map(tuple),
        st.binary(max_size=MAX_REQUEST),
    ),
    st.builds(Accept, queues, gids, bits(3), st.binary(max_size=MAX_REPLY)),
    st.builds(Route, paths),
    st.just(Ready()),
)


class Pair:
    def __init__(self, secret=None, listener_secret=..., body=BODY):
        self.client = Handshake("client", secret)
        self.listener = Handshake("listener", secret if listener_secret is ... else listener_secret)
        self.script = [self.client.hello(), self.listener.hello(), *body]
        self.frames = []

    @property
    def sender(self):
        return (self.client, self.listener)[len(self.frames) % 2]

    @property
    def receiver(self):
        return (self.listener, self.client)[len(self.frames) % 2]

    def next_frame(self):
        return self.sender.send(self.script[len(self.frames)])

    def play(self, steps):
        for _ in range(steps):
            frame = self.next_frame()
            assert self.receiver.receive(frame) == self.script[len(self.frames)]
            self.frames.append(frame)
        return self


@quick
@given(secrets, bodies, st.integers(1, 64))
def test_every_message_arrives_as_sent_however_tcp_cuts_it(secret, body, cut):
    pair = Pair(secret, body=body)
    for message in pair.script:
        frame = pair.next_frame()
        assert len(frame) <= MAX_MESSAGE
        *early, last = (
            pair.receiver.receive(frame[i : i + cut]) for i in range(0, len(frame), cut)
        )
        assert (early, last) == ([None] * len(early), message)
        pair.frames.append(frame)


@quick
@given(secrets, st.integers(0, 5), st.integers(0, 8), st.binary(max_size=300))
def test_any_body_under_a_valid_header_is_a_message_or_a_handshake_error(secret, step, code, body):
    receiver = Pair(secret).play(step).receiver
    try:
        message = receiver.receive(b"ibpy\x01" + bytes([code]) + len(body).to_bytes(2) + body)
    except HandshakeError:
        return
    assert code == message.CODE
    assert secret is None or isinstance(message, Hello)


@quick
@given(st.integers(0, 5), st.lists(st.tuples(bits(8), bits(8)), min_size=1, max_size=4))
def test_a_damaged_message_raises_nothing_but_a_handshake_error(step, damage):
    pair = Pair().play(step)
    frame = bytearray(pair.next_frame())
    for place, value in damage:
        frame[place % len(frame)] = value
    with contextlib.suppress(HandshakeError):
        if message := pair.receiver.receive(bytes(frame)):
            assert frame[5] == type(message).unpack(message.pack()).CODE


@pytest.mark.parametrize("step", range(2, 6))
def test_with_a_secret_no_changed_byte_goes_unnoticed(step):
    for place in range(len(Pair(SECRET).play(step).next_frame())):
        pair = Pair(SECRET).play(step)
        frame = bytearray(pair.next_frame())
        frame[place] ^= 1
        with contextlib.suppress(HandshakeError):
            assert pair.receiver.receive(bytes(frame)) is None


def test_the_secret_never_crosses_the_wire():
    assert b"horse" not in b"".join(Pair(SECRET).play(6).frames)


def test_a_recorded_client_cannot_be_replayed():
    hello, _, request, *_ = Pair(SECRET).play(6).frames
    listener = Handshake("listener", SECRET)
    listener.receive(hello)
    listener.send(listener.hello())
    with pytest.raises(AuthenticationError):
        listener.receive(request)


def test_a_recorded_listener_cannot_be_replayed():
    _, hello, _, accept, *_ = Pair(SECRET).play(6).frames
    client = Handshake("client", SECRET)
    client.send(client.hello())
    client.receive(hello)
    client.send(BODY[0])
    with pytest.raises(AuthenticationError):
        client.receive(accept)


def test_a_wrong_secret_is_told_so_and_gets_nothing_signed():
    pair = Pair(b"guess", SECRET).play(2)
    with pytest.raises(AuthenticationError, match="the client has another secret"):
        pair.listener.receive(pair.next_frame())
    assert pair.listener.error_frame == b"ibpy\x01\x07\x00\x00"
    assert not pair.listener.may_abort
    with pytest.raises(AuthenticationError, match="the listener has another secret"):
        pair.client.receive(pair.listener.error_frame)


@pytest.mark.parametrize(
    ("client", "listener", "words"),
    [(SECRET, None, "the client has a secret"), (None, SECRET, "the listener has a secret")],
)
def test_a_secret_at_one_end_only_fails_at_both(client, listener, words):
    pair = Pair(client, listener)
    with pytest.raises(AuthenticationError, match=words):
        pair.listener.receive(pair.next_frame())
    with pytest.raises(AuthenticationError, match=words):
        pair.client.receive(pair.listener.error_frame)


def test_another_version_is_named_and_answered_with_ours():
    listener = Handshake("listener")
    with pytest.raises(HandshakeError, match="client speaks version 2 .* this end version 1"):
        listener.receive(b"ibpy\x02\x01\x00\x00")
    assert listener.error_frame.startswith(b"ibpy\x01\x01")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"G", "does not speak"),
        (b"ibpy\x01\x01\xff\xff", "65543 bytes"),
        (b"ibpy\x01\x05\x00\x00", "out of order"),
        (b"ibpy\x01\x01\x00\x01x", "malformed Hello"),
        (b"ibpy\x01\x01\x00\x11" + bytes(18), "out of turn"),
    ],
)
def test_nonsense_is_refused_at_its_first_bytes(data, words):
    with pytest.raises(HandshakeError, match=words):
        Handshake("listener").receive(data)


@pytest.mark.parametrize(
    "change",
    [
        {"queue": QUEUE._replace(qp_num=1)},
        {"queue": QUEUE._replace(psn=1 << 24)},
        {"queue": QUEUE._replace(pkey=0x8000)},
        {"gids": ()},
        {"gids": (GID,) * (MAX_GIDS + 1)},
        {"gids": (PortGid(2, Gid("239.1.2.3")),)},
        {"gids": (PortGid(3, GID.gid),)},
        {"private_data": bytes(MAX_REQUEST + 1)},
    ],
)
def test_a_request_with_an_impossible_field_is_malformed(change):
    pair = Pair().play(2)
    with pytest.raises(HandshakeError, match="malformed Request"):
        pair.listener.receive(pair.client.send(dataclasses.replace(BODY[0], **change)))


@pytest.mark.parametrize("step", range(2, 6))
def test_an_abort_ends_the_handshake_at_any_step(step):
    pair = Pair(SECRET).play(step)
    assert (pair.sender.may_abort, pair.receiver.may_abort) == (True, False)
    abort = pair.receiver.receive(pair.sender.send(Abort(Meaning.REJECTED, "é" * MAX_REASON)))
    assert abort == Abort(Meaning.REJECTED, "é" * (MAX_REASON // 2))
    assert not pair.receiver.may_abort


def test_the_wire_format_is_the_documented_one():
    frames = [frame.hex(" ") for frame in Pair().play(6).frames[2:]]
    queue, gid = "00 00 00 11 00 12 34 56 00 00 ff ff 05 10", f"02 {GID.gid.hex(' ')}"
    assert frames == [
        f"69 62 70 79 01 02 00 22 {queue} 01 {gid} 68 69",
        f"69 62 70 79 01 03 00 22 {queue} {gid} 00 68 6f",
        "69 62 70 79 01 04 00 0f 00 00 00 00 00 00 00 00 05 01 03 00 10 00 00",
        "69 62 70 79 01 05 00 00",
    ]


@quick
@given(st.binary(max_size=MAX_REQUEST), st.integers(0, 40))
def test_private_data_keeps_its_length_through_rdma_cm_padding(data, padding):
    field = _private_data.wrap(data, MAX_REQUEST)
    assert (len(field), field[: len(data)]) == (56, data)
    assert _private_data.unwrap(field + bytes(padding), MAX_REQUEST) == (data, Meaning.DATA)


@pytest.mark.parametrize(
    "field", [b"", b"short", bytes(56), bytes(48) + b"ibpy\x01\x00\x00\x31", b"x" * 56]
)
def test_another_programs_private_data_comes_whole(field):
    assert _private_data.unwrap(field, MAX_REQUEST) == (field, None)
