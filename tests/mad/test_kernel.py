"""The MAD layer on the kernel's own umad, between rxe0 and rxe1."""

import os
import queue

import pytest

import ibpy
from ibpy import mad
from ibpy.mad import Address, Drop, Mad, Method
from ibpy.mad._ports import check_access
from ibpy.sa import SAClient
from tests.mad.support import SA, get, records, table_data
from tests.waiting import eventually

pytestmark = pytest.mark.guest

VENDOR, OUI = (0x30, 1), 0x001405


@pytest.fixture(scope="module")
def ports():
    with mad.open("rxe0") as near, mad.open("rxe1:1") as far:
        yield near, far


def to(port):
    """By its IPv6 GID: the kernel looks for GIDs in a response's GRH, which IPv4 does not fill."""
    return Address(gid=port.status().gid)


def serve(port, answer, *, kind=SA, **options):
    def on_request(request, source):
        agent.send(answer(request), source)

    methods = Method.GET, Method.GET_TABLE, Method.GET_MULTI
    agent = port.agent(*kind, methods=methods, on_request=on_request, **options)
    return agent


def test_a_request_is_answered(ports):
    near, far = ports
    with (
        serve(far, lambda request: request.response(table_data(b"pong"))),
        near.agent(*SA) as agent,
    ):
        response = agent.request(get(tid=5), to(far), timeout=5)
    assert (response.tid, response.method, response.data[32:36]) == (5, 0x81, b"pong")


def test_a_vendor_request_goes_by_its_oui(ports):
    near, far = ports
    data = bytes(13) + OUI.to_bytes(3) + b"ping"
    with (
        serve(far, lambda request: request.response(request.data), kind=VENDOR, oui=OUI),
        near.agent(*VENDOR, oui=OUI) as agent,
    ):
        response = agent.request(Mad(*VENDOR, Method.GET, 1, data), to(far), timeout=5)
    assert response.data.startswith(data)


def test_the_kernel_answers_a_get_that_nobody_serves(ports):
    near, far = ports
    with near.agent(*SA) as agent:
        assert agent.request(get(), to(far), timeout=5).status == 0x000C


@pytest.mark.parametrize("answered", [0, 1, 2])
def test_one_id_is_sent_three_times_although_the_kernel_cannot_cancel(ports, answered):
    near, far = ports
    seen = queue.SimpleQueue()
    server = far.agent(*SA, methods=[Method.GET], on_request=lambda *request: seen.put(request))
    with server, near.agent(*SA) as agent:
        arrivals = []
        for attempt in range(3):
            future = agent.submit(get(tid=5), to(far), timeout=30, retries=0)
            arrivals.append(seen.get(timeout=30))
            assert attempt == 2 or future.cancel()
        duplicates = near.dropped()[Drop.DUPLICATE]
        for index in answered, *{0, 1, 2} - {answered}:
            request, source = arrivals[index]
            server.send(request.response(table_data(bytes([index]))), source)
        assert future.result(30).data[32] == answered
        eventually(lambda: near.dropped()[Drop.DUPLICATE] == duplicates + 2)


def test_an_unanswered_request_times_out(ports):
    near, far = ports
    silent = far.agent(*SA, methods=[Method.GET], on_request=lambda *_: None)
    with silent, near.agent(*SA) as agent, pytest.raises(ibpy.Timeout, match="GID fe80::.* not"):
        agent.request(get(), to(far), timeout=0.1, retries=1)


def test_a_send_that_the_kernel_refuses_fails_at_once(ports):
    near, far = ports
    with near.agent(*SA) as agent, pytest.raises(ibpy.VerbsError, match="cannot send a MAD"):
        agent.request(get(), to(far)._replace(gid_index=200), timeout=60)


@pytest.mark.parametrize("receiver", ["user", "auto"])
@pytest.mark.parametrize("sender", ["user", "auto"])
@pytest.mark.parametrize("count", [0, 10, 500])
def test_a_table_crosses_between_our_rmpp_and_the_kernels(ports, sender, receiver, count):
    near, far = ports
    payload = records(count)
    with (
        serve(far, lambda request: request.response(table_data(payload), rmpp=True), rmpp=sender),
        near.agent(*SA, rmpp=receiver) as agent,
    ):
        response = agent.request(get(method=Method.GET_TABLE), to(far), timeout=8, retries=0)
    assert response.rmpp
    assert response.data[32:] == payload


@pytest.mark.parametrize("server", ["user", "auto"])
@pytest.mark.parametrize("client", ["user", "auto"])
def test_a_long_request_gets_a_long_response(ports, client, server):
    near, far = ports
    payload = records(20)
    with (
        serve(far, lambda request: request.response(request.data + payload), rmpp=server),
        near.agent(*SA, rmpp=client) as agent,
    ):
        request = get(method=Method.GET_MULTI, data=table_data(payload))
        response = agent.request(request, to(far), timeout=8, retries=0)
    assert response.data[32:] == 2 * payload


def test_without_access_the_error_gives_the_udev_rule():
    os.seteuid(65534)
    try:
        with pytest.raises(ibpy.VerbsError, match='permission denied.*KERNEL=="umad\\*"'):
            mad._transports.umad.UmadTransport("rxe0:1")
    finally:
        os.seteuid(0)


def test_roce_ports_are_not_asked_about_an_sa():
    assert check_access() == []
    with SAClient("rxe0") as sa:
        assert not sa.has_sa
