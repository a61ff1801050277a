import pytest

import ibpy
from ibpy import Opcode, Status
from ibpy._conformance.links import PATIENCE, deliver, filled, one, pattern


@pytest.mark.parametrize("length", [1, 4097, 300_000])
def test_a_send_arrives_intact_and_touches_nothing_else(rc, length):
    a, b = rc
    data = pattern(length)
    inbox = filled(b, b"." * (length + 20))
    b.post_recv(inbox[7:], wr_id=2**64 - 1)
    a.post_send(filled(a, b"___" + data)[3:], wr_id=5)
    sent, received = one(a.send_cq), one(b.recv_cq)
    assert (sent.wr_id, sent.opcode, sent.status) == (5, Opcode.SEND, Status.SUCCESS)
    assert (received.wr_id, received.opcode) == (2**64 - 1, Opcode.RECV)
    assert (sent.is_recv, received.is_recv, received.byte_len) == (False, True, length)
    assert (sent.qp_num, received.qp_num, received.immediate) == (a.qp_num, b.qp_num, None)
    assert inbox.view == b"." * 7 + data + b"." * 13


def test_both_directions_work(rc):
    a, b = rc
    assert (deliver(a, b, b"there"), deliver(b, a, b"and back")) == (b"there", b"and back")


def test_an_empty_send_uses_up_a_receive(rc):
    a, b = rc
    assert deliver(a, b, b"") == b""
    assert deliver(a, b, a.pd.alloc(8)[4:4]) == b""


def test_an_empty_piece_of_a_receive_takes_nothing(rc):
    a, b = rc
    inbox = filled(b, b"." * 200)
    b.post_recv(inbox[:0])
    b.post_recv([inbox[:0], inbox[100:]])
    a.batch([b"", b"x" * 100]).post()
    assert [wc.byte_len for wc in b.recv_cq.wait(2, PATIENCE)] == [0, 100]
    assert [wc.byte_len for wc in a.send_cq.wait(2, PATIENCE)] == [0, 100]
    assert inbox.view == b"." * 100 + b"x" * 100


def test_sends_arrive_in_order(rc):
    a, b = rc
    source, inbox = filled(a, pattern(6400)), b.pd.alloc(6400)
    b.recv_batch([inbox[i : i + 100] for i in range(0, 6400, 100)]).post()
    a.batch([source[i : i + 100] for i in range(0, 6400, 100)]).post()
    assert [wc.wr_id for wc in b.recv_cq.wait(64, PATIENCE)] == list(range(64))
    assert [wc.wr_id for wc in a.send_cq.wait(64, PATIENCE)] == list(range(64))
    assert inbox.view == source.view


def test_a_batch_sends_what_its_memory_holds_at_each_post(rc):
    a, b = rc
    source, inbox, done = a.pd.alloc(2), b.pd.alloc(2), ibpy.Completions(8)
    sends = a.batch([source[:1], source[1:]], wr_ids=[10, 11], signal_every=2)
    receives = b.recv_batch([inbox[1:], inbox[:1]])
    for text in b"ab", b"cd", b"ef":
        source.view[:] = text
        receives.post()
        sends.post()
        b.recv_cq.wait(2, PATIENCE)
        assert (one(a.send_cq).wr_id, bytes(inbox.view)) == (11, text[::-1])
    assert a.send_cq.poll_into(done) == len(done) == 0


def test_gather_and_scatter_lists(link):
    a, b = link(max_send_sge=4, max_recv_sge=3)
    first, second, inbox = filled(a, b"one two"), filled(a, b"three"), filled(b, b"." * 20)
    b.post_recv([inbox[16:], inbox[:5], inbox[6:15]])
    a.post_send([first[4:], second, b"four", first[:3]])
    assert one(b.recv_cq).byte_len == 15
    assert inbox.view == b"hreef.ourone....twot"


@pytest.mark.parametrize("length", [10, 1000, 200_000])
def test_an_unregistered_buffer_is_copied_at_the_post(rc, length):
    a, b = rc
    data = pattern(length)
    buffer, inbox = bytearray(data), b.pd.alloc(length)
    b.post_recv(inbox)
    a.post_send(buffer)
    buffer[:] = bytes(length)
    buffer.clear()
    assert (one(b.recv_cq).byte_len, inbox.view) == (length, data)


def test_inline_data_is_copied_at_the_post(rc):
    a, b = rc
    if not a.max_inline_data:
        pytest.skip("the device lacks inline data")
    source, inbox = filled(a, b"inline"), b.pd.alloc(6)
    b.post_recv(inbox)
    a.post_send(source, inline=True)
    source.view[:] = b"CHANGE"
    one(b.recv_cq)
    assert inbox.view == b"inline"


@pytest.mark.rdma("immediate")
def test_immediate_data_arrives_as_the_number_that_was_sent(rc):
    a, b = rc
    b.recv_batch([b.pd.alloc(8)] * 2).post()
    a.post_send(b"x", immediate=0x01020384)
    a.post_send(b"x", immediate=0)
    assert [wc.immediate for wc in b.recv_cq.wait(2, PATIENCE)] == [0x01020384, 0]


def test_an_unsignaled_send_arrives_without_a_completion(rc):
    a, b = rc
    inbox = b.pd.alloc(2)
    b.recv_batch([inbox[:1], inbox[1:]]).post()
    a.post_send(b"u", wr_id=1, signaled=False)
    a.post_send(b"s", wr_id=2)
    b.recv_cq.wait(2, PATIENCE)
    assert (one(a.send_cq).wr_id, a.send_cq.poll(), inbox.view) == (2, [], b"us")
    assert a.send_room == a.max_send_wr


def test_a_send_waits_for_a_late_receive(rc):
    a, b = rc
    a.post_send(b"early")
    with pytest.raises(ibpy.Timeout):
        b.recv_cq.wait(1, 0.1)
    inbox = b.pd.alloc(5)
    b.post_recv(inbox)
    assert (one(b.recv_cq).byte_len, one(a.send_cq).ok, inbox.view) == (5, True, b"early")


@pytest.mark.rdma("uc")
def test_uc_sends_and_writes(uc):
    a, b = uc
    data, target = pattern(9000), b.pd.alloc(9000, ibpy.Access.REMOTE_WRITE)
    a.post_write(data, target.remote, signaled=False)
    assert deliver(a, b, data[::-1]) == data[::-1]
    assert target.view == data
    with pytest.raises(ibpy.NotSupported, match="RDMA read.*use an RC QP"):
        a.post_read(a.pd.alloc(8), target.remote)
