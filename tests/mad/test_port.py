"""Agents on a running port: threads, asyncio, closing and bad arguments."""

import asyncio
import os
import random
import signal
import threading
import time

import pytest

import ibpy
from ibpy import mad
from ibpy.mad import Address, Drop, Mad, MemoryNetwork, Method
from tests.mad.support import SA, get, records, table_data
from tests.waiting import eventually

SERVER, NOBODY = Address(1), Address(9)


@pytest.fixture
def network():
    with MemoryNetwork() as network:
        yield network


@pytest.fixture
def server(network):
    def on_request(request, source):
        if request.method == Method.GET_TABLE:
            agent.send(request.response(table_data(records(request.modifier)), rmpp=True), source)
        else:
            agent.send(request.response(request.data), source)

    port = network.attach(1)
    agent = port.agent(*SA, methods=[Method.GET, Method.GET_TABLE], on_request=on_request)
    return port


@pytest.fixture
def port(network, server):
    return network.attach(2)


@pytest.fixture
def agent(port):
    return port.agent(*SA)


def echo(agent, text=b"hello", **options):
    return agent.request(get(data=table_data(text)), SERVER, **options).data[32:].rstrip(b"\0")


def test_a_response_carries_the_callers_own_id(agent):
    assert agent.request(get(tid=5), SERVER).tid == 5


def test_retries_get_through_loss(network, agent):
    network.loss = 0.3
    texts = [b"%d" % number for number in range(20)]
    assert [echo(agent, text, timeout=0.02, retries=500) for text in texts] == texts


def test_a_table_crosses_a_bad_network(network, agent):
    network.loss, network.duplication, network.reordering = 0.02, 0.1, 0.3
    request = get(method=Method.GET_TABLE)._replace(modifier=1000)
    response = agent.request(request, SERVER, retries=20)
    assert (response.rmpp, response.data[32:]) == (True, records(1000))


def test_cancelling_frees_the_id_at_once(agent):
    for _ in range(2):
        assert agent.submit(get(tid=5), NOBODY, timeout=60).cancel()
    assert agent.request(get(tid=5), SERVER).tid == 5


def test_other_threads_run_during_a_wait_that_ends_on_time(agent):
    answers = []
    other = threading.Timer(0.01, lambda: answers.append(echo(agent)))
    other.start()
    start = time.monotonic()
    with pytest.raises(ibpy.Timeout, match="LID 9 did not answer"):
        agent.request(get(), NOBODY, timeout=0.2, retries=0)
    assert 0.2 <= time.monotonic() - start < 5
    other.join()
    assert answers == [b"hello"]


def test_ctrl_c_ends_a_wait_and_frees_its_id(agent):
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        agent.request(get(tid=5), NOBODY, timeout=60)
    assert agent.request(get(tid=5), SERVER).tid == 5


def test_asyncio_requests_run_together_and_can_be_cancelled(agent):
    async def main():
        stuck = asyncio.create_task(agent.request_async(get(tid=500), NOBODY, timeout=60))
        responses = await asyncio.gather(*(agent.request_async(get(n), SERVER) for n in range(99)))
        stuck.cancel()
        await asyncio.wait([stuck])
        return [r.tid for r in [*responses, await agent.request_async(get(tid=500), SERVER)]]

    assert asyncio.run(main()) == [*range(99), 500]


@pytest.mark.parametrize("closer", ["agent", "port", "network"])
def test_closing_wakes_a_waiter_and_refuses_new_requests(agent, closer, request):
    future = agent.submit(get(), NOBODY, timeout=60)
    for _ in range(2):
        request.getfixturevalue(closer).close()
    assert isinstance(future.exception(30), ibpy.ClosedError)
    with pytest.raises(ibpy.ClosedError, match="memory:2"):
        echo(agent)


def test_closing_a_port_ends_its_thread(port):
    port.close()
    assert "ibpy-mad-memory:2" not in [thread.name for thread in threading.enumerate()]


def test_a_closed_agent_gives_its_methods_up(port):
    options = {"methods": [Method.GET], "on_request": print}
    with port.agent(*SA, **options), pytest.raises(ibpy.InvalidArgument, match="already serves"):
        port.agent(*SA, **options)
    assert not port.agent(*SA, **options).closed


def test_the_port_outlives_a_handler_that_raises_or_blocks(network, server, agent, caplog):
    def wait_in_a_handler(*_):
        blocker.request(get(), NOBODY)

    blocker = server.agent(*SA, methods=[Method.SET], on_request=wait_in_a_handler)
    agent.send(get(method=Method.SET), SERVER).result()
    assert echo(agent) == b"hello"
    assert "a callback cannot wait" in caplog.text


def test_the_port_outlives_random_bytes_and_cut_mads(network, port, agent, caplog):
    noise = random.Random(1)
    whole = Mad(*SA, 0x92, 0x35, b"\1\1\7" + bytes(229)).pack()
    packets = [noise.randbytes(noise.randrange(300)) for _ in range(2000)]
    packets += [b"\1\3\2" + packet for packet in packets] + [whole[:n] for n in range(257)]
    for packet in packets:
        network.inject(packet, from_lid=1, to_lid=2)
    eventually(lambda: sum(port.dropped().values()) == len(packets))
    assert min(port.dropped()[why] for why in (Drop.MALFORMED, Drop.NO_AGENT, Drop.NO_REQUEST))
    assert (echo(agent), caplog.text) == (b"hello", "")


def test_a_forked_child_cannot_use_its_parents_port(port, agent):
    if (child := os.fork()) == 0:
        try:
            echo(agent)
        except ibpy.ClosedError as error:
            port.close()
            os._exit("parent process" not in str(error))
        finally:
            os._exit(2)
    assert (os.waitpid(child, 0)[1], echo(agent)) == (0, b"hello")


@pytest.mark.parametrize(
    ("request_", "to", "options", "words"),
    [
        (get()._replace(mgmt_class=4), SERVER, {}, "cannot send a MAD of class 0x04"),
        (get(method=0x81), SERVER, {}, "is a response"),
        (get()._replace(attribute=1 << 16), SERVER, {}, "attribute must be from 0 to 65535"),
        (get(data=bytes(16 << 20)), SERVER, {}, "over the agent's limit"),
        (get(), Address(1, sl=16), {}, "sl must be from 0 to 15"),
        (get(), Address(gid="fe80:"), {}, "is not a GID"),
        (get(), SERVER, {"timeout": float("nan")}, "timeout must be above 0"),
        (get(), SERVER, {"retries": -1}, "retries must be from 0"),
    ],
)
def test_a_bad_request_is_refused(agent, request_, to, options, words):
    with pytest.raises(ibpy.InvalidArgument, match=words):
        agent.submit(request_, to, **options)


def test_only_some_classes_have_long_messages(port):
    with pytest.raises(ibpy.InvalidArgument, match="no RMPP"):
        port.agent(4, 1).send(Mad(4, 1, Method.SET, 1, bytes(233)), SERVER)


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (SA, {"methods": [1]}, "both methods= and on_request="),
        (SA, {"methods": [0x81], "on_request": print}, "lists requests"),
        (SA, {"rmpp": "kernel"}, "rmpp must be"),
        ((0x30, 1), {}, "need oui="),
        ((256, 1), {}, "mgmt_class must be"),
    ],
)
def test_a_bad_agent_is_refused(port, kind, options, words):
    with pytest.raises(ibpy.InvalidArgument, match=words):
        port.agent(*kind, **options)


def test_an_unknown_port_is_named():
    with pytest.raises(ibpy.NoDevice, match="no umad port 'absent9'"):
        mad.open("absent9")
