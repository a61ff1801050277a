import errno

import pytest

import ibpy
from ibpy import Access, QPType
from ibpy._conformance.links import PATIENCE, deliver, one
from tests.waiting import eventually


def write(a, b):
    source, target = a.pd.alloc(8), b.pd.alloc(8, Access.REMOTE_WRITE)
    return lambda **options: a.post_write(source, target.remote, **options)


def test_a_full_send_queue_and_too_many_pieces_are_distinct_errors(link):
    a, b = link(max_send_wr=3, max_send_sge=2)
    post = write(a, b)
    for _ in range(3):
        post()
    with pytest.raises(ibpy.QueueFull, match="send queue .* 3 of its 3 requests"):
        post()
    one(a.send_cq)
    with pytest.raises(ibpy.InvalidArgument, match="3 pieces.* at most 2.*max_send_sge"):
        a.post_send([b"1", b"2", b"3"])
    post()
    assert a.send_room == 0


def test_a_full_receive_queue_refuses_a_whole_batch(link):
    _, b = link(max_recv_wr=3)
    inbox = b.pd.alloc(1)
    pair = b.recv_batch([inbox] * 2)
    pair.post()
    with pytest.raises(ibpy.QueueFull, match="receive queue .* 2 of its 3 .* 2 more"):
        pair.post()
    b.post_recv(inbox)
    with pytest.raises(ibpy.QueueFull, match="never"):
        b.recv_batch(iter(lambda: inbox, None))


@pytest.mark.parametrize(("depth", "cq_size"), [(1, 8), (8, 64), (64, 5)])
def test_unsignaled_sends_alone_never_jam_and_never_show(rdma_device, link, depth, cq_size):
    a, b = link(a={"max_send_wr": depth, "send_cq": rdma_device.create_cq(cq_size)})
    post = write(a, b)
    for _ in range(100):
        eventually(lambda: a.send_room)
        post(signaled=False)
    eventually(lambda: a.send_room)
    post(wr_id=42)
    assert (one(a.send_cq).wr_id, a.send_cq.poll(), a.send_room) == (42, [], min(depth, cq_size))


def test_a_batch_that_unsignaled_sends_keep_out_says_so(link):
    a, b = link(max_send_wr=8)
    write(a, b)(signaled=False)
    with pytest.raises(ibpy.QueueFull, match="1 unsignaled .* post a signaled one"):
        a.batch([b""] * 8).post()


def test_the_post_that_could_overrun_a_shared_cq_is_refused(rdma_device, link):
    cq = rdma_device.create_cq(4)
    a, b = link(send_cq=cq, recv_cq=cq)
    inbox = b.pd.alloc(1)
    b.recv_batch([inbox] * 3).post()
    a.post_send(b"x")
    for post in lambda: a.post_send(b"x"), lambda: b.post_recv(inbox):
        with pytest.raises(
            ibpy.QueueFull, match=f"{cq} could overrun: it holds 4.* 4 are outstanding"
        ):
            post()
    with pytest.raises(ibpy.Timeout):
        cq.wait(3, 0.2)
    assert a.send_room == 0  # taken from the device, but not yet by us
    cq.wait(2, PATIENCE)
    assert a.send_room == 2
    with pytest.raises(ibpy.QueueFull, match="cannot shrink to 1: 2"):
        cq.resize(1)


def test_a_cq_as_large_as_its_queues_never_refuses_a_receive(rdma_device, link):
    cq = rdma_device.create_cq(16)
    a, b = link(a={"send_cq": cq, "recv_cq": cq, "max_send_wr": 8, "max_recv_wr": 8})
    post = write(a, b)
    for _ in range(3):  # a wait that times out takes completions from the device
        for _ in range(a.send_room):
            post()
        with pytest.raises(ibpy.Timeout):
            cq.wait(16, 0.05)
    a.recv_batch([a.pd.alloc(1)] * 8).post()
    assert len(cq.poll()) <= 8


def test_closing_or_resetting_a_qp_gives_its_room_back(rdma_device):
    pd, cq = rdma_device.alloc_pd(), rdma_device.create_cq(4)
    for end in ["close", "reset"] * 2 if rdma_device.supports(ibpy.Feature.UD) else ["close"] * 2:
        qp = pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq)
        qp.recv_batch([pd.alloc(1)] * 4).post()
        getattr(qp, end)()
        assert not any(wc.ok for wc in cq.poll())


@pytest.mark.rdma("srq", "uc")
def test_a_uc_qp_takes_no_srq(rdma_device):
    pd, cq = rdma_device.alloc_pd(), rdma_device.create_cq(8)
    with pytest.raises(ibpy.InvalidArgument, match="use RC or UD"):
        pd.create_qp(QPType.UC, send_cq=cq, recv_cq=cq, srq=pd.create_srq(4))


@pytest.mark.rdma("srq")
def test_an_srqs_receives_count_against_every_cq_that_it_feeds(rdma_device):
    pd, large, small = rdma_device.alloc_pd(), rdma_device.create_cq(8), rdma_device.create_cq(2)
    srq, inbox = pd.create_srq(8), pd.alloc(1)

    def qp_on(cq):
        return pd.create_qp(QPType.RC, send_cq=large, recv_cq=cq, srq=srq)

    roomy, cramped = qp_on(large), qp_on(small)
    srq.recv_batch([inbox] * 2).post()
    with pytest.raises(ibpy.QueueFull, match=str(small)):
        srq.post_recv(inbox)
    with pytest.raises(ibpy.InvalidArgument, match=f"through {srq}"):
        roomy.post_recv(inbox)
    cramped.close()
    srq.post_recv(inbox)
    with pytest.raises(ibpy.QueueFull, match=str(small)):
        qp_on(small)
    assert roomy.send_room == 5


@pytest.mark.rdma("direct_connect")
def test_an_overrun_that_still_happens_raises_in_the_waiter(rdma_device, link):
    cq = rdma_device.create_cq(2)
    cq._set_size(64)  # hides the true size from the request tracking
    a, b = link(b={"recv_cq": cq})
    b.recv_batch([b.pd.alloc(1)] * 40).post()
    with rdma_device.events() as events:
        a.batch([b"x"] * 40).post()
        eventually(lambda: (event := events.poll()) and event.type == ibpy.EventType.CQ_ERR)
    with pytest.raises(ibpy.VerbsError, match=str(cq)) as raised:
        cq.wait(40, PATIENCE)
    assert raised.value.errno in (errno.EOVERFLOW, errno.EIO)


def test_a_refused_post_changes_nothing(rc):
    a, b = rc
    region = a.pd.alloc(100, Access.REMOTE_WRITE)
    refusals = [
        (TypeError, "not a buffer", lambda: a.post_send("text")),
        (TypeError, "registered memory", lambda: a.post_recv(bytearray(8))),
        (TypeError, "RemoteRegion", lambda: a.post_write(b"x", region[:1])),
        (TypeError, "'singaled'", lambda: a.post_send(b"x", singaled=True)),
        (TypeError, "multiple values", lambda: a.post_send(b"x", 1, wr_id=1)),
        (TypeError, "missing the argument 'remote'", lambda: a.post_write(b"x")),
        (TypeError, "at most 2 positional", lambda: a.post_send(b"x", 1, False)),
        (TypeError, "wr_id must be an integer", lambda: a.post_send(b"x", wr_id=1.0)),
        (TypeError, "registered memory or bytes", lambda: a.batch([bytearray(1)])),
        (TypeError, "Completions", lambda: a.send_cq.poll_into([])),
        (ValueError, "wr_id must be from 0", lambda: a.post_send(b"x", wr_id=-1)),
        (ValueError, "wr_id must be from 0", lambda: a.post_recv(region, wr_id=2**64)),
        (ValueError, "immediate must be from 0", lambda: a.post_send(b"x", immediate=2**32)),
        (ValueError, "100 bytes.* only 8", lambda: a.post_write(region, region.remote[:8])),
        (ValueError, "100 bytes.* only 8", lambda: a.post_read(region, region.remote[:8])),
        (ValueError, "64 bytes inline, not 100", lambda: a.post_send(region, inline=True)),
        (ValueError, "to= is for UD", lambda: a.post_send(b"x", to=b.endpoint)),
        (ValueError, "one entry for each", lambda: a.batch([region], wr_ids=[1, 2])),
        (ValueError, "n must be from 0", lambda: a.send_cq.poll(-1)),
    ]
    for kind, message, post in refusals:
        with pytest.raises(kind, match=message):
            post()
    assert (a.send_room, deliver(a, b)) == (a.max_send_wr, b"ping")


@pytest.mark.rdma("atomics")
def test_an_atomic_needs_eight_aligned_bytes(rc):
    a, b = rc
    local, remote = a.pd.alloc(16), b.pd.alloc(16, Access.REMOTE_ATOMIC).remote
    with pytest.raises(ibpy.InvalidArgument, match="8 bytes, not 16"):
        a.post_fetch_add(local, remote, 1)
    with pytest.raises(ibpy.InvalidArgument, match="multiple of 8"):
        a.post_compare_swap(local[:8], remote[4:], 0, 1)


@pytest.mark.rdma("srq", "direct_connect")
def test_closing_qps_under_traffic_costs_their_srq_no_room(rdma_device):
    pd, cq = rdma_device.alloc_pd(), rdma_device.create_cq(256)
    srq, inbox = pd.create_srq(32), pd.alloc(1)
    srq.recv_batch([inbox] * 32).post()

    def reposted():
        for wc in cq.poll(256):
            if wc.is_recv:
                srq.post_recv(inbox)

    def pair():
        a, b = (pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq, srq=srq) for _ in "ab")
        a.connect(b.endpoint)
        b.connect(a.endpoint)
        return a, b

    for _ in range(10):
        a, b = pair()
        a.batch([b"x"] * 32).post()
        b.close()
        a.close()
        reposted()
    a, b = pair()
    a.batch([b"x"] * 32, signal_every=32).post()
    assert sum(wc.is_recv for wc in cq.wait(33, PATIENCE)) == 32


def test_a_reusable_array_reads_like_a_list(rc):
    a, b = rc
    post, done, seen = write(a, b), ibpy.Completions(2), []
    for wr_id in range(3):
        post(wr_id=wr_id)
    while len(seen) < 3:
        count = eventually(lambda: a.send_cq.poll_into(done))
        done.check()
        assert done[-1].wr_id == done[count - 1].wr_id
        seen += [wc.wr_id for wc in done[:count]]
    with pytest.raises(IndexError):
        done[count]
    assert seen == [0, 1, 2]
