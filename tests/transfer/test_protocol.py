"""Two ends of the protocol, wired together in memory."""

import struct
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibpy import RemoteRegion
from ibpy.transfer import _frames as frames
from ibpy.transfer._errors import ProtocolError
from ibpy.transfer._protocol import (
    HEADER,
    MAX_ANSWERS,
    MAX_BODY,
    MAX_IN_SLOT,
    MIN_WINDOW,
    RING_SIZE,
    SLOT_SIZE,
    SLOTS,
    Protocol,
)

from .support import noise

HELLO = frames.Hello(MIN_WINDOW, RemoteRegion(4096, RING_SIZE, 7))
LARGE = RemoteRegion(8192, 1 << 30, 9)
GRANT = frames.Grant("kv", RemoteRegion(4096, 24, 1), True, frames.Layout("<f4", 4, (2, 3)))


class End:
    def __init__(self, is_client):
        self.protocol = Protocol(HELLO, is_client, patience=9, now=0)
        self.ring, self.slots = bytearray(RING_SIZE), deque()
        self.to_send, self.inbox, self.frames = deque(), deque(), []

    def post(self, packet):
        """The ring is written at once, which is the worst moment for a body not yet parsed."""
        header, body, place = packet
        if place is not None:
            self.other.ring[place : place + len(body)] = body
        self.other.slots.append(header + (body if place is None else b""))
        assert len(self.other.slots) <= SLOTS
        assert len(self.other.slots[-1]) <= SLOT_SIZE
        assert len(self.other.ring) == RING_SIZE

    def flush(self):
        while self.to_send and (packet := self.protocol.message(self.to_send[0])):
            self.to_send.popleft()
            self.post(packet)
        while packet := self.protocol.next_packet():
            self.post(packet)

    def parse(self, count=SLOTS, now=0):
        for _ in range(min(count, len(self.slots))):
            got = self.receive(self.slots.popleft(), now)
            if got is not None:
                (self.inbox if isinstance(got, bytes) else self.frames).append(got)

    def receive(self, packet, now=0):
        return self.protocol.receive(memoryview(packet), memoryview(self.ring), now)

    def consume(self):
        self.protocol.consumed(len(self.inbox[0]))
        return self.inbox.popleft()


def settle(a, b, now=0):
    for _ in range(1000):
        a.flush()
        b.flush()
        if not (a.slots or b.slots):
            return
        a.parse(now=now)
        b.parse(now=now)
    pytest.fail("the two ends never fall quiet")


def wired(greeted=True):
    a, b = End(True), End(False)
    a.other, b.other = b, a
    if greeted:
        settle(a, b)
    return a, b


def raw(frame, slots=0, ring=0, window=0):
    kind, body = (
        frame if type(frame) is tuple else (frames.KIND_OF[type(frame)], frames.pack(frame))
    )
    return HEADER.pack(kind, slots, len(body), ring, window) + body


def test_the_server_says_nothing_until_the_client_has():
    client, server = wired(greeted=False)
    server.to_send.append(b"first")
    server.protocol.expire(5)
    server.flush()
    assert not client.slots
    settle(client, server)
    assert list(client.inbox) == [b"first"]


SIZES = st.sampled_from([0, 1, MAX_IN_SLOT, MAX_IN_SLOT + 1, 9000, MAX_BODY - 1, MAX_BODY])
STEPS = st.tuples(st.booleans(), st.sampled_from("ssfpc"), st.integers(1, 70), SIZES)


@given(st.lists(STEPS, max_size=25))
def test_any_schedule_delivers_everything_in_order_and_within_the_window(steps):
    ends = wired()
    sent, got, source = ([], []), ([], []), noise(2 * MAX_BODY)
    for side, step, count, size in steps:
        end = ends[side]
        if step == "s":
            new = [source[n : n + size] for n in range(count if size < 9000 else count // 10)]
            end.to_send += new
            sent[not side].extend(new)
        elif step == "p":
            end.parse(count)
        elif step == "c":
            got[side].extend(end.consume() for _ in range(min(count, len(end.inbox))))
        end.flush()
        assert sum(map(len, end.inbox)) <= MIN_WINDOW
    settle(*ends)
    while ends[0].inbox or ends[1].inbox:
        for end, messages in zip(ends, got, strict=True):
            messages.extend(end.consume() for _ in range(len(end.inbox)))
        settle(*ends)
    assert got == sent


def test_a_full_window_holds_up_messages_but_no_frames_and_one_recv_makes_room():
    a, b = wired()
    a.to_send += [b""] * 1000
    settle(a, b)
    assert (len(b.inbox), len(a.to_send)) == (512, 488)
    a.protocol.queue(frames.Lookup("kv"))
    b.consume()
    settle(a, b)
    assert b.frames[-1] == frames.Lookup("kv")
    assert len(a.to_send) == 487


def test_a_lease_from_lookup_to_release_and_again():
    a, b = wired()
    for _ in range(2):
        for end, frame in zip(
            (a, b, b, a),
            (frames.Lookup("kv"), GRANT, frames.Revoke("kv"), frames.Release("kv")),
            strict=True,
        ):
            end.protocol.queue(frame)
            settle(a, b)
            assert end.other.frames[-1] == frame


def test_a_recall_that_crosses_the_answer_is_ignored():
    a, b = wired()
    a.post(a.protocol.offer(3, LARGE))
    settle(a, b)
    a.protocol.queue(frames.Recall(3))
    b.protocol.queue(frames.Taken(3))
    settle(a, b)
    assert (a.frames[-1], b.frames[-1]) == (frames.Taken(3), frames.Offer(3, LARGE))


def test_a_quiet_peer_is_pinged_and_a_silent_one_given_up():
    a, b = wired()
    assert a.protocol.expire(1) == 3
    assert a.protocol.expire(3) == 9
    settle(a, b, now=4)
    assert a.protocol.expire(6) == 7
    assert a.protocol.expire(7) == 13
    assert a.protocol.expire(13) is None


def test_an_end_that_was_stalled_itself_asks_before_it_judges():
    a, _ = wired()
    assert a.protocol.expire(1000) == 1006


@pytest.mark.parametrize(
    ("packets", "complaint"),
    [
        ([b"\x01"], "without a header"),
        ([raw((frames.MESSAGE, b"abc"))[:-1]], "claims a body"),
        ([HEADER.pack(frames.MESSAGE, 0, MAX_BODY + 1, 0, 0)], "claims a body"),
        ([raw((99, b""))], "unknown kind"),
        ([raw((frames.KIND_OF[frames.Lookup], b"\x01\xff"))], "malformed Lookup"),
        ([raw(frames.Grant("kv", LARGE, True, GRANT.layout))], "malformed Grant"),
        ([raw(frames.Ping(), slots=9)], "more credit"),
        ([raw(frames.Ping(), ring=1)], "more credit"),
        ([raw(frames.Ping(), window=1)], "more credit"),
        ([raw(frames.Ping())] * (SLOTS + 1), "without credit"),
        ([HEADER.pack(frames.MESSAGE, 0, MAX_BODY, 0, 0)] * 2, "no room"),
        ([raw(HELLO)], "second Hello"),
        ([raw(frames.Offer(1, LARGE[:10]))], "small message"),
        ([raw(frames.Offer(1, LARGE))] * 2, "Offer out of turn"),
        ([raw(frames.Taken(1))], "Taken out of turn"),
        ([raw(GRANT)], "Grant out of turn"),
        ([raw(frames.Lookup("kv")), raw(frames.Release("kv"))], "Release out of turn"),
    ],
)
def test_a_peer_that_breaks_the_rules(packets, complaint):
    _, server = wired()
    for packet in packets[:-1]:
        server.receive(packet)
    with pytest.raises(ProtocolError, match=complaint):
        server.receive(packets[-1])


def test_a_peer_cannot_pile_up_answers():
    _, server = wired()
    for n in range(MAX_ANSWERS + 1):
        server.protocol._slots_owed = 0
        server.protocol.queue(frames.Refusal(server.receive(raw(frames.Lookup(str(n)))).name))
    with pytest.raises(ProtocolError, match="without taking the answers"):
        server.receive(raw(frames.Lookup("one more")))


def test_the_bytes_of_version_1():
    client, server = wired(greeted=False)
    client.flush()
    assert frames.greeting() == b"ibpy.transfer\x01"
    assert server.slots[0] == struct.pack("!BBIIQQQQI", 2, 0, 28, 0, 0, 1 << 17, 4096, 1 << 18, 7)
    assert (
        frames.pack(GRANT)
        == b"\x02kv" + struct.pack("!QQQI?BQQ", 4, 4096, 24, 1, 1, 2, 2, 3) + b"<f4"
    )


def test_the_manual_numbers_the_frames_as_the_code_does(pytestconfig):
    page = (pytestconfig.rootpath / "docs/transfer-protocol.md").read_text()
    for frame_class, kind in frames.KIND_OF.items():
        assert f"\n| {kind} | {frame_class.__name__} |" in page
