import mmap
import os
import sys

import pytest

import ibpy
from ibpy import Access, Opcode
from ibpy._conformance.links import EVERY_RIGHT, PATIENCE, deliver, filled, one, pattern
from ibpy._conformance.waiting import eventually


@pytest.mark.parametrize("length", [1, 4097, 1 << 20])
def test_a_write_lands_where_it_is_aimed(rc, length):
    a, b = rc
    data, target = pattern(length), filled(b, b"." * (length + 9), Access.REMOTE_WRITE)
    remote = ibpy.RemoteRegion.unpack(target.remote.pack())
    a.post_write(filled(a, data), remote[5:], wr_id=3)
    done = one(a.send_cq)
    deliver(a, b)
    assert (done.wr_id, done.opcode) == (3, Opcode.RDMA_WRITE)
    assert target.view == b"....." + data + b"...."


@pytest.mark.parametrize("length", [1, 4097, 1 << 20])
def test_a_read_fetches_what_it_is_aimed_at(rc, length):
    a, b = rc
    data, copy = pattern(length), filled(a, b"." * (length + 2))
    source = b.pd.register(b"___" + data, Access.REMOTE_READ)
    a.post_read(copy[1:-1], source.remote[3:], wr_id=4)
    done = one(a.send_cq)
    assert (done.wr_id, done.opcode) == (4, Opcode.RDMA_READ)
    assert copy.view == b"." + data + b"."


def test_a_read_does_not_open_its_memory_to_the_peers_writes(rc):
    a, b = rc
    source, copy = filled(b, b"read", EVERY_RIGHT), a.pd.alloc(4)
    a.post_read(copy, source.remote)
    one(a.send_cq)
    b.post_write(b"EVIL", copy.remote)
    eventually(lambda: b.state == ibpy.QPState.ERR)
    assert copy.view == b"read"


@pytest.mark.rdma("dmabuf")
def test_a_read_fills_a_dmabuf_whose_descriptor_is_closed(rc):
    a, b = rc
    with os.fdopen(os.memfd_create("dmabuf"), "wb") as file:
        file.truncate(4096)
        memory = mmap.mmap(file.fileno(), 0)
        try:
            copy = a.pd.register_dmabuf(file.fileno(), 4)
        except ibpy.VerbsError:
            pytest.skip("only an adapter profile takes a file for a dma-buf")
    a.post_read(copy, (source := filled(b, b"read", EVERY_RIGHT)).remote)
    assert (one(a.send_cq).ok, memory[:4]) == (True, source.view)


def test_a_read_scatters_or_is_refused_but_never_stops_short(rdma_device, rc):
    a, b = rc
    source, copy = filled(b, b"abcd", EVERY_RIGHT), a.pd.alloc(4)
    if rdma_device.limits.max_sge_rd == 1:
        with pytest.raises(ibpy.InvalidArgument, match="2 pieces.*at most 1"):
            a.post_read([copy[2:], copy[:2]], source.remote)
    else:
        a.post_read([copy[2:], copy[:2]], source.remote)
        assert (one(a.send_cq).ok, copy.view) == (True, b"cdab")


def test_batches_of_writes_and_reads(rc):
    a, b = rc
    source, target, copy = filled(a, b"abcd"), b.pd.alloc(4, EVERY_RIGHT), a.pd.alloc(4)
    remotes = [target.remote[i : i + 1] for i in (3, 2, 1, 0)]
    for region, opcode in (source, Opcode.RDMA_WRITE), (copy, Opcode.RDMA_READ):
        a.batch([region[i : i + 1] for i in range(4)], opcode=opcode, remotes=remotes).post()
        assert [wc.opcode for wc in a.send_cq.wait(4, PATIENCE)] == [opcode] * 4
    assert (target.view, copy.view) == (b"dcba", b"abcd")


def test_a_read_can_be_fenced(rc):
    a, b = rc
    source, copy = filled(b, b"fenced", EVERY_RIGHT), a.pd.alloc(6)
    a.post_read(copy, source.remote, fence=True)
    one(a.send_cq)
    assert copy.view == b"fenced"


def test_a_fenced_send_waits_for_the_read_before_it(rc):
    a, b = rc
    data = pattern(50_000)
    source, relay, inbox = filled(b, data, EVERY_RIGHT), a.pd.alloc(50_000), b.pd.alloc(50_000)
    b.post_recv(inbox)
    a.post_read(relay, source.remote, signaled=False)
    a.post_send(relay, fence=True)
    one(b.recv_cq)
    assert (one(a.send_cq).opcode, inbox.view) == (Opcode.SEND, data)


@pytest.mark.rdma("immediate")
def test_a_write_with_immediate_data_uses_up_a_receive(rc):
    a, b = rc
    target = b.pd.alloc(5, Access.REMOTE_WRITE)
    b.post_recv([], wr_id=9)
    a.post_write(b"hello", target.remote, immediate=77)
    told = one(b.recv_cq)
    assert (told.wr_id, told.opcode, told.immediate) == (9, Opcode.RECV_RDMA_WITH_IMM, 77)
    assert (told.byte_len, target.view) == (5, b"hello")


def number(region):
    return int.from_bytes(region.view, sys.byteorder)


@pytest.mark.rdma("atomics")
def test_fetch_and_add_returns_the_old_value_and_wraps(rc):
    a, b = rc
    counter, old = b.pd.alloc(8, Access.REMOTE_ATOMIC), a.pd.alloc(8)
    for add, before, after in (7, 0, 7), (2**64 - 2, 7, 5):
        a.post_fetch_add(old, counter.remote, add)
        assert (one(a.send_cq).opcode, number(old), number(counter)) == (
            Opcode.FETCH_ADD,
            before,
            after,
        )


@pytest.mark.rdma("atomics")
def test_compare_and_swap_swaps_only_on_a_match(rc):
    a, b = rc
    word, old = b.pd.alloc(8, Access.REMOTE_ATOMIC), a.pd.alloc(8)
    for compare, swap, before, after in (0, 5, 0, 5), (4, 9, 5, 5), (5, 2**63, 5, 2**63):
        a.post_compare_swap(old, word.remote, compare, swap)
        assert (one(a.send_cq).opcode, number(old), number(word)) == (
            Opcode.COMP_SWAP,
            before,
            after,
        )


@pytest.mark.rdma("on_demand_paging")
def test_an_on_demand_region_carries_data(rc):
    a, b = rc
    target = b.pd.alloc(1 << 20, Access.REMOTE_WRITE | Access.ON_DEMAND)
    a.post_write(b"paged in", target.remote[500_000:], signaled=False)
    deliver(a, b)
    assert target.view[500_000:500_008] == b"paged in"
