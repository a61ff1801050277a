"""Who gets which MAD."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibpy
from ibpy.mad import Address, Mad, Method, _rmpp
from ibpy.mad._request import Route
from ibpy.mad._router import HISTORY, MAX_PENDING
from ibpy.mad._transports.base import Registration
from tests.mad.support import SA, get, records, table_data
from tests.mad.wired import CLIENT, SERVER, Bench, answer, message


@pytest.fixture
def bench():
    return Bench()


def test_responses_find_their_requests_in_any_order(bench):
    requests = [bench.ask(get()) for _ in range(3)]
    for number, packet in reversed(list(enumerate(bench.sent()))):
        bench.receive(answer(packet, bytes([number])))
    assert [request.response[24] for request in requests] == [0, 1, 2]
    assert bench.ended == requests[::-1]


def test_the_upper_half_of_the_id_belongs_to_the_transport(bench):
    request = bench.ask(get())
    response = answer(*bench.sent())
    bench.receive(response[:8] + b"\x12\x34\x56\x78" + response[12:])
    assert bench.ended == [request]


@pytest.mark.parametrize(
    ("method", "response"), [(0x01, 0x81), (0x02, 0x81), (0x05, 0x07), (0x13, 0x92), (0x15, 0x95)]
)
def test_each_method_has_its_response(bench, method, response):
    request = bench.ask(get(method=method))
    bench.receive(answer(*bench.sent(), method=response))
    assert bench.ended == [request]


@pytest.mark.parametrize(
    ("reason", "changes", "source"),
    [
        ("wrong_source", {}, Address(9)),
        ("wrong_class", {"mgmt_class": 4}, SERVER),
        ("wrong_class", {"class_version": 1}, SERVER),
        ("wrong_method", {"method": 0x92}, SERVER),
        ("no_request", {"tid": 77}, SERVER),
    ],
)
def test_a_near_miss_is_counted_and_the_request_lives_on(bench, reason, changes, source):
    request = bench.ask(get())
    (packet,) = bench.sent()
    bench.receive(answer(packet, **changes), source)
    assert (bench.ended, bench.dropped) == ([], {reason: 1})
    bench.receive(answer(packet))
    assert bench.ended == [request]


def test_on_roce_the_source_is_told_by_its_gid(bench):
    peer, stranger = (Address(gid=ibpy.Gid(gid)) for gid in ("fe80::1", "fe80::2"))
    bench.ask(get(), to=peer)
    response = answer(*bench.sent())
    bench.receive(response, stranger)
    bench.receive(response, peer)
    assert (len(bench.ended), bench.dropped) == (1, {"wrong_source": 1})


def test_a_second_response_is_a_duplicate_and_one_after_the_timeout_is_late(bench):
    answered, forgotten = bench.ask(get()), bench.ask(get())
    first, second = bench.sent()
    bench.receive(answer(first))
    bench.receive(answer(first))
    bench.wait(1.5)
    bench.receive(answer(second))
    assert bench.ended == [answered, forgotten]
    assert isinstance(forgotten.error, ibpy.Timeout)
    assert bench.dropped == {"duplicate": 1, "late": 1}


def test_each_retry_has_a_fresh_wire_id_and_any_of_them_may_be_answered(bench):
    request = bench.ask(get(), timeout=1, retries=2)
    bench.wait(2.5)
    packets = bench.sent()
    assert len({packet[8:16] for packet in packets}) == 3
    bench.receive(answer(packets[0]))
    assert (bench.ended, request.error, request.round_trip) == ([request], None, 2.5)


def test_the_timeout_comes_after_the_last_retry(bench):
    request = bench.ask(get(), timeout=1, retries=2)
    bench.wait(2.99)
    assert not bench.ended
    bench.wait(0.02)
    assert str(request.error) == "LID 1 did not answer in time"


def test_a_request_that_comes_back_is_retried_without_waiting(bench):
    request = bench.ask(get(), retries=1)
    for _ in range(2):
        bench.receive(bench.sent()[0][:24], returned=True)
    assert str(request.error) == "LID 1 cannot be reached"


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (2, 0, 1)])
def test_send_cancel_send_cancel_send_completes_once(bench, order):
    bench.router.cancel(bench.ask(get(tid=5)))
    bench.router.cancel(bench.ask(get(tid=5)))
    live = bench.ask(get(tid=5))
    packets = bench.sent()
    assert len({packet[8:16] for packet in packets}) == 3
    for index in order:
        bench.receive(answer(packets[index], bytes([index])))
    assert (bench.ended, live.response[24]) == ([live], order[0])
    assert bench.dropped == {"duplicate": 2}


def test_a_response_to_a_cancelled_request_is_dropped(bench):
    bench.router.cancel(bench.ask(get(tid=5)))
    bench.receive(answer(*bench.sent()))
    bench.wait(5)
    assert (bench.ended, bench.dropped) == ([], {"late": 1})


def test_an_id_that_was_answered_starts_afresh(bench):
    bench.router.cancel(bench.ask(get(tid=5)))
    bench.ask(get(tid=5))
    cancelled, answered = bench.sent()
    bench.receive(answer(answered))
    new_question = bench.ask(get(tid=5))
    bench.receive(answer(cancelled))
    assert new_question not in bench.ended


def test_a_pending_id_cannot_be_used_again(bench):
    bench.ask(get(tid=5))
    with pytest.raises(ibpy.InvalidArgument, match="ID 5 is pending"):
        bench.ask(get(tid=5))


def test_pending_requests_are_limited(bench):
    for _ in range(MAX_PENDING):
        bench.ask(get())
    with pytest.raises(ibpy.QueueFull, match=str(MAX_PENDING)):
        bench.ask(get())


def test_old_ids_are_forgotten_but_never_a_live_one(bench):
    patient = bench.ask(get(tid=0))
    (packet,) = bench.sent()
    for tid in range(1, 3 * HISTORY):
        bench.router.cancel(bench.ask(get(tid=tid)))
    assert max(len(bench.router._attempts), len(bench.router._unanswered)) <= HISTORY
    bench.receive(answer(packet))
    assert bench.ended == [patient]


def test_wire_ids_wrap_round(bench):
    bench.router._next_wire_id = 2**32 - 1
    requests = [bench.ask(get()) for _ in range(2)]
    for packet in bench.sent():
        bench.receive(answer(packet))
    assert bench.ended == requests


def test_requests_go_by_version_class_and_method():
    bench = Bench([Method.GET])
    for changes in {}, {"class_version": 1}, {"mgmt_class": 4}, {"method": Method.SET}:
        bench.receive(message(get(tid=9)._replace(**changes)), CLIENT)
    assert ([mad.tid for mad in bench.served], bench.dropped) == ([9], {"no_agent": 3})


def test_vendor_requests_go_by_oui_too(bench):
    served = []
    registration = Registration(0x30, 1, frozenset([Method.GET]), oui=0x001405)
    bench.router.add(Route(registration, 1, on_request=lambda mad, _: served.append(mad.data[15])))
    for oui in b"\x00\x14\x05", b"\x00\x14\x06":
        bench.receive(message(Mad(0x30, 1, Method.GET, 1, bytes(13) + oui)))
    assert (served, bench.dropped) == ([5], {"no_agent": 1})


def test_an_agent_can_ask_for_unmatched_responses():
    bench = Bench(unmatched=True)
    bench.send(get(tid=41), SERVER)
    request = bench.ask(get())
    own, tracked = bench.sent()
    for packet in answer(own), answer(tracked), answer(own, mgmt_class=4):
        bench.receive(packet)
    assert [mad.tid for mad in bench.unmatched] == [41]
    assert (bench.ended, bench.dropped) == ([request], {"no_request": 1})


def test_what_the_kernel_has_reassembled_is_passed_on_whole():
    bench = Bench(kernel_rmpp=True)
    request = bench.ask(get(method=Method.GET_TABLE))
    bench.receive(answer(*bench.sent(), table_data(records(10)), rmpp=True))
    assert (request.by_rmpp, request.response[56:], bench.sent()) == (True, records(10), [])


def test_ibsims_lone_active_flag_is_no_transfer(bench):
    request = bench.ask(get(method=Method.GET_TABLE))
    bench.receive(answer(*bench.sent(), b"\0\0\1"))
    assert (bench.ended, request.by_rmpp) == ([request], False)


@pytest.mark.parametrize("packet", [b"", b"\x01", bytes(23), b"\x02" + bytes(255)])
def test_what_is_no_mad_is_malformed(bench, packet):
    bench.receive(packet)
    assert bench.dropped == {"malformed": 1}


@given(st.lists(st.tuples(st.binary(max_size=300), st.booleans())))
def test_random_bytes_are_only_counted(packets):
    bench = Bench()
    for packet, returned in packets:
        bench.receive(b"\x01" * returned + packet, returned=returned)
    assert sum(bench.dropped.values()) >= sum(not returned for _, returned in packets)
    assert not bench.ended


_numbers = st.sampled_from([0, 1, 2, 3, 20, 65, 220, 221, 2**32 - 1])
_damage = st.tuples(
    st.sampled_from([0x12, 0x92, 0x14, 0x94]),
    st.integers(0, 5),
    st.integers(0, 7),
    _numbers,
    _numbers,
    st.sampled_from([24, 35, 36, 55, 56, 57, 255, 256, 256, 256, 300]),
    st.sampled_from([0, 0, 0, 0.3, 50]),
)


@given(st.lists(_damage, max_size=30), st.booleans())
def test_any_run_of_bad_segments_leaves_every_request_ended_once(damage, kernel_rmpp):
    bench = Bench([0x12, 0x14], kernel_rmpp=kernel_rmpp, unmatched=True, transfers=2)
    long_request = get(method=Method.GET_MULTI, data=table_data(records(9)))._replace(rmpp=True)
    requests = [bench.ask(get(method=Method.GET_TABLE), retries=1), bench.ask(long_request)]
    tids = dict(zip((0x12, 0x14), (packet[8:16] for packet in bench.sent()), strict=True))
    for method, type, flags, segment, length, size, pause in damage:
        header = bytes([1, *SA, method, 0, 0, 0, 0]) + tids[method & 0x7F]
        packet = _rmpp.with_header(header.ljust(300, b"\0"), type, flags, segment, length)
        bench.receive(packet[:size])
        bench.wait(pause)
    bench.wait(1000)
    assert sorted(map(id, bench.ended)) == sorted(map(id, requests))
    assert bench.router.deadline == float("inf")
