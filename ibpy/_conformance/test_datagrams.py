import pytest

import ibpy
from ibpy import QPType, Status
from ibpy._conformance.links import GRH, PATIENCE, failure, one, pattern, skipped_if_lacking

pytestmark = pytest.mark.rdma("ud")


def test_a_datagram_of_a_whole_mtu_arrives_behind_its_grh(ud):
    a, b = ud
    data = pattern(a.endpoint.mtu)
    inbox = b.pd.alloc(GRH + len(data))
    b.post_recv(inbox)
    a.post_send(data, to=b.endpoint, immediate=12)
    received = one(b.recv_cq)
    assert (received.byte_len, received.src_qp, received.immediate) == (len(inbox), a.qp_num, 12)
    assert inbox.view[GRH:] == data


def test_a_datagram_beyond_the_mtu_is_refused(ud):
    a, b = ud
    with pytest.raises(ibpy.InvalidArgument, match=f"MTU is {a.endpoint.mtu}"):
        a.post_send(bytes(a.endpoint.mtu + 1), to=b.endpoint)


def test_the_sender_can_be_answered(ud):
    a, b = ud
    question, answer = b.pd.alloc(64), a.pd.alloc(64)
    b.post_recv(question)
    a.post_recv(answer)
    a.post_send(b"who?")
    with skipped_if_lacking():
        sender = b.sender_of(one(b.recv_cq), question)
    b.post_send(b"me", to=sender)
    assert answer.view[GRH : one(a.recv_cq).byte_len] == b"me"


def test_a_wrong_qkey_is_dropped(ud):
    a, b = ud
    ah, inbox = a.pd.create_ah(b.endpoint), b.pd.alloc(GRH + 5)
    b.post_recv(inbox)
    a.post_send(b"wrong", to=ah.to(b.qp_num, b.endpoint.qkey + 1))
    a.post_send(b"right", to=ah.to(b.qp_num, b.endpoint.qkey))
    one(b.recv_cq)
    assert inbox.view[GRH:] == b"right"


def test_a_datagram_that_finds_no_receive_is_dropped(ud):
    a, b = ud
    witness = b.pd.create_qp(QPType.UD, send_cq=b.send_cq, recv_cq=b.recv_cq)
    inbox = b.pd.alloc(GRH + 5)
    witness.post_recv(inbox)
    a.post_send(b"early")
    a.post_send(b"proof", to=witness.endpoint)
    one(b.recv_cq)
    with pytest.raises(ibpy.Timeout):
        b.recv_cq.wait(1, 0.3)  # each QP has its own worker in rxe
    b.post_recv(inbox)
    a.post_send(b"later")
    assert (one(b.recv_cq).qp_num, inbox.view[GRH:]) == (b.qp_num, b"later")


def test_too_short_a_receive_for_a_datagram_is_a_length_error(ud):
    a, b = ud
    b.post_recv(b.pd.alloc(GRH + 4))
    a.post_send(b"five!")
    assert failure(b.recv_cq, patience=2) == Status.LOC_LEN_ERR


@pytest.mark.rdma("multicast")
def test_a_group_reaches_the_attached_until_they_detach(rdma_device, group):
    cq, pd = rdma_device.create_cq(16), rdma_device.alloc_pd()
    sender, stays, leaves = (pd.create_qp(QPType.UD, send_cq=cq, recv_cq=cq) for _ in range(3))
    inbox, everyone = pd.alloc(64), pd.create_ah(group).to(0xFFFFFF)
    for qp in stays, leaves:
        qp.attach(group.dgid, group.dlid)
        qp.recv_batch([inbox] * 2).post()
    sender.post_send(b"both", to=everyone, signaled=False)
    assert {wc.qp_num for wc in cq.wait(2, PATIENCE)} == {stays.qp_num, leaves.qp_num}
    leaves.detach(group.dgid, group.dlid)
    sender.post_send(b"only", to=everyone, signaled=False)
    assert (one(cq).qp_num, inbox.view[GRH : GRH + 4]) == (stays.qp_num, b"only")
    with pytest.raises(ibpy.Timeout):
        cq.wait(1, 0.1)
