"""Against rping, which rdma-core ships: C, with librdmacm's own queue pairs.

Each round, the client offers a buffer that the server reads, then one that it writes the same
bytes to. The server answers each offer with an empty one. `rping -V` compares the bytes.
"""

import shutil
import struct
from contextlib import suppress

import pytest

import ibpy
import ibpy.cm
from ibpy import Access
from tests.lab.soft.support import running
from tests.waiting import eventually

from .support import PATIENCE

pytestmark = [
    pytest.mark.rdma("rdma_cm"),
    pytest.mark.skipif(not shutil.which("rping"), reason="needs rping (rdmacm-utils)"),
]

OFFER = struct.Struct("!QII")
ROUNDS, SIZE = 3, 1000


def setup(conn):
    conn.context = conn.pd.alloc(OFFER.size)
    conn.qp.post_recv(conn.context)


def receive(conn):
    conn.recv_cq.wait(1, PATIENCE)
    address, rkey, length = OFFER.unpack(conn.context.view)
    conn.qp.post_recv(conn.context)
    return address, rkey, length


def complete(conn):
    conn.send_cq.wait(1, PATIENCE)


def rping(side, host, port):
    options = "-a", host, "-p", str(port), "-C", str(ROUNDS), "-S", str(SIZE), "-V", "-v"
    return running("rping", side, *options)


def test_an_ibpy_client_against_the_rping_server(rdmacm_net):
    net = rdmacm_net
    with net.listen() as free:
        address = free.address

    def connect():
        with suppress(ibpy.cm.Refused):
            return ibpy.cm.connect(address, **net.connecting(setup=setup, split_cqs=True))

    with rping("-s", *address) as server:
        with eventually(connect) as conn:
            source = conn.pd.alloc(SIZE, Access.REMOTE_READ)
            sink = conn.pd.alloc(SIZE, Access.REMOTE_WRITE)
            for number in range(ROUNDS):
                source.view[:] = f"ibpy-ping-{number}".encode().ljust(SIZE - 1, b".") + b"\0"
                for region in source, sink:
                    conn.qp.post_send(OFFER.pack(region.address, region.rkey, SIZE))
                    complete(conn)
                    receive(conn)
                assert sink.view == source.view
        output = server.communicate(timeout=PATIENCE)[0]
    assert output.count("server ping data: ibpy-ping-") == ROUNDS


def test_the_rping_client_against_an_ibpy_listener(rdmacm_net):
    listener = rdmacm_net.listen(provider="auto", setup=setup, split_cqs=True)
    attempts = 2 if rdmacm_net.device.startswith("siw") else 1  # see siw in docs/limits.md
    assert any(serve_rping(rdmacm_net, listener) for _ in range(attempts))


def serve_rping(net, listener):
    """Returns False if the client's first message never arrived. Any other failure raises."""
    with rping("-c", *listener.address) as client:
        conn = net.accept(listener)
        buffer = conn.pd.alloc(SIZE)
        for step, post in enumerate([conn.qp.post_read, conn.qp.post_write] * ROUNDS):
            try:
                address, rkey, length = receive(conn)
            except ibpy.Timeout:
                if step:
                    raise
                return False
            post(buffer, ibpy.RemoteRegion(address=address, rkey=rkey, length=length))
            complete(conn)
            conn.qp.post_send(bytes(OFFER.size))
            conn.send_cq.wait(1, PATIENCE, check=False)  # the client leaves on the last one
        output = client.communicate(timeout=PATIENCE)[0]
        assert conn.wait_disconnect(PATIENCE) == "the peer closed the connection"
    assert (client.returncode, output.count("ping data: rdma-ping-")) == (0, ROUNDS)
    return True
