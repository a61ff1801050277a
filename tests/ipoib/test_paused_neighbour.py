"""One of three nodes is stopped, as in a debugger."""

import signal
from contextlib import contextmanager

import pytest

from ibpy.ipoib import Namespace, _datapath
from ibpy.ipoib._pair import linked_pair
from tests.ipoib.traffic import daemon, drops, new_socket, ping, transfer
from tests.waiting import eventually


@pytest.fixture
def nodes(request, soft_fabric, monkeypatch):
    mode, layout = request.param
    monkeypatch.setattr(_datapath, "TX_TIMEOUT_SECONDS", 600)
    with (
        linked_pair("soft0", "soft0", mode=mode, layout=layout, qkey=None) as (a, b),
        Namespace() as namespace,
        daemon(namespace, 3, "--device=soft1", f"--mode={mode}") as c,
    ):
        ping(a, c.await_carrier().address, f"-Mdo -s{a.interface.mtu - 28}")
        yield a, b, c


@contextmanager
def paused(node):
    node.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        node.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    "nodes", [("datagram", "split-lazy"), ("connected", "shared")], indirect=True, ids=" ".join
)
def test_the_others_go_on_while_its_packets_wait_in_order(nodes):
    a, b, c = nodes
    messages = [b"%d" % number for number in range(100)]
    with new_socket(a, a.address) as sender, new_socket(c, c.address) as receiver:
        receiver.bind(("", 9000))
        with paused(c):
            for message in messages:
                for _ in range(3):  # together, more than the device or the credits allow for
                    sender.sendto(bytes(4000), (c.address, 9))
                sender.sendto(message, (c.address, 9000))
            transfer(a, b)
        assert [receiver.recv(9) for _ in messages] == messages


@pytest.mark.parametrize("nodes", [("connected", "split-lazy")], indirect=True, ids=" ".join)
def test_what_waits_for_a_connection_is_limited_and_ends_with_it(nodes):
    a, b, c = nodes
    with new_socket(a, a.address) as sender, paused(c):
        for _ in range(200):
            sender.sendto(bytes(60_000), (c.address, 9))
        transfer(a, b)
        assert 50 < drops(a, "send_queue_full") < 130
        c.process.kill()
        eventually(lambda: drops(a, "send_failed") == (4 << 20) // 60_100)
        transfer(a, b)
