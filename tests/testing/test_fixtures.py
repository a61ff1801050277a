"""The fixtures themselves, on each device."""

import socket

import ibpy

PATIENCE = 30
GRH = 40


def test_the_device_is_the_default_too(rdma_device, rdma_device_name):
    with ibpy.open() as default:
        assert default.name == rdma_device.name == rdma_device_name.partition(":")[0]


def test_an_rc_pair_carries_messages_both_ways(rc_pair):
    for sender, receiver in rc_pair, rc_pair[::-1]:
        inbox = receiver.pd.alloc(64)
        receiver.qp.post_recv(inbox)
        sender.qp.post_send(b"hello")
        (sent,), (received,) = sender.send_cq.wait(1, PATIENCE), receiver.recv_cq.wait(1, PATIENCE)
        assert sent.ok
        assert inbox.view[: received.byte_len] == b"hello"


def test_an_rc_pair_allows_reads_and_writes(rc_pair):
    a, b = rc_pair
    rights = ibpy.Access.LOCAL_WRITE | ibpy.Access.REMOTE_WRITE | ibpy.Access.REMOTE_READ
    target, copy = b.pd.alloc(5, rights), a.pd.alloc(5, rights)
    a.qp.post_write(b"there", target.remote)
    a.qp.post_read(copy, target.remote)
    a.send_cq.wait(2, PATIENCE)
    assert copy.view == b"there"


def test_the_ends_share_nothing(rc_pair):
    parts = [part for end in rc_pair for part in (end.qp, end.pd, end.send_cq, end.recv_cq)]
    assert len(set(map(id, parts))) == 8


def test_a_ud_pair_carries_a_datagram(ud_pair):
    a, b = ud_pair
    inbox = b.pd.alloc(GRH + 5)
    b.qp.post_recv(inbox)
    a.qp.post_send(b"hello", to=b.endpoint)
    (received,) = b.recv_cq.wait(1, PATIENCE)
    assert (received.src_qp, inbox.view[GRH:]) == (a.qp.qp_num, b"hello")


def test_an_ipoib_link_carries_tcp(ipoib_link):
    a, b = ipoib_link
    with (
        b.namespace.call(socket.create_server, (b.address, 0)) as server,
        a.namespace.call(socket.create_connection, server.getsockname(), PATIENCE) as client,
        server.accept()[0] as accepted,
    ):
        client.sendall(b"hello")
        assert accepted.recv(5) == b"hello"
    assert b.interface.stats()["rx_packets"] > 0
