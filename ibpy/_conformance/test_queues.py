"""Shared receive queues, completion queues and their events, and QP states."""

import pytest

import ibpy
from ibpy import EventType, QPState, QPType
from ibpy._conformance.links import PATIENCE, deliver, next_event, one, skipped_if_lacking
from ibpy._conformance.waiting import eventually


@pytest.mark.rdma("srq")
def test_an_srq_serves_several_qps_and_cqs(rdma_device, link):
    srq = rdma_device.alloc_pd().create_srq(8)
    pairs = [link(b={"pd": srq.pd, "srq": srq}) for _ in range(2)]
    inbox = srq.pd.alloc(4)
    srq.recv_batch([inbox[i : i + 1] for i in range(4)]).post()
    for wr_id, (letter, (a, b)) in enumerate(zip(b"wxyz", pairs * 2, strict=True)):
        a.post_send(bytes([letter]))
        received = one(b.recv_cq)
        assert (received.wr_id, received.qp_num) == (wr_id, b.qp_num)
    assert inbox.view == b"wxyz"


@pytest.mark.rdma("srq")
def test_an_srq_announces_its_limit_once(rdma_device, link):
    srq = rdma_device.alloc_pd().create_srq(8)
    a, b = link(b={"pd": srq.pd, "srq": srq})
    srq.recv_batch([srq.pd.alloc(1)] * 6).post()
    with rdma_device.events() as events:
        srq.arm(3)
        a.batch([b"x"] * 5).post()
        b.recv_cq.wait(5, PATIENCE)
        assert next_event(events, EventType.SRQ_LIMIT_REACHED).subject is srq
        assert EventType.SRQ_LIMIT_REACHED not in [event.type for event in iter(events.poll, None)]


@pytest.mark.rdma("srq")
def test_an_srqs_limit_can_be_read_back(rdma_device):
    srq = rdma_device.alloc_pd().create_srq(8)
    srq.recv_batch([srq.pd.alloc(1)] * 6).post()
    srq.arm(3)
    assert srq.limit == 3


def test_arming_gives_one_event(rc):
    a, b = rc
    channel = b.recv_cq.channel
    b.recv_batch([b.pd.alloc(1)] * 2).post()
    b.recv_cq.arm()
    assert channel.poll() is None
    a.post_send(b"1")
    assert channel.get(PATIENCE) is b.recv_cq
    a.post_send(b"2")
    b.recv_cq.wait(2, PATIENCE, spin=True)
    assert channel.poll() is None


def test_a_solicited_arming_ignores_other_sends(rc):
    a, b = rc
    b.recv_batch([b.pd.alloc(1)] * 2).post()
    b.recv_cq.arm(solicited_only=True)
    a.post_send(b"1")
    b.recv_cq.wait(1, PATIENCE, spin=True)
    assert b.recv_cq.channel.poll() is None
    a.post_send(b"2", solicited=True)
    b.recv_cq.wait(1, PATIENCE, spin=True)
    assert b.recv_cq.channel.get(2) is b.recv_cq


@pytest.mark.rdma("cq_events")
def test_cqs_that_share_a_channel_each_get_their_event(rdma_device, link):
    channel = rdma_device.create_channel()
    vectors = 0, rdma_device.comp_vectors - 1
    sent, received = (rdma_device.create_cq(8, channel=channel, vector=v) for v in vectors)
    a, b = link(a={"send_cq": sent}, b={"recv_cq": received})
    sent.arm()
    received.arm()
    b.post_recv(b.pd.alloc(1))
    a.post_send(b"x")
    assert {channel.get(PATIENCE), channel.get(PATIENCE)} == {sent, received}
    channel.close()
    assert (sent.closed, received.closed) == (True, True)


@pytest.mark.rdma("cq_resize")
def test_a_resized_cq_keeps_its_completions_and_holds_more(rdma_device, link):
    cq = rdma_device.create_cq(4)
    a, b = link(b={"recv_cq": cq})
    inbox = b.pd.alloc(1)
    b.recv_batch([inbox] * 4).post()
    a.batch([b"x"] * 4).post()
    a.send_cq.wait(4, PATIENCE)
    cq.resize(100)
    b.recv_batch([inbox] * 96, wr_ids=range(4, 100)).post()
    a.batch([b"x"] * 96).post()
    assert [wc.wr_id for wc in cq.wait(100, PATIENCE)] == list(range(100))


@pytest.mark.rdma("cq_moderation")
def test_a_moderated_cq_still_announces_a_lone_completion(rc):
    a, b = rc
    b.recv_cq.moderate(count=16, microseconds=1000)
    b.post_recv(b.pd.alloc(1))
    b.recv_cq.arm()
    a.post_send(b"x")
    assert b.recv_cq.channel.get(PATIENCE) is b.recv_cq


@pytest.mark.rdma("timestamps")
def test_timestamps_rise(rdma_device, link):
    a, b = link(b={"recv_cq": rdma_device.create_cq(8, timestamps=True)})
    b.recv_batch([b.pd.alloc(5)] * 2).post()
    immediate = 1 if rdma_device.supports(ibpy.Feature.IMMEDIATE) else None
    a.post_send(b"first", immediate=immediate)
    first = one(b.recv_cq)
    a.post_send(b"next")
    second = one(b.recv_cq)
    assert (first.byte_len, first.immediate, second.wr_id) == (5, immediate, 1)
    assert first.timestamp < second.timestamp
    assert one(a.send_cq).timestamp is None


@pytest.mark.rdma("rc", "direct_connect")
def test_a_drained_send_queue_holds_sends_until_it_runs_again(rc):
    a, b = rc
    deliver(a, b)
    with skipped_if_lacking():
        a.modify(QPState.SQD, en_sqd_async_notify=True)
        a.query()
    eventually(lambda: not a.query().sq_draining)
    b.post_recv(b.pd.alloc(4))
    a.post_send(b"held")
    with pytest.raises(ibpy.Timeout):
        b.recv_cq.wait(1, 0.2)
    a.modify(QPState.RTS)
    a.post_send(b"", signaled=False)  # rxe looks at its queue only when a post rings
    assert one(b.recv_cq).byte_len == 4


@pytest.mark.rdma("rc", "direct_connect")
def test_each_step_can_be_taken_by_hand(rdma_device):
    pd, cq, port = rdma_device.alloc_pd(), rdma_device.create_cq(8), rdma_device.port
    a, b = (pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq) for _ in "ab")
    b.connect(a.endpoint, mtu=512)
    a.modify(QPState.RESET)
    a.modify(QPState.INIT, port_num=port.number, pkey_index=0, qp_access_flags=ibpy.Access(0))
    a.modify(
        QPState.RTR, path=b.path, path_mtu=512, dest_qp_num=b.qp_num, rq_psn=b.endpoint.psn,
        max_dest_rd_atomic=1, min_rnr_timer=5,
    )  # fmt: skip
    assert a.state == QPState.RTR
    a.modify(
        QPState.RTS, sq_psn=a.endpoint.psn, timeout=17, retry_cnt=3, rnr_retry=4, max_rd_atomic=1
    )
    b.post_recv(pd.alloc(2000))
    a.post_send(bytes(2000), signaled=False)
    assert one(cq).byte_len == 2000
    with skipped_if_lacking():
        now = a.query()
    assert (now.state, now.path_mtu, now.dest_qp_num) == (QPState.RTS, 512, b.qp_num)
    assert (now.timeout, now.retry_cnt, now.rnr_retry, now.min_rnr_timer) == (17, 3, 4, 5)
