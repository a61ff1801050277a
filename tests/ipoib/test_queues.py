"""Several queues, reads from TUN that are sent in place, and the SRQ of connected mode."""

import socket
from contextlib import ExitStack

import pytest

import ibpy
from ibpy.completion import LAYOUTS, STRATEGIES
from ibpy.ipoib import Interface
from ibpy.ipoib._pair import linked_pair, node
from tests.ipoib.traffic import Transfer, arrives, new_socket, ping, transfer
from tests.waiting import eventually

FLOWS, ROUNDS, BURST = 24, 5, 20


def open_queues(end):
    return list(end.interface._datapath._queues.values())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_flows_spread_over_the_queues_and_keep_their_order(soft_fabric, layout, strategy):
    options = {"queues": 3, "layout": layout, "strategy": strategy}
    with linked_pair("soft0", "soft1", **options) as (a, b), ExitStack() as stack:
        flows = []
        for port in range(5000, 5000 + FLOWS):
            flows.append([stack.enter_context(new_socket(end, end.address)) for end in (a, b)])
            for each, other in zip(flows[-1], (b, a), strict=True):
                each.bind(("", port))
                each.connect((other.address, port))
        burst = [number.to_bytes(1000) for number in range(BURST)]
        for _ in range(ROUNDS):
            for message in burst:
                for sender, _ in flows:
                    sender.send(message)
            for flow in flows:
                arrived = [flow[1].recv(2000) for _ in burst]
                assert (sorted(arrived) if strategy == "softirq" else arrived) == burst
                flow.reverse()
        assert sum(each.queue.sent > BURST for each in open_queues(a)) > 1


@pytest.mark.rdma
@pytest.mark.parametrize("mode", [None, "connected"])
def test_streams_both_ways_arrive_intact_on_several_queues(devices, mode):
    with linked_pair(*devices, queues=2, mode=mode) as (a, b), ExitStack() as stack:
        for source, sink in 2 * [(a, b), (b, a)]:
            stack.enter_context(Transfer(source, sink, size=1 << 20))


def test_a_broadcast_from_any_queue_does_not_come_back(soft_fabric):
    with linked_pair("soft0", "soft1", queues=4) as (a, b), new_socket(b, b.address) as receiver:
        receiver.bind(("", 9))
        for _ in range(FLOWS):
            with new_socket(a, a.address) as sender:
                sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
                eventually(lambda: arrives(sender, ("203.0.113.255", 9), receiver))
        assert a.interface.stats()["rx_packets"] < FLOWS


def test_the_failure_of_any_queue_is_mended(soft_fabric):
    with linked_pair("soft0", "soft1", queues=2) as (a, b):
        open_queues(a)[1].qp.modify(ibpy.QPState.ERR)
        for port in range(FLOWS):
            with new_socket(a, a.address) as sender:
                sender.sendto(b"?", (b.address, 1 + port))
        eventually(lambda: a.interface.stats()["restarts"])
        transfer(a, b)


def test_reads_that_wait_for_a_slow_port_are_not_overwritten(soft_faults):
    with linked_pair("soft0", "soft1", queue_depth=8) as (a, b):
        soft_faults.impair(delay=0.001)
        transfer(a, b, 8 << 20)
        assert not [reason for reason in b.interface.stats()["drops"] if reason.startswith("bad")]


def test_no_queues_is_refused():
    with pytest.raises(ibpy.InvalidArgument, match="queues must be from 1 to 64"):
        Interface("ib0", queues=0)


@pytest.mark.rdma("srq", "direct_connect")
def test_a_connection_locks_under_a_mebibyte_and_leaves_the_srq_whole(devices):
    with linked_pair(*devices, mode="connected") as (a, b):
        for _ in range(3):
            ping(a, b.address, "-s60000 -Mdo")
            _, srq, connection = eventually(lambda: open_queues(b)[2:] and open_queues(b))
            assert len(connection.region) < 1 << 20
            with Transfer(a, b) as running:
                running.flows()
                connection.qp.modify(ibpy.QPState.ERR)
                eventually(lambda: connection.queue.closed)  # noqa: B023
        with pytest.raises(ibpy.QueueFull):
            srq.qp.post_recv(srq.region[:1])


def test_many_senders_share_the_srq(soft_fabric):
    with ExitStack() as stack:
        sink, *sources = (
            stack.enter_context(node("soft0", n, mode="connected")) for n in range(1, 7)
        )
        for source in sources:
            ping(source, sink.address, "-s60000 -Mdo")
        for source in sources:
            stack.enter_context(Transfer(source, sink, size=16 << 20))
        assert len(sink.interface.status()["connections"]) == len(sources)
