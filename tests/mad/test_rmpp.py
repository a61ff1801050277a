"""Our RMPP against itself on a bad wire, and against single packets that break the rules."""

import pytest

import ibpy
from ibpy.mad import Method, TransferError, _rmpp
from ibpy.mad._rmpp import ABORT, ACK, DATA, FIRST, LAST, STOP, Header
from tests.mad.support import get, records, table_data
from tests.mad.wired import CLIENT, Bench, Wire

BAD = {"loss": 0.1, "duplication": 0.1, "reordering": 0.3}


def transfer(payload, *, client=None, server=None, **chances):
    """Asks for a table, and returns the request, the sender's outcome and the wire."""
    client, server = client or Bench(), server or Bench([Method.GET_TABLE])
    wire = Wire(client, server, **chances)
    request = client.ask(get(method=Method.GET_TABLE), timeout=5, retries=5)
    wire.run(lambda: server.served)
    outcome = server.send(server.served[0].response(table_data(payload), rmpp=True))
    wire.run(lambda: client.ended and outcome)
    return request, outcome[0], wire


def headers(wire, type):
    every = [Header.of(packet) for _, packet in wire.log if _rmpp.is_active(packet)]
    return [header for header in every if header.type == type]


@pytest.mark.parametrize("size", [0, 1, 199, 200, 201, 400, 200 * 65, 200 * 65 + 1, 200 * 129])
def test_every_size_arrives_exactly(size):
    payload = records(500)[:size]
    request, error, _ = transfer(payload)
    assert (request.response[56:], request.by_rmpp, error) == (payload, True, None)


@pytest.mark.parametrize(
    ("count", "expected"), [(0, [(7, 20)]), (10, [(3, 720), (1, 0), (1, 0), (5, 60)])]
)
def test_flags_and_lengths_are_the_standards(count, expected):
    *_, wire = transfer(records(count))
    assert [(header.flags & 7, header.length) for header in headers(wire, DATA)] == expected


def test_the_window_opens_as_linux_opens_it():
    *_, wire = transfer(bytes(200 * 140))
    acks = [(header.segment, header.length) for header in headers(wire, ACK)]
    assert acks == [(1, 65), (65, 129), (129, 193), (140, 193)]
    assert {packet[3] for source, packet in wire.log if source == CLIENT} == {0x12}


@pytest.mark.parametrize("seed", range(5))
def test_ten_thousand_records_survive_loss_reordering_and_duplication(seed):
    payload = records(10_000, seed)
    request, error, _ = transfer(payload, seed=seed, **BAD)
    assert (request.error, error) == (None, None)
    assert request.response[56:] == payload


def test_packets_and_time_grow_linearly():
    small, large = (transfer(records(count), **BAD)[2] for count in (2_500, 10_000))
    assert 3 < len(large.log) / len(small.log) < 5
    assert 3 < large.client.now / small.client.now < 5


@pytest.mark.parametrize("seed", range(30))
def test_a_long_request_and_its_long_response_survive_a_bad_wire(seed):
    client, server = Bench(), Bench([Method.GET_MULTI])
    wire = Wire(client, server, seed=seed, **BAD)
    question = get(method=Method.GET_MULTI, data=table_data(records(30)))._replace(rmpp=True)
    request = client.ask(question, timeout=30)
    wire.run(lambda: server.served)
    server.send(server.served[0].response(table_data(records(40, 1))))
    wire.run(lambda: client.ended)
    assert [mad.data[32:] for mad in server.served] == [records(30)]
    assert request.response[56:] == records(40, 1)


def test_a_message_over_the_size_limit_is_stopped_at_its_first_segment():
    request, error, wire = transfer(records(100), client=Bench(size=4096))
    assert request.error.status == error.status == 1
    assert str(error) == "the peer ended the RMPP transfer: out of resources"
    assert (len(headers(wire, DATA)), len(headers(wire, STOP))) == (1, 1)


def test_a_message_of_exactly_the_size_limit_passes():
    request, _, _ = transfer(records(100), client=Bench(size=56 + 6400))
    assert request.error is None


def test_a_slow_transfer_is_aborted_at_the_time_limit():
    request, error, _ = transfer(records(10_000), client=Bench(seconds=1), **BAD)
    assert request.error.status == 118
    assert isinstance(error, TransferError)


def segment(type=DATA, flags=0, number=0, length=0, status=0, *, method=0x14, tid=1):
    packed = get(tid=tid, method=method).pack().ljust(256, b"\0")
    return _rmpp.with_header(packed, type, flags, number, length, status)


def last_sent(bench):
    header = Header.of(bench.sent()[-1])
    return header.type, header.status


@pytest.fixture
def receiving():
    bench = Bench([Method.GET_MULTI], size=1000, transfers=2)
    bench.receive(segment(flags=FIRST, number=1), CLIENT)
    bench.sent()
    return bench


@pytest.mark.parametrize(
    ("packet", "status"),
    [
        (segment(flags=LAST, number=2, length=221), 119),
        (segment(flags=LAST, number=2, length=19), 119),
        (segment(number=2)[:200], 119),
        (segment(flags=FIRST, number=2), 120),
        (segment(number=1), 120),
        (segment(type=9, number=2), 121),
        (segment(number=2, status=3), 124),
        (segment(number=2)[:24] + b"\2" + segment(number=2)[25:], 125),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_the_receiver_aborts_on_a_bad_segment(receiving, packet, status):
    receiving.receive(packet, CLIENT)
    assert last_sent(receiving) == (ABORT, status)
    assert (receiving.served, receiving.dropped) == ([], {"malformed": 1})


def test_a_sender_that_understates_its_size_is_stopped(receiving):
    for number in range(2, 6):
        receiving.receive(segment(number=number), CLIENT)
    assert (last_sent(receiving), receiving.dropped) == ((STOP, 1), {"over_limit": 1})


def test_a_segment_past_the_window_is_not_kept(receiving):
    receiving.receive(segment(flags=LAST, number=66, length=20), CLIENT)
    (receiver, *_), *_ = receiving.router._routes[receiving.route]._receiving.values()
    assert (receiving.sent(), receiver._early) == ([], {})


def test_one_transfer_too_many_is_stopped_until_another_ends(receiving):
    for tid in 2, 3:
        receiving.receive(segment(flags=FIRST, number=1, tid=tid), CLIENT)
    assert (last_sent(receiving), receiving.dropped) == ((STOP, 1), {"over_limit": 1})
    receiving.receive(segment(ABORT, status=127, tid=2), CLIENT)
    receiving.receive(segment(flags=FIRST, number=1, tid=3), CLIENT)
    assert last_sent(receiving) == (ACK, 0)


def test_a_silent_sender_is_given_up(receiving):
    receiving.wait(_rmpp.MAX_SILENCE + 1)
    assert last_sent(receiving) == (ABORT, 118)


def test_the_last_ack_is_repeated_and_the_message_is_not(receiving):
    for _ in range(2):
        receiving.receive(segment(flags=LAST, number=2, length=30), CLIENT)
        assert Header.of(*receiving.sent()).segment == 2
    assert ([len(mad.data) for mad in receiving.served], receiving.dropped) == (
        [32 + 210],
        {"duplicate": 1},
    )


@pytest.fixture
def sending():
    bench = Bench(transfers=1)
    bench.outcome = bench.send(get(tid=1, method=0x94, data=bytes(1000))._replace(rmpp=True))
    assert len(bench.sent()) == 1
    return bench


@pytest.mark.parametrize(
    ("number", "window", "status", "verdict"), [(1, 0, 0, 122), (2, 9, 0, 123), (1, 9, 5, 124)]
)
def test_the_sender_aborts_on_a_bad_ack(sending, number, window, status, verdict):
    sending.receive(segment(ACK, 0, number, window, status), CLIENT)
    assert (last_sent(sending), sending.outcome[0].status) == ((ABORT, verdict), verdict)


def test_the_sender_keeps_to_the_window_and_ignores_an_ack_that_goes_back(sending):
    sending.receive(segment(ACK, 0, 1, 3), CLIENT)
    assert [Header.of(packet).segment for packet in sending.sent()] == [2, 3]
    sending.receive(segment(ACK, 0, 0, 1), CLIENT)
    sending.receive(segment(ACK, 0, 2, 2), CLIENT)
    sending.wait(_rmpp.FIRST_WAIT)
    assert [Header.of(packet).segment for packet in sending.sent()] == [2, 3]


@pytest.mark.parametrize(("type", "status"), [(STOP, 1), (ABORT, 127)])
def test_stop_and_abort_end_the_sender_without_a_reply(sending, type, status):
    sending.receive(segment(type, status=status), CLIENT)
    sending.wait(100)
    assert (sending.sent(), sending.outcome[0].status) == ([], status)


def test_the_sender_gives_up_on_a_silent_receiver(sending):
    sending.wait(_rmpp.MAX_SILENCE)
    types = [Header.of(packet).type for packet in sending.sent()]
    assert (types, sending.outcome[0].status) == ([DATA] * _rmpp.RESENDS + [ABORT], 126)


def test_sending_one_transfer_too_many_is_refused(sending):
    with pytest.raises(ibpy.QueueFull, match="1 RMPP transfers"):
        sending.send(get(tid=2, method=0x94)._replace(rmpp=True))


def test_closing_the_agent_aborts_its_transfers(sending):
    sending.router.remove(sending.route, sending.now)
    assert last_sent(sending) == (ABORT, 127)
