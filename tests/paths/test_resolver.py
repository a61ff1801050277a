"""Whom the resolver asks, for how long, and that every caller gets the same path."""

import dataclasses
import threading
import time

import pytest

import ibpy
import ibpy.cm
from ibpy import QPType, _rdmacm
from ibpy._paths import resolver, subnet
from ibpy._paths.lookup import SA_TIMEOUT, SILENT_SA_TIMEOUT, Resolver
from ibpy._runtime import WaitQueue, run_blocking, time_left
from ibpy.lab._internal import own_queues
from ibpy.lab.soft import PortSpec, SoftFabric
from ibpy.mad import MemoryNetwork
from ibpy.sa import NoPath, SAClient
from ibpy.verbs._internal import PathCache, PathRequest
from tests.sa.fake_sa import SILENCE, FakeSA, gid_of
from tests.waiting import eventually


def new_qp(device, kind=QPType.RC):
    queues = own_queues(device)
    return queues.pop("pd").create_qp(kind, **queues)


@pytest.fixture
def infiniband(monkeypatch):
    """A resolver of its own, on a port whose SA is `fake`. `ports` are the MAD ports opened."""

    def open_port(_name):
        ports.append(network.attach(2))
        return ports[-1]

    def ask(lid=7, timeout=None, **fields):
        request = PathRequest(device.port, gid_of(2), gid_of(lid), **{"dlid": lid} | fields)
        return run_blocking(own.resolve(request, timeout, warn=False))

    monkeypatch.setattr(subnet.mad, "open", open_port)
    ports, own = [], Resolver()
    with (
        MemoryNetwork() as network,
        SoftFabric.create([PortSpec(guid=0x21, lid=2)]) as fabric,
        fabric.activated(),
        ibpy.open("soft0") as device,
    ):
        ask.fake, ask.ports, ask.resolver = FakeSA(network, 1), ports, own
        yield ask
        for client in own._subnet._clients.value.values():
            client.close()


def test_a_client_whose_port_has_failed_is_replaced(infiniband):
    for lid in 7, 8:
        assert infiniband(lid).sl_source == "sa"
        with pytest.raises(NoPath):
            infiniband(6000)
        infiniband.ports[-1]._driver.close()
    assert len(infiniband.ports) == 2


def test_a_silent_sa_gives_sl_0_in_time_but_only_to_a_caller_that_knows_the_lid(infiniband):
    infiniband.fake.trick = lambda _: SILENCE
    start = time.monotonic()
    path = infiniband(timeout=0.1)
    assert (path.sl_source, path.dlid) == ("default", 7)
    assert time.monotonic() - start < SA_TIMEOUT
    with pytest.raises(ibpy.Timeout, match="the SA gave no path"):
        infiniband(timeout=0.1, dlid=None)


def test_an_sa_that_was_silent_is_waited_for_only_briefly(infiniband, monkeypatch):
    allowed, answers = [], [False, False, True, True]

    async def query(request, deadline, fresh):
        allowed.append(time_left(deadline) > SILENT_SA_TIMEOUT)
        if not answers.pop(0):
            raise ibpy.Timeout("silent")
        return request.default_path()

    monkeypatch.setattr(infiniband.resolver._subnet, "query", query)
    for _ in range(4):
        infiniband()
    assert allowed == [True, False, False, True]


@pytest.fixture
def routes(monkeypatch):
    """Stands in for rdma_cm on soft0: a route has SL 5, and comes once `routes.ready` is set."""

    async def resolve_route(request, deadline):
        resolve_route.asked += 1
        while not resolve_route.ready.is_set():
            if not time_left(deadline):
                raise ibpy.Timeout("no route in time")
            await WaitQueue().until(lambda: None, time.monotonic() + 0.005)
        return dataclasses.replace(request.default_path(), sl=5, sl_source="route")

    resolve_route.asked, resolve_route.ready = 0, threading.Event()
    monkeypatch.setattr(_rdmacm, "is_available", lambda _: True)
    monkeypatch.setattr(_rdmacm, "resolve_route", resolve_route)
    monkeypatch.setattr(resolver._routes, "value", PathCache(3600))
    with ibpy.open("soft0") as resolve_route.device:
        yield resolve_route


def test_a_route_is_asked_for_once(routes):
    routes.ready.set()
    for _ in range(3):
        qp = new_qp(routes.device)
        qp.connect(qp.endpoint)
        assert (qp.path.sl_source, qp.query().sl) == ("route", 5)
    assert routes.asked == 1


def test_no_route_is_sl_0_and_is_waited_for_only_once(routes):
    for timeout in 0, None, None:
        qp = new_qp(routes.device)
        qp.connect(qp.endpoint, timeout=timeout)
        assert (qp.path.sl, qp.path.sl_source) == (0, "default")
    assert routes.asked == 2


def test_a_post_does_not_wait_for_a_route_and_later_ones_take_it(routes, monkeypatch):
    monkeypatch.setattr("ibpy._paths.lookup.ROUTE_TIMEOUT", 60)
    qp = new_qp(routes.device, QPType.UD)
    qp.post_send(b"early", to=qp.endpoint)
    assert qp.send_cq.wait(1, 60)[0].ok
    assert qp._destination_for_post(qp.endpoint).ah.path.sl_source == "default"
    routes.ready.set()
    eventually(lambda: qp._destination_for_post(qp.endpoint).ah.path.sl == 5)
    assert routes.asked == 1


@pytest.mark.rdma("rdma_cm", "ud")
def test_on_roce_the_same_two_ends_get_the_same_path_whoever_asks(rdma_device):
    if rdma_device.port.query().link_layer is not ibpy.LinkLayer.ETHERNET:
        pytest.skip("the port is InfiniBand")
    reliable, datagram = new_qp(rdma_device), new_qp(rdma_device, QPType.UD)
    host = str(reliable.endpoint.gid.ip)
    reliable.connect(reliable.endpoint, timeout=60)
    paths = [
        datagram.destination(datagram.endpoint, timeout=60).ah.path,
        datagram.pd.create_ah(datagram.endpoint, timeout=60).path,
    ]
    with SAClient(rdma_device) as sa:
        paths.append(sa.path(host))
    with ibpy.cm.listen((host, 0), device=rdma_device) as listener:
        for provider in "socket", "rdmacm":
            options = {"provider": provider, "device": rdma_device, "timeout": 60}
            with ibpy.cm.connect(listener.address, **options) as conn:
                # rdma_cm gives its own connection a flow label, and the link's rate.
                paths.append(dataclasses.replace(conn.path, flow_label=0, rate_gbps=None))
    assert reliable.path.sl_source == "route"
    assert paths == [reliable.path] * 5


@pytest.mark.guest
def test_a_plain_connect_takes_the_sl_of_the_vlans_priority_map():
    from tests.cm.support import ip

    ip("link add link veth0 name veth0.7 up type vlan id 7 egress-qos-map 0:3")
    try:
        ip("address add 203.0.113.7/24 dev veth0.7")
        with ibpy.open("rxe0") as device:
            gid = ibpy.Gid("203.0.113.7")
            [entry] = eventually(lambda: [e for e in device.port.gids() if e.gid == gid])
            qp = new_qp(device)
            qp.connect(dataclasses.replace(qp.endpoint, gid=gid), gid_index=entry.index, timeout=60)
            assert (qp.path.sl, qp.path.sl_source) == (3, "route")
    finally:
        ip("link delete veth0.7")
