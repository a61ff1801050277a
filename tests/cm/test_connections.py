"""What every provider does, on every device that supports it."""

import dataclasses
import errno
import gc
import itertools
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress

import pytest

import ibpy
import ibpy.cm
from ibpy import Access, QPState, Status
from ibpy._conformance.links import skipped_if_lacking
from tests.leaks import interrupt_everywhere, no_new_threads, nothing_left_behind
from tests.processes import forked
from tests.waiting import eventually

from .support import EMULATED, PATIENCE, carries, post_receive

EVERY_RIGHT = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_READ


def test_both_ends_get_a_ready_queue_pair(net):
    listener = net.listen()
    client, server = net.connect(listener), net.accept(listener)
    assert carries(client, server)
    assert carries(server, client)
    for conn in client, server:
        assert (conn.provider, conn.fallback_reason) == (net.provider, None)
        assert (conn.qp.state, conn.disconnect_reason) == (QPState.RTS, None)
        assert conn.send_cq is conn.recv_cq is conn.qp.send_cq
    assert client.peer == listener.address
    assert (client.device.name, server.device.name) == (net.client_device, net.device)
    assert (client.path.sgid, client.path.dgid) == (server.path.dgid, server.path.sgid)


def test_a_mebibyte_is_written_and_read_back_with_many_reads_at_once(net):
    def offer_memory(conn):
        conn.context = conn.pd.alloc("1MiB", EVERY_RIGHT)
        conn.reply = conn.context.remote.pack()

    client, server = net.pair({"setup": offer_memory})
    remote, data = ibpy.RemoteRegion.unpack(client.private_data), os.urandom(1 << 20)
    back = client.pd.alloc(len(data))
    client.qp.post_write(client.pd.register(bytearray(data)), remote)
    for start in range(0, len(data), 1 << 15):
        part = slice(start, start + (1 << 15))
        client.qp.post_read(back[part], remote[part])
    client.send_cq.wait(33, PATIENCE)
    assert server.context.view == data == back.view


def test_the_listener_may_reach_the_clients_memory_too(net):
    client, server = net.pair()
    assert carries(client, server)
    theirs, ours = client.pd.register(bytearray(b"ab"), EVERY_RIGHT), server.pd.alloc(1)
    server.qp.post_write(b"x", theirs.remote[:1])
    server.qp.post_read(ours, theirs.remote[1:])
    server.send_cq.wait(2, PATIENCE)
    assert (bytes(theirs.view), bytes(ours.view)) == (b"xb", b"b")


@pytest.mark.parametrize(
    ("request_", "reply"), [(b"", b""), (b"a\0\0", b"\0"), (b"q" * 48, b"r" * 188)], ids=len
)
def test_private_data_arrives_with_its_exact_length(net, request_, reply):
    client, server = net.pair({"private_data": reply}, private_data=bytearray(request_))
    assert (server.private_data, client.private_data) == (request_, reply)


def test_setup_runs_once_at_each_end_before_anything_can_be_sent(net):
    seen = []

    def setup(conn):
        seen.append((conn, conn.qp.state, conn.private_data, threading.current_thread()))

    client, server = net.pair({"setup": setup}, setup=setup, private_data=b"hi")
    assert [entry[:3] for entry in seen] == [
        (client, QPState.INIT, b""),
        (server, QPState.INIT, b"hi"),
    ]
    assert seen[0][3] is threading.current_thread()


def test_a_reject_carries_its_reason_and_the_listener_carries_on(net):
    def choosy(conn):
        if conn.private_data != b"friend":
            raise ibpy.cm.Reject("für Fremde\x1b[2J geschlossen")

    listener = net.listen(setup=choosy)
    with pytest.raises(ibpy.cm.Rejected, match=r"rejected .*: für Fremde\\x1b\[2J") as caught:
        net.connect(listener)
    assert caught.value.reason == "für Fremde\x1b[2J geschlossen"
    net.connect(listener, private_data=b"friend")
    assert net.accept(listener).private_data == b"friend"


def test_a_bug_in_the_listeners_setup_is_logged_there_and_not_shown_to_the_client(net, caplog):
    listener = net.listen(setup=lambda conn: {}["password"])
    with pytest.raises(ibpy.cm.Rejected, match="the listener's setup failed$"):
        net.connect(listener)
    assert "KeyError: 'password'" in caplog.text


def test_an_error_in_the_clients_setup_reaches_the_caller_unchanged(net):
    mine, seen = ibpy.cm.Refused(errno.ECONNREFUSED, "another service"), []

    def setup(conn):
        seen.append(conn)
        raise mine

    with pytest.raises(ibpy.cm.Refused) as caught:
        net.connect(net.listen(), setup=setup, provider="auto")
    assert caught.value is mine
    assert mine.strerror == "another service"
    assert [conn.qp.closed for conn in seen] == [True]


def test_a_slow_setup_holds_up_no_other_client(net):
    entered, release = threading.Event(), threading.Event()

    def setup(conn):
        if conn.private_data == b"slow":
            entered.set()
            release.wait(PATIENCE)

    listener = net.listen(setup=setup)
    slow = threading.Thread(target=net.connect, args=[listener], kwargs={"private_data": b"slow"})
    slow.start()
    assert entered.wait(PATIENCE)
    net.connect(listener, private_data=b"quick")
    assert net.accept(listener).private_data == b"quick"
    release.set()
    slow.join()
    assert net.accept(listener).private_data == b"slow"


def test_each_connection_has_its_own_pd_and_closes_it(net):
    listener = net.listen(split_cqs=True)
    net.connect(listener), net.connect(listener)
    first, second = net.accept(listener), net.accept(listener)
    assert first.pd is not second.pd
    assert first.send_cq is not first.recv_cq
    first.close()
    assert all(each.closed for each in (first, first.qp, first.pd, first.send_cq, first.recv_cq))
    assert not second.pd.closed


def test_the_callers_pd_cqs_and_depths_are_used_and_outlive_the_connection(net, rdma_device):
    pd, sends, receives = rdma_device.alloc_pd(), *(rdma_device.create_cq(64) for _ in "sr")
    shape = {"max_send_wr": 7, "max_recv_wr": 9, "max_send_sge": 3, "max_inline_data": 16}
    with pd.create_qp(ibpy.QPType.RC, send_cq=sends, recv_cq=receives) as usual:
        shape["max_inline_data"] = min(16, usual.max_inline_data)
    client, server = net.pair({"pd": pd, "send_cq": sends, "recv_cq": receives, **shape})
    assert (server.pd, server.send_cq, server.recv_cq) == (pd, sends, receives)
    assert {name: getattr(server.qp, name) for name in shape} == shape
    assert carries(client, server)
    server.close()
    assert [each.closed for each in (server.qp, pd, sends, receives)] == [True, False, False, False]
    for each in pd, sends, receives:
        each.close()


@pytest.mark.rdma("srq")
def test_clients_can_share_a_receive_queue(net, rdma_device):
    with rdma_device.alloc_pd() as pd, rdma_device.create_cq(16) as cq:
        srq, memory = pd.create_srq(4), pd.alloc(2)
        for slot in 0, 1:
            srq.post_recv(memory[slot : slot + 1])
        listener = net.listen(srq=srq, recv_cq=cq, setup=None)
        for letter in b"a", b"b":
            net.connect(listener).qp.post_send(letter)
        servers = {net.accept(listener).qp.qp_num for _ in "ab"}
        assert {done.qp_num for done in cq.wait(2, PATIENCE)} == servers
        assert sorted(memory.view) == list(b"ab")


def test_type_of_service_and_sl_reach_the_queue_pair(net, rdma_device):
    if rdma_device.port.query().lid:
        pytest.skip("within an InfiniBand subnet packets have no traffic class")
    client, server = net.pair(traffic_class=0x68, sl=5)
    assert (client.path.traffic_class, client.path.sl, client.path.sl_source) == (
        0x68,
        5,
        "override",
    )
    if client.device.transport is not ibpy.Transport.IWARP:
        with skipped_if_lacking():
            assert client.qp.query().traffic_class == server.qp.query().traffic_class == 0x68


@pytest.mark.rdma("rdma_cm")
def test_the_sl_comes_from_the_route(net):
    assert [conn.path.sl_source for conn in net.pair()] == ["route", "route"]


@pytest.mark.rdma("direct_connect")  # iWARP has no RNR: it ends the connection
def test_a_send_waits_for_a_receive_that_is_posted_100_ms_late(net):
    client, server = net.pair({"setup": None}, setup=None)
    for sender, receiver in (client, server), (server, client):
        late = threading.Timer(0.1, post_receive, [receiver])
        late.start()
        assert carries(sender, receiver)
    with skipped_if_lacking():
        assert client.qp.query().min_rnr_timer == server.qp.query().min_rnr_timer == 12


@pytest.mark.rdma("direct_connect")
def test_exhausted_rnr_retries_say_that_no_receive_was_posted(net):
    client, _ = net.pair({"setup": None}, rnr_retry=1)
    client.qp.post_send(b"anyone?")
    with pytest.raises(ibpy.CompletionError, match="receive") as caught:
        client.send_cq.wait(1, PATIENCE)
    assert caught.value.completions[0].status is Status.RNR_RETRY_EXC_ERR


# Disconnecting


@pytest.mark.parametrize("leaver", [0, 1], ids=["client", "listener"])
def test_the_other_end_is_told_and_its_waiters_wake(net, leaver):
    pair, calls = net.pair(), queue.SimpleQueue()
    leaves, stays = pair[leaver], pair[1 - leaver]
    stays.on_disconnect(lambda conn: calls.put((conn, threading.current_thread())))
    leaves.close()
    [flushed] = stays.recv_cq.wait(1, PATIENCE, check=False)
    assert (flushed.wr_id, flushed.status) == (1, Status.WR_FLUSH_ERR)
    assert stays.wait_disconnect(PATIENCE) == "the peer closed the connection"
    assert leaves.disconnect_reason == "closed at this end"
    conn, thread = calls.get(timeout=PATIENCE)
    assert conn is stays
    assert thread is not threading.current_thread()
    stays.close()
    stays.on_disconnect(lambda conn: calls.put("set late"))
    assert calls.get(timeout=PATIENCE) == "set late"
    assert calls.empty()


def test_a_callback_may_close_things_and_connect_again(net, caplog):
    listener, again = net.listen(), queue.SimpleQueue()
    client, server = net.connect(listener), net.accept(listener)

    def reconnect(conn):
        conn.close()
        again.put(net.connect(listener))

    client.on_disconnect(lambda conn: 1 / 0)
    client.on_disconnect(reconnect)
    server.close()
    assert carries(again.get(timeout=PATIENCE), net.accept(listener))
    eventually(lambda: "ZeroDivisionError" in caplog.text)


def test_a_callback_that_found_no_thread_runs_at_close(net, caplog):
    listener, ended = net.listen(), queue.SimpleQueue()
    client, server = net.connect(listener), net.accept(listener)
    server.on_disconnect(ended.put)
    with no_new_threads():
        client.close()
        eventually(lambda: "cannot start a thread" in caplog.text)
    server.close()
    assert ended.get(timeout=PATIENCE) is server


def test_a_callback_set_in_setup_runs_when_the_handshake_fails(net):
    def refuse(conn):
        raise ibpy.cm.Reject

    ended = queue.SimpleQueue()
    with pytest.raises(ibpy.cm.Rejected):
        net.pair({"setup": refuse}, setup=lambda conn: conn.on_disconnect(ended.put))
    assert ended.get(timeout=PATIENCE).disconnect_reason == "the handshake failed"


def test_what_a_client_sent_before_it_left_can_still_be_read(net):
    listener = net.listen()
    with net.connect(listener) as client:
        client.qp.post_send(b"bye")
        client.send_cq.wait(1, PATIENCE)
    server = net.accept(listener)
    server.wait_disconnect(PATIENCE)
    assert server.recv_cq.wait(1, PATIENCE)[0].byte_len == 3


@pytest.mark.parametrize("part", ["qp", "pd", "device"])
def test_closing_what_a_connection_rests_on_disconnects(net, part):
    with ibpy.open(net.client_device) as device:
        client, server = net.pair(device=device)
        getattr(client, part).close()
        assert server.wait_disconnect(PATIENCE) == "the peer closed the connection"
        assert client.disconnect_reason == "closed at this end"


def test_a_connection_lasts_while_any_part_of_it_is_in_use_and_no_longer(net):
    listener = net.listen()
    qp = ibpy.cm.connect(listener.address, **net.connecting()).qp
    server = net.accept(listener)
    gc.collect()
    qp.post_send(b"still here")
    assert server.recv_cq.wait(1, PATIENCE)[0].byte_len == 10
    del qp
    gc.collect()
    assert server.wait_disconnect(PATIENCE)


def test_a_forked_child_cannot_end_its_parents_connections(net):
    listener = net.listen()
    client, server = net.connect(listener), net.accept(listener)

    def child(pipe):
        closed = client.closed, listener.closed
        with pytest.raises(ibpy.ClosedError, match="parent process"):
            client.wait_disconnect(0)
        client.close(), server.close(), listener.close()
        pipe.send(closed)
        pipe.poll(None)

    with forked(child) as (_, pipe):
        assert pipe.recv() == (True, True)
        assert carries(client, server)
        assert carries(net.connect(listener), net.accept(listener))
        listener.close()
        with pytest.raises(ibpy.cm.Refused):
            net.connect(listener)


def test_a_killed_peer_is_noticed_although_its_forked_child_lives_on(net):
    listener = net.listen()

    def peer(pipe):
        net.connect(listener)
        with forked(lambda _: (pipe.send("forked"), pipe.poll(None))):
            signal.pause()

    with forked(peer) as (pid, pipe):
        server = net.accept(listener)
        pipe.recv()
        os.kill(pid, signal.SIGKILL)
        assert server.wait_disconnect(PATIENCE) == "the peer closed the connection"


# Waiting


def test_waits_end_at_their_timeout(net):
    listener = net.listen()
    client = net.connect(listener)
    net.accept(listener)
    for wait, words in (
        (listener.accept, "no client connected"),
        (client.wait_disconnect, "still up"),
    ):
        start = time.monotonic()
        with pytest.raises(ibpy.Timeout, match=words):
            wait(0.2)
        assert time.monotonic() - start >= 0.2


def test_ctrl_c_ends_a_wait_and_the_listener_still_works(net):
    listener, main = net.listen(), threading.main_thread().ident
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    net.stack.callback(signal.signal, signal.SIGINT, previous)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Timer(0.1, signal.pthread_kill, [main, signal.SIGINT]).start()
        listener.accept(PATIENCE)
    assert carries(net.connect(listener), net.accept(listener))


def test_closing_a_listener_wakes_accept_frees_the_port_and_keeps_accepted_clients(net):
    listener = net.listen()
    client, server = net.connect(listener), net.accept(listener)
    threading.Timer(0.1, listener.close).start()
    with pytest.raises(ibpy.ClosedError, match="listener on .* is closed"):
        listener.accept(PATIENCE)
    listener.close()
    assert carries(client, server)
    client.close(), server.close()
    assert net.listen(listener.address[1]).address == listener.address


def test_closing_a_listener_drops_the_clients_that_nobody_accepted(net):
    listener = net.listen()
    client = net.connect(listener)
    listener.close()
    assert client.wait_disconnect(PATIENCE) == "the peer closed the connection"


def test_a_dropped_listener_closes(net):
    address = ibpy.cm.listen((net.host, 0), **net.listening()).address
    assert net.listen(address[1]).address == address


def test_a_client_beyond_the_backlog_waits_for_a_place(net):
    served = []
    listener = net.listen(backlog=1, setup=served.append)
    net.connect(listener)
    second = threading.Thread(target=net.connect, args=[listener])
    second.start()
    second.join(0.3)
    assert (len(served), second.is_alive()) == (1, True)
    assert [net.accept(listener), net.accept(listener)] == served
    second.join()


def test_a_port_in_use_is_named(net):
    host, port = net.listen().address
    with pytest.raises(ibpy.VerbsError, match=f"cannot listen on {host}:{port}") as caught:
        dataclasses.replace(net, provider="auto").listen(port)
    assert caught.value.errno == errno.EADDRINUSE


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited", "ignore::ResourceWarning")
def test_ctrl_c_at_any_moment_of_connect_leaves_nothing(net):
    def serve(pipe):
        listener = net.listen()
        pipe.send(listener.address)
        while True:
            listener.accept().on_disconnect(ibpy.cm.Connection.close)

    with forked(serve) as (_, pipe):
        address = pipe.recv()

        def job():
            with ibpy.cm.connect(address, **net.connecting()):
                pass

        job()
        with nothing_left_behind(collect=True):
            assert interrupt_everywhere(job, every=211 if EMULATED else 3) > 5
        job()


def test_ctrl_c_at_any_moment_of_accept_leaves_the_listener_working(net):
    listener = net.listen()
    for moment in range(1, 60):
        steps = itertools.count(moment - 1, -1)

        def interrupt(frame, event, _, steps=steps):
            """Python looks for signals as a function begins, and as a call into C returns."""
            if event in ("call", "c_return") and not next(steps):
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt, ibpy.Timeout):
            sys.setprofile(interrupt)
            try:
                listener.accept(timeout=0.001)
            finally:
                sys.setprofile(None)
    client, server = net.connect(listener), net.accept(listener)
    assert carries(client, server)
