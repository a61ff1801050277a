import pytest

import ibpy
from ibpy import Access, Opcode, Status
from ibpy._conformance.links import deliver, failure, filled, one

pytestmark = pytest.mark.rdma("memory_windows")


@pytest.fixture
def bound(rc):
    a, b = rc
    region, window = filled(b, b"." * 12, Access.LOCAL_WRITE | Access.MW_BIND), b.pd.alloc_window()
    remote = b.post_bind(window, region[4:8], Access.REMOTE_WRITE, wr_id=6)
    done = one(b.send_cq)
    assert (done.wr_id, done.opcode, len(remote)) == (6, Opcode.BIND_MW, 4)
    return a, b, region, window, remote


def test_a_window_opens_a_piece_of_a_region_without_remote_rights(bound):
    a, b, region, _, remote = bound
    a.post_write(b"here", remote, signaled=False)
    deliver(a, b)
    assert region.view == b"....here...."


def test_a_window_opens_nothing_beyond_its_piece(bound):
    a, _, region, _, remote = bound
    a.post_write(b"here!", ibpy.RemoteRegion(remote.address, 5, remote.rkey))
    assert (failure(a.send_cq), region.view) == (Status.REM_ACCESS_ERR, b"." * 12)


def test_an_invalidated_key_is_refused(bound):
    a, b, region, window, remote = bound
    b.post_invalidate(window)
    assert one(b.send_cq).opcode == Opcode.LOCAL_INV
    a.post_write(b"late", remote)
    assert (failure(a.send_cq), region.view) == (Status.REM_ACCESS_ERR, b"." * 12)


def test_only_a_bound_window_can_be_invalidated(bound):
    _, b, _, window, _ = bound
    b.post_invalidate(window)
    for unbound in window, b.pd.alloc_window():
        with pytest.raises(ibpy.StateError, match="not bound"):
            b.post_invalidate(unbound)


def test_the_peer_can_revoke_a_key_with_a_send(bound):
    a, b, _, _, remote = bound
    b.post_recv(b.pd.alloc(4))
    a.post_send(b"done", invalidate=remote.rkey, signaled=False)
    one(b.recv_cq)
    a.post_write(b"late", remote)
    assert failure(a.send_cq) == Status.REM_ACCESS_ERR


def test_the_receiver_is_told_which_key_was_revoked(bound):
    a, b, _, _, remote = bound
    b.post_recv(b.pd.alloc(4))
    a.post_send(b"done", invalidate=remote.rkey)
    assert one(b.recv_cq).invalidated_rkey == remote.rkey


def test_a_window_moves_to_another_region_under_a_new_key(bound):
    a, b, _, window, remote = bound
    other = filled(b, b"____", Access.LOCAL_WRITE | Access.MW_BIND)
    b.post_invalidate(window, signaled=False)
    moved = b.post_bind(window, other, Access.REMOTE_WRITE)
    one(b.send_cq)
    a.post_write(b"next", moved, signaled=False)
    deliver(a, b)
    assert (moved.rkey != remote.rkey, other.view) == (True, b"next")


@pytest.mark.parametrize("closed", ["region", "qp", "reset"])
def test_a_bound_window_closes_with_its_region_or_qp(bound, closed):
    _, b, region, window, _ = bound
    {"region": region.close, "qp": b.close, "reset": b.reset}[closed]()
    assert window.closed


def test_a_type_1_window_is_revoked_by_binding_it_to_nothing(rc):
    a, b = rc
    try:
        window = b.pd.alloc_window(1)
    except ibpy.NotSupported as error:
        pytest.skip(error.strerror)
    region = filled(b, b"....", Access.LOCAL_WRITE | Access.MW_BIND)
    remote = b.post_bind(window, region, Access.REMOTE_WRITE)
    one(b.send_cq)
    a.post_write(b"open", remote)
    one(a.send_cq)
    b.post_bind(window, region[0:0], Access(0))
    one(b.send_cq)
    a.post_write(b"shut", remote)
    assert (failure(a.send_cq), region.view) == (Status.REM_ACCESS_ERR, b"open")
