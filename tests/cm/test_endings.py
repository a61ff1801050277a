"""How a connection ends other than by `close`, and what its user is then told."""

import pytest

import ibpy
from ibpy import Access, QPState

from .support import PATIENCE, carries


def write_with_a_stale_key(client, server):
    region = server.pd.alloc(64, Access.REMOTE_WRITE)
    stale = region.remote
    region.close()
    client.qp.post_write(b"late", stale)


@pytest.mark.parametrize("polls", [True, False], ids=["polled", "never polled"])
def test_a_failed_queue_pair_disconnects_both_ends_with_the_cause(net, polls):
    client, server = net.pair()
    write_with_a_stale_key(client, server)
    if polls:
        client.send_cq.wait(1, PATIENCE, check=False)
    reasons = [conn.wait_disconnect(PATIENCE) for conn in (client, server)]
    if client.device.transport is ibpy.Transport.IWARP:  # siw tells neither end why
        return
    assert "the queue pair failed: RDMA_WRITE failed with REM_ACCESS_ERR" in reasons[0]
    assert "the queue pair failed" in reasons[1]
    with pytest.raises(ibpy.CompletionError, match="connection to .* is over, since the queue"):
        server.recv_cq.wait(1, PATIENCE)


def test_a_queue_pair_that_its_user_fails_disconnects(net):
    client, server = net.pair()
    client.qp.modify(QPState.ERR)
    assert client.wait_disconnect(PATIENCE)
    assert server.wait_disconnect(PATIENCE)


@pytest.mark.parametrize("how", ["wait", "check"])
def test_a_flush_says_that_the_peer_left_and_names_it(net, how):
    client, server = net.pair()
    assert carries(client, server)
    server.close()
    done = ibpy.Completions(1)
    with pytest.raises(ibpy.CompletionError) as caught:  # noqa: PT012
        if how == "wait":
            client.recv_cq.wait(1, PATIENCE)
        while not client.recv_cq.poll_into(done):
            pass
        done.check()
    assert "the peer at {}:{} has left".format(*client.peer) in str(caught.value)
    assert "reset()" not in str(caught.value)


def test_a_device_that_fails_ends_its_connections(net, faults):
    client, _ = net.pair()
    faults.on(net.client_device).fail_device()
    assert client.wait_disconnect(PATIENCE)
    assert client.disconnect_reason != "the peer closed the connection"
