import array
import errno
import gc
import mmap
import os
import weakref

import pytest

import ibpy
from ibpy import Access, QPType
from ibpy._conformance.links import EVERY_RIGHT, PATIENCE, deliver, filled, one, pattern
from ibpy.verbs._memory import bounce
from ibpy.verbs._memory import region as registration
from ibpy.verbs._memory.buffers import start_of
from ibpy.verbs._memory.mappings import why_not_pinned
from tests.processes import in_fork
from tests.waiting import eventually


@pytest.fixture
def pd(rdma_device):
    return rdma_device.alloc_pd()


@pytest.fixture
def soft_pd():
    with ibpy.open("soft0") as device:
        yield device.alloc_pd()


@pytest.mark.parametrize(
    "make", [bytearray, lambda n: mmap.mmap(-1, n), lambda n: array.array("I", bytes(n))]
)
def test_a_buffer_is_registered_without_a_copy(rc, make):
    a, b = rc
    buffer = make(16)
    b.post_recv(b.pd.register(buffer)[4:])
    a.post_send(b"twelve bytes")
    one(b.recv_cq)
    assert bytes(buffer) == bytes(4) + b"twelve bytes"


def test_numpy_arrays_of_any_layout_count_in_bytes(soft_pd):
    import numpy as np

    for each in (
        np.arange(6.0).reshape(2, 3),
        np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
        np.zeros(3, dtype=[("Odd", "u1"), ("b", "f4")]),
        np.array(1 + 2j),
    ):
        region = soft_pd.register(each)
        assert (len(region), region.address) == (each.nbytes, each.ctypes.data)
        assert region.view == each.tobytes(order="A")
    with pytest.raises(ibpy.InvalidArgument, match="gaps"):
        soft_pd.register(np.arange(8)[::2])
    with pytest.raises(ibpy.InvalidArgument, match="pointers to Python objects"):
        soft_pd.register(np.array([object()]))


@pytest.mark.parametrize("count", [1, 1000], ids=["inline", "copied"])
def test_pointers_to_objects_are_not_sent_either(rc_pair, count):
    np = pytest.importorskip("numpy")
    with pytest.raises(ibpy.InvalidArgument, match="pointers to Python objects"):
        rc_pair.a.qp.post_send(np.array([object()] * count))


def test_what_is_no_buffer_is_refused_with_advice(soft_pd):
    class Tensor:
        def numpy(self): ...

    for thing, advice in ("text", "encode"), (Tensor(), r"\.numpy\(\)"), (4096, "bytearray"):
        with pytest.raises(TypeError, match=advice):
            soft_pd.register(thing)
    with pytest.raises(ibpy.InvalidArgument, match="empty"):
        soft_pd.register(bytearray())


def test_a_strided_buffer_can_still_be_sent(rc):
    a, b = rc
    inbox = b.pd.alloc(3)
    b.post_recv(inbox)
    a.post_send(memoryview(b"a.b.c.")[::2])
    one(b.recv_cq)
    assert inbox.view == b"abc"


def test_allocated_memory_is_zeroed_and_aligned(pd):
    region = pd.alloc("5 KiB")
    assert (region.view, region.address % mmap.PAGESIZE) == (bytes(5120), 0)


def test_a_read_only_buffer_is_never_written(rc):
    a, b = rc
    region = a.pd.register(b"constant")
    assert region.access == Access(0)
    assert deliver(a, b, region) == b"constant"
    with pytest.raises(ibpy.ProtectionError, match="LOCAL_WRITE"):
        a.post_recv(region)
    with pytest.raises(ibpy.ProtectionError, match="LOCAL_WRITE"):
        a.post_read(region, b.pd.alloc(8, EVERY_RIGHT).remote)
    with pytest.raises(ibpy.ProtectionError, match="read-only"):
        a.pd.register(b"constant", Access.REMOTE_WRITE)


@pytest.mark.parametrize("start", [None, -11, -10, -1, 0, 4, 10, 11, 2**63, -(2**70)])
def test_a_slice_is_pythons_or_an_error_but_is_never_clipped(soft_pd, start):
    data = pattern(10)
    region, wider = soft_pd.register(data), soft_pd.register(b"<<" + data + b">>")
    for stop in None, -11, -10, -1, 0, 4, 10, 11, 2**63 - 1, 2**70:
        first, last = (n + 10 if n < 0 else n for n in (start or 0, 10 if stop is None else stop))
        for whole in region, wider[2:-2], region.remote:
            if not 0 <= first <= last <= 10:
                with pytest.raises(IndexError):
                    whole[start:stop]
            elif isinstance(whole, ibpy.RemoteRegion):
                assert whole[start:stop] == region[start:stop].remote
                assert whole[start:stop].address == region.address + first
            else:
                assert whole[start:stop].view == data[start:stop]


def test_only_a_plain_slice_makes_a_piece(soft_pd):
    region = soft_pd.alloc(8)
    with pytest.raises(TypeError, match=r"index \.view"):
        region[0]
    with pytest.raises(ibpy.InvalidArgument, match="step"):
        region[::2]


def test_a_registered_bytearray_cannot_be_resized_until_its_request_is_done(rc):
    a, b = rc
    buffer = bytearray(4)
    region = b.pd.register(buffer)
    region.view.release()
    b.post_recv(region)
    region.close()
    with pytest.raises(BufferError):
        buffer.clear()
    a.post_send(b"safe")
    one(b.recv_cq)
    buffer += b"!"
    assert buffer == b"safe!"


def test_a_dropped_buffer_lives_until_its_request_is_flushed(rc):
    _, b = rc
    buffer = array.array("B", bytes(8))
    alive = weakref.ref(buffer)
    b.post_recv([b.pd.register(buffer), b.pd.alloc(1)])
    del buffer
    with pytest.raises(ibpy.Timeout):
        b.recv_cq.wait(1, 0)
    gc.collect(0)
    assert alive() is not None
    b.modify(ibpy.QPState.ERR)
    b.recv_cq.wait(1, PATIENCE, check=False)
    eventually(lambda: alive() is None)  # on iWARP, the connection's monitor may be releasing it


@pytest.mark.rdma("direct_connect")
def test_a_read_keeps_its_buffer_through_a_timeout(rc):
    a, b = rc
    source, buffer = filled(b, b"late", EVERY_RIGHT), array.array("B", bytes(4))
    alive = weakref.ref(buffer)
    a.post_send(b"!", signaled=False)  # blocks the queue until there is a receive
    a.post_read(a.pd.register(buffer), source.remote)
    del buffer
    with pytest.raises(ibpy.Timeout):
        a.send_cq.wait(1, 0.05)
    buffer = alive()
    b.post_recv(b.pd.alloc(1))
    one(a.send_cq)
    assert bytes(buffer) == b"late"


def test_memory_from_another_pd_is_refused_naming_both(rc):
    a, b = rc
    foreign, own = b.pd.alloc(8), a.pd.alloc(8)
    for post in (
        lambda: a.post_send(foreign),
        lambda: a.post_recv([own, foreign[:4]]),
        lambda: a.post_read(foreign[:], foreign.remote),
        lambda: a.batch([own, foreign]),
    ):
        with pytest.raises(ibpy.ProtectionError, match=f"is in {b.pd}, but .* is in {a.pd}"):
            post()
    assert a.send_room == a.max_send_wr


@pytest.mark.rdma("ud")
def test_an_address_handle_must_be_open_and_from_the_same_pd(ud):
    a, b = ud
    with pytest.raises(ibpy.ProtectionError, match=f"address handle.*{b.pd}.*{a.pd}"):
        a.post_send(b"x", to=b.pd.create_ah(b.endpoint).to(b.qp_num))
    with a.pd.create_ah(b.endpoint) as ah:
        batch = a.batch([b"x"], to=ah.to(b.qp_num))
        batch.post()
    with pytest.raises(ibpy.ClosedError, match="address handle"):
        batch.post()
    assert one(a.send_cq).ok


def test_a_batch_notices_that_its_region_was_closed(rc):
    a, _ = rc
    with a.pd.alloc(8) as region:
        batch = a.batch([region])
    with pytest.raises(ibpy.ClosedError, match="region"):
        batch.post()


def test_the_shared_pd_is_one_until_it_is_closed(rdma_device):
    first = rdma_device.shared_pd
    assert rdma_device.shared_pd is first
    first.close()
    assert not rdma_device.shared_pd.closed


def test_copies_reuse_a_bounded_pool(rc):
    a, b = rc
    for round_ in range(3):
        assert deliver(a, b, pattern(5000, round_)) == pattern(5000, round_)
    assert len(a.pd._living_children()) == 2  # the QP, and one region for all three
    b.recv_batch([b.pd.alloc(1 << 20)] * 3).post()
    for _ in range(3):
        a.post_send(bytes(1 << 20))
    a.send_cq.wait(3, PATIENCE)
    kept = [len(c) for c in a.pd._living_children() if isinstance(c, ibpy.MemoryRegion)]
    assert 1 << 20 <= sum(kept) <= bounce.MAX_IDLE_BYTES


def test_a_raw_address_can_be_posted_but_not_viewed_or_inlined(rc):
    a, b = rc
    owner = array.array("B", b"raw memory")
    with a.pd.register_address(*owner.buffer_info()) as region:
        assert deliver(a, b, region) == b"raw memory"
        with pytest.raises(ibpy.InvalidArgument, match="no view"):
            region.view  # noqa: B018
        with pytest.raises(ibpy.ProtectionError, match="inline"):
            a.post_send(region, inline=True)


def test_a_forked_child_cannot_use_or_destroy_what_it_inherits(rdma_device, rc):
    a, b = rc
    neighbours = [bytearray(b"small") for _ in range(3)]  # these share a page
    region = b.pd.register(neighbours[1])
    b.post_recv(region)

    def child():
        messages = []
        for use in a.query, a.send_cq.poll, lambda: a.post_send(b"x"), rdma_device.alloc_pd:
            with pytest.raises(ibpy.ClosedError) as raised:
                use()
            messages.append(str(raised.value))
        rdma_device.close()
        gc.collect(0)
        with ibpy.open() as own:
            cq = own.create_cq(1)
            own.alloc_pd().create_qp(QPType.RC, send_cq=cq, recv_cq=cq)
        return messages, neighbours

    messages, seen = in_fork(child)
    assert all("parent process" in message for message in messages)
    assert seen == [b"small"] * 3
    neighbours[0][:] = b"dirty"
    a.post_send(b"fresh")
    one(b.recv_cq)
    assert neighbours == [b"dirty", b"fresh", b"small"]


def test_a_kernel_that_hides_pages_from_children_takes_whole_pages_only(soft_pd, monkeypatch):
    monkeypatch.setattr(registration, "hides_pages_from_children", lambda _: True)
    buffer = bytearray(100)
    with pytest.raises(ibpy.VerbsError, match=r"shares a page.*pd\.alloc"):
        soft_pd.register(buffer)
    buffer.clear()
    assert len(soft_pd.register(mmap.mmap(-1, mmap.PAGESIZE))) == mmap.PAGESIZE
    assert len(soft_pd.alloc(100)) == 100


def test_dmabuf_and_on_demand_requests_reach_the_library(soft_pd, monkeypatch):
    """No device in our labs has either, so a stand-in records what it is asked."""
    device, asked = soft_pd.device, []
    backing = soft_pd.alloc(4096)
    real = device._library.ibv_reg_mr_iova2

    def record(pd, *arguments):
        asked.append(arguments)
        return real(pd, registration.ffi.cast("void *", backing.address), 4096, backing.address, 1)

    for feature in "DMABUF", "ON_DEMAND_PAGING", "IMPLICIT_ODP":
        monkeypatch.setitem(device._capabilities._known, ibpy.Feature[feature], True)
    for verb in "ibv_reg_dmabuf_mr", "ibv_reg_mr_iova2":
        monkeypatch.setitem(vars(device._library), verb, record)
    with open(os.devnull) as file:  # noqa: PTH123
        region = soft_pd.register_dmabuf(file.fileno(), 512, Access.REMOTE_WRITE, offset=64)
        assert asked.pop() == (64, 512, 64, file.fileno(), Access.REMOTE_WRITE | Access.LOCAL_WRITE)
    assert region.remote[8:16].address == 72
    everything = soft_pd.register_address(0, 2**64 - 1)
    assert asked.pop()[1:] == (2**64 - 1, 0, Access.LOCAL_WRITE | Access.ON_DEMAND)
    assert everything[backing.address : backing.address + 8].remote.address == backing.address


def test_why_memory_cannot_be_pinned_is_read_from_its_mapping(tmp_path):
    def why(mapping, writable=True):
        with memoryview(mapping) as view:
            return why_not_pinned(start_of(view), len(view), writable)

    (tmp_path / "data").write_bytes(bytes(8192))
    with (tmp_path / "data").open("r+b") as file, mmap.mmap(file.fileno(), 0) as shared:
        assert "shared mapping of the file" in why(shared)
        assert "longer than its file" in why(shared, writable=False)
    with mmap.mmap(-1, 4096, prot=mmap.PROT_READ) as read_only:
        assert "mapped read-only" in why(read_only)
    assert "nothing is mapped at 0x1000" in why_not_pinned(0x1000, 1, False)


@pytest.mark.rdma("real")
def test_memory_that_the_kernel_cannot_pin_is_explained(rdma_device):
    with pytest.raises(ibpy.VerbsError, match="nothing is mapped at 0x1000") as caught:
        rdma_device.shared_pd.register_address(0x1000, 4096)
    assert caught.value.errno == errno.EFAULT
