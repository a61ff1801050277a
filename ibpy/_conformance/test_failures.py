"""Mistakes that only the device or the peer can see."""

import time
from dataclasses import replace

import pytest

import ibpy
from ibpy import Access, EventType, Opcode, QPState, QPType, Status
from ibpy._conformance.links import EVERY_RIGHT, PATIENCE, deliver, failure, filled, next_event, one
from ibpy._conformance.waiting import eventually


def bad_target(b, fault):
    """A region of b's, and a way to aim at it that must be refused."""
    pd = b.pd.device.alloc_pd() if fault == "other pd" else b.pd
    region = pd.register(
        bytearray(b"secret!!"), Access.LOCAL_WRITE if fault == "no right" else EVERY_RIGHT
    )
    remote, memory = region.remote, region.view
    if fault == "closed":
        region.close()
    changes = {
        "bad key": {"rkey": remote.rkey ^ 0x5500},
        "out of bounds": {"address": remote.address + 1},
    }
    return region, memory, replace(remote, **changes.get(fault, {}))


FAULTS = ["bad key", "no right", "out of bounds", "other pd", "closed"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_forbidden_write_changes_nothing_and_ends_the_connection(rc, fault):
    a, b = rc
    _region, memory, remote = bad_target(b, fault)
    a.post_write(b"OVERRUN!", remote)
    eventually(lambda: a.state == QPState.ERR)
    assert memory == b"secret!!"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_forbidden_read_fails_and_reveals_nothing(rc, fault):
    a, b = rc
    _region, _, remote = bad_target(b, fault)
    copy = a.pd.alloc(8)
    a.post_read(copy, remote, wr_id=8)
    with pytest.raises(ibpy.CompletionError, match="RDMA_READ wr_id=8"):
        a.send_cq.wait(1, PATIENCE)
    assert copy.view == bytes(8)


def test_a_bad_key_is_reported_to_the_writer(rc):
    a, b = rc
    _region, _, remote = bad_target(b, "bad key")
    a.post_write(b"x", remote, wr_id=1)
    with pytest.raises(ibpy.CompletionError, match="REM_ACCESS_ERR.*REMOTE_") as raised:
        a.send_cq.wait(1, PATIENCE)
    assert [(wc.wr_id, wc.opcode) for wc in raised.value.completions] == [(1, Opcode.RDMA_WRITE)]


def test_a_forbidden_access_raises_an_event_at_its_target(rdma_device, rc):
    a, b = rc
    _region, _, remote = bad_target(b, "no right")
    with rdma_device.events() as events:
        a.post_write(b"x", remote)
        assert next_event(events, EventType.QP_ACCESS_ERR, patience=3).subject is b


@pytest.mark.rdma("atomics")
def test_an_atomic_needs_its_own_right(rc):
    a, b = rc
    word = b.pd.alloc(8, EVERY_RIGHT)
    a.post_fetch_add(a.pd.alloc(8), word.remote, 1)
    assert (failure(a.send_cq), word.view) == (Status.REM_ACCESS_ERR, bytes(8))


def test_too_short_a_receive_fails_and_is_not_overrun(rc):
    a, b = rc
    inbox = filled(b, b"." * 100)
    b.post_recv(inbox[:10], wr_id=3)
    a.post_send(b"x" * 100)
    (failed,) = b.recv_cq.wait(1, PATIENCE, check=False)
    assert (failed.wr_id, failed.opcode, failed.ok) == (3, Opcode.RECV, False)
    assert inbox.view[10:] == b"." * 90


def test_too_short_a_receive_is_a_length_error_for_the_receiver(rc):
    a, b = rc
    b.post_recv(b.pd.alloc(10))
    a.post_send(b"x" * 100)
    assert failure(b.recv_cq) == Status.LOC_LEN_ERR


def test_too_short_a_receive_is_an_invalid_request_for_the_sender(rc):
    a, b = rc
    b.post_recv(b.pd.alloc(10))
    a.post_send(b"x" * 100)
    assert failure(a.send_cq) == Status.REM_INV_REQ_ERR


def test_a_send_without_a_receive_says_so_once_its_retries_are_used(link):
    a, _ = link(rnr_retry=1)
    a.post_send(b"unwanted")
    with pytest.raises(ibpy.CompletionError, match="RNR_RETRY_EXC_ERR.*no receive was posted"):
        a.send_cq.wait(1, PATIENCE)


@pytest.mark.rdma("rc", "direct_connect")
def test_a_peer_that_is_gone_gives_retry_exceeded(rdma_device):
    pd, cq = rdma_device.alloc_pd(), rdma_device.create_cq(8)
    a, b = (pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq) for _ in "ab")
    a.connect(b.endpoint, ack_timeout=10, retry_count=2)
    b.close()
    a.post_send(b"anyone?", wr_id=1, signaled=False)
    with pytest.raises(ibpy.CompletionError, match="SEND wr_id=1 .*RETRY_EXC_ERR.*never answered"):
        cq.wait(1, PATIENCE)


@pytest.mark.rdma("rc", "direct_connect")
def test_seven_retries_come_to_an_end(rdma_device):
    """Seven means "for ever" only as an RNR count. Six retries show how long to wait."""
    pd, cq = rdma_device.alloc_pd(), rdma_device.create_cq(8)

    def time_to_give_up(retry_count, patience):
        a, b = (pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq) for _ in "ab")
        a.connect(b.endpoint, ack_timeout=10, retry_count=retry_count)
        b.close()
        start = time.monotonic()
        a.post_send(b"anyone?")
        assert failure(cq, patience) == Status.RETRY_EXC_ERR
        return time.monotonic() - start

    time_to_give_up(7, patience=3 + 4 * time_to_give_up(6, PATIENCE))


def test_flushed_receives_still_say_what_they_were(rc):
    _, b = rc
    b.recv_batch([b.pd.alloc(8)] * 3, wr_ids=[7, 8, 9]).post()
    b.modify(QPState.ERR)
    assert [
        (wc.wr_id, wc.opcode, wc.status) for wc in b.recv_cq.wait(3, PATIENCE, check=False)
    ] == [(wr_id, Opcode.RECV, Status.WR_FLUSH_ERR) for wr_id in (7, 8, 9)]


def test_a_send_posted_after_an_error_is_flushed(rc):
    a, _ = rc
    a.modify(QPState.ERR)
    a.post_send(b"late", wr_id=4, signaled=False)
    (flushed,) = a.send_cq.wait(1, 3, check=False)
    assert (flushed.wr_id, flushed.opcode, flushed.status) == (4, Opcode.SEND, Status.WR_FLUSH_ERR)


def test_a_receive_posted_after_a_failed_one_is_flushed(rc):
    a, b = rc
    inbox = b.pd.alloc(1)
    b.post_recv(inbox)
    a.post_send(b"too long")
    assert failure(b.recv_cq) != Status.SUCCESS
    for wr_id in 1, 2:
        b.post_recv(inbox, wr_id)
        (flushed,) = b.recv_cq.wait(1, PATIENCE, check=False)
        assert (flushed.wr_id, flushed.status, flushed.qp_num) == (
            wr_id,
            Status.WR_FLUSH_ERR,
            b.qp_num,
        )


@pytest.mark.rdma("rc", "direct_connect")
def test_the_error_names_the_cause_and_holds_every_completion_taken(rc):
    a, b = rc
    target = b.pd.alloc(8, Access.REMOTE_WRITE)
    good, bad = target.remote, replace(target.remote, rkey=target.rkey ^ 0x5500)
    a.batch([b"x"] * 3, opcode=Opcode.RDMA_WRITE, remotes=[good, bad, good]).post()
    with pytest.raises(ibpy.CompletionError, match="wr_id=1 .*REM_ACCESS_ERR") as raised:
        a.send_cq.wait(3, PATIENCE)
    taken = raised.value.completions
    taken += a.send_cq.wait(3 - len(taken), PATIENCE, check=False)
    assert [wc.status for wc in taken] == [
        Status.SUCCESS,
        Status.REM_ACCESS_ERR,
        Status.WR_FLUSH_ERR,
    ]


@pytest.mark.rdma("rc", "direct_connect")
def test_reset_recovers_from_an_error(rc):
    a, b = rc
    b.post_recv(b.pd.alloc(1))
    a.post_send(b"too long")
    assert failure(a.send_cq) != Status.SUCCESS
    assert failure(b.recv_cq) != Status.SUCCESS
    a.reset()
    b.reset()
    a.connect(b.endpoint)
    b.connect(a.endpoint)
    assert deliver(a, b) == b"ping"


@pytest.mark.rdma("rc", "direct_connect")
def test_a_qp_may_withhold_a_right_that_its_region_gives(rc):
    a, b = rc
    source, copy = filled(b, b"secret", EVERY_RIGHT), a.pd.alloc(6)
    a.post_read(copy[:1], source.remote)
    one(a.send_cq)
    b.modify(qp_access_flags=Access.REMOTE_WRITE)
    a.post_read(copy, source.remote)
    assert failure(a.send_cq) in (Status.REM_INV_REQ_ERR, Status.REM_ACCESS_ERR)
    assert copy.view == b"s" + bytes(5)
