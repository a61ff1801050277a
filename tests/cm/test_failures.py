"""Bad input and absent peers: a specific error, in time, with nothing left behind."""

import errno
import gc
import os
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ibpy
import ibpy.cm
from ibpy.cm import _addresses
from tests.leaks import nothing_left_behind
from tests.processes import in_fork

from .support import PATIENCE, carries, raise_descriptor_limit, scaled

SOMEWHERE = ("127.0.0.1", 7471)


async def coroutine(conn):
    pass


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("192.0.2.2:7471", ("192.0.2.2", 7471)),
        (" node1:0x1d2f\r\n", ("node1", 7471)),
        ("[2001:db8::1]:7471", ("2001:db8::1", 7471)),
        (":7471", ("", 7471)),
        (["[::1]", "7471"], ("::1", 7471)),
        (("::1", 7471, 0, 0), ("::1", 7471)),
    ],
)
def test_ordinary_spellings_of_an_address(text, parts):
    assert _addresses.split(text, lowest_port=1) == parts


@pytest.mark.parametrize("call", [ibpy.cm.connect, ibpy.cm.listen])
@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"address": "node1"}, ibpy.InvalidArgument, "host:port"),
        ({"address": "2001:db8::1:7471"}, ibpy.InvalidArgument, r"\[IPv6\]:port"),
        ({"address": 7471}, ibpy.InvalidArgument, "host:port"),
        ({"address": ("::1", 65536)}, ibpy.InvalidArgument, "to 65535"),
        ({"address": ("a" * 300, 7471)}, ibpy.cm.Unreachable, "not a host name"),
        ({"provider": "tcp"}, ibpy.InvalidArgument, "auto, rdmacm or socket"),
        ({"private_data": bytes(189)}, ibpy.InvalidArgument, "at most (48|188) bytes, not 189"),
        ({"private_data": "text"}, TypeError, "must be bytes"),
        ({"setup": coroutine}, TypeError, "plain function"),
        ({"secret": ""}, ibpy.InvalidArgument, "secret is empty"),
        ({"secret": "x", "provider": "rdmacm"}, ibpy.InvalidArgument, "cannot check a secret"),
        ({"max_send": 1}, TypeError, "'max_send'.* max_send_wr"),
        ({"sl": 16}, ibpy.InvalidArgument, "sl must be from 0 to 15"),
        ({"pd": "mine"}, TypeError, "ProtectionDomain"),
        ({"device": "nosuch0"}, ibpy.VerbsError, "nosuch0|libibverbs"),
    ],
)
def test_bad_arguments_are_named(call, arguments, error, words):
    with pytest.raises(error, match=words):
        call(**{"address": SOMEWHERE} | arguments)


def test_a_client_may_send_less_private_data_than_a_listener():
    with pytest.raises(ibpy.InvalidArgument, match="at most 48 bytes, not 49"):
        ibpy.cm.connect(SOMEWHERE, private_data=bytes(49))


def test_a_source_that_is_not_ours_is_named():
    with pytest.raises(ibpy.InvalidArgument, match="address of this host, not '203.0.113.9'"):
        ibpy.cm.connect(SOMEWHERE, source="203.0.113.9")


def test_resources_of_two_devices_cannot_be_mixed(rdma_device):
    with (
        ibpy.open(rdma_device.name) as other,
        rdma_device.alloc_pd() as pd,
        pytest.raises(ibpy.InvalidArgument, match="send_cq was made on another open device"),
    ):
        ibpy.cm.connect(SOMEWHERE, pd=pd, send_cq=other.create_cq(1))


def test_a_listener_that_could_serve_nobody_fails_at_once(net):
    with pytest.raises(ibpy.InvalidArgument, match="allows at most"):
        net.listen(max_send_wr=2**30)
    with pytest.raises(ibpy.VerbsError, match="203.0.113.9") as caught:
        ibpy.cm.listen(("203.0.113.9", 0), **net.listening())
    assert caught.value.errno == errno.EADDRNOTAVAIL


@pytest.mark.parametrize("provider", [None, "auto"])
def test_nobody_listening(net, provider):
    net.pair()
    listener = net.listen()
    listener.close()
    words = "cannot connect to {}:{}: no".format(*listener.address)
    with nothing_left_behind(), pytest.raises(ibpy.cm.Refused, match=words) as caught:
        net.connect(listener, provider=provider or net.provider)
    assert isinstance(caught.value, ConnectionRefusedError)
    assert caught.value.errno == errno.ECONNREFUSED


def test_a_listener_that_never_answers_costs_only_the_timeout(net):
    release = threading.Event()
    net.pair()
    listener = net.listen(setup=lambda conn: (release.wait(PATIENCE), conn.close()))
    with nothing_left_behind():
        start = time.monotonic()
        with pytest.raises(ibpy.Timeout, match=r"cannot connect to .* after 0.5 s while \w+ing"):
            net.connect(listener, timeout=0.5)
        assert 0.5 <= time.monotonic() - start < 4  # siw's own limit is 5 s
        release.set()


@pytest.mark.guest
@pytest.mark.parametrize("provider", ["rdmacm", "auto"])
def test_an_unreachable_host(provider):
    with pytest.raises(ibpy.cm.Unreachable, match="nothing answers at that address") as caught:
        ibpy.cm.connect(("192.0.2.77", 7471), provider=provider, timeout=PATIENCE)
    assert caught.value.errno == errno.EHOSTUNREACH


@pytest.mark.guest
@pytest.mark.parametrize("provider", ["rdmacm", "socket", "auto"])
def test_a_network_without_a_route(provider):
    with pytest.raises(ibpy.cm.Unreachable, match="203.0.113.77"):
        ibpy.cm.connect(("203.0.113.77", 7471), provider=provider, timeout=PATIENCE)


@pytest.mark.guest
def test_a_timeout_ends_an_iwarp_connect_that_blocks_in_the_kernel():
    start = time.monotonic()
    with pytest.raises(ibpy.Timeout):
        ibpy.cm.connect(("198.51.100.77", 7471), timeout=0.5)
    assert time.monotonic() - start < 10


def live_blocks():
    gc.collect()
    sys._clear_type_cache()  # it keeps the last few thousand attribute names
    return sys.getallocatedblocks()


@pytest.mark.parametrize("cycles", scaled(1000, 4))
def test_connecting_and_closing_leaks_nothing(net, cycles):
    listener = net.listen()

    def cycle(number):
        with (
            ibpy.cm.connect(listener.address, **net.connecting()) as client,
            listener.accept(PATIENCE) as server,
        ):
            assert carries(client, server)
            (client, server)[number % 2].close()

    cycle(0)
    blocks = live_blocks()
    with nothing_left_behind():
        for number in range(cycles):
            cycle(number)
    assert live_blocks() - blocks < 500


@pytest.mark.parametrize("clients", scaled(200, 8))
def test_many_clients_at_once_are_all_served(net, clients):
    raise_descriptor_limit()
    listener, together = net.listen(), threading.Barrier(clients)

    def connect(number):
        together.wait()
        return net.connect(listener, private_data=str(number).encode(), timeout=5 * PATIENCE)

    with ThreadPoolExecutor(clients) as pool:
        connected = list(pool.map(connect, range(clients)))
    servers = {int(conn.private_data): conn for conn in (net.accept(listener) for _ in connected)}
    assert all(carries(conn, servers[n], str(n).encode()) for n, conn in enumerate(connected))


def test_running_out_of_descriptors_is_an_error_of_ibpy_at_every_step(net):
    def attempts():
        listener, errors = net.listen(), []
        net.connect(listener)
        for spare in range(12):
            resource.setrlimit(resource.RLIMIT_NOFILE, (lowest_free() + spare, hard))
            for attempt in net.listen, lambda: net.connect(listener, timeout=0.2):
                try:
                    attempt().close()
                except OSError as error:
                    errors.append((isinstance(error, ibpy.Error), error.errno))
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        return errors

    def lowest_free():
        os.close(fd := os.dup(0))
        return fd

    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    errors = in_fork(attempts)
    assert (True, errno.EMFILE) in errors
    assert all(is_ours for is_ours, _ in errors)
