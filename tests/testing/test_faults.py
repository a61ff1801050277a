"""The faults that the embedded device, rxe and siw have in common, and the skips for the rest."""

import time

import pytest

import ibpy
from ibpy.testing._selection import is_embedded

PATIENCE = 30


def send(pair, text):
    pair.a.qp.post_send(text, to=pair.b.endpoint)
    pair.a.send_cq.wait(1, PATIENCE)


def receiver(end, count):
    inbox = end.pd.alloc(64 * count)
    for n in range(count):
        end.qp.post_recv(inbox[64 * n : 64 * n + 64], wr_id=64 * n)

    def receive():
        (done,) = end.recv_cq.wait(1, PATIENCE)
        return bytes(inbox.view[done.wr_id + 40 : done.wr_id + done.byte_len])

    return receive


def test_a_failed_qp_flushes_its_requests(rc_pair, faults):
    rc_pair.b.qp.post_recv(rc_pair.b.pd.alloc(8), wr_id=7)
    faults.fail_qp(rc_pair.b.qp)
    (flushed,) = rc_pair.b.recv_cq.wait(1, PATIENCE, check=False)
    assert (flushed.wr_id, flushed.status) == (7, ibpy.Status.WR_FLUSH_ERR)


def test_datagrams_are_dropped_doubled_and_delayed(ud_pair, faults):
    receive = receiver(ud_pair.b, 8)
    faults.impair(drop=1)
    send(ud_pair, b"lost")
    faults.impair(duplicate=1)
    send(ud_pair, b"twice")
    assert [receive(), receive()] == [b"twice"] * 2
    faults.impair(delay=0.3)
    start = time.monotonic()
    send(ud_pair, b"late")
    assert receive() == b"late"
    assert time.monotonic() - start >= 0.3
    faults.clear()
    send(ud_pair, b"once")
    send(ud_pair, b"again")
    assert [receive(), receive()] == [b"once", b"again"]


def test_a_port_goes_down_and_comes_back(rdma_device, ud_pair, faults, notes):
    receive = receiver(ud_pair.b, 1)
    with rdma_device.events() as events:
        faults.port_down()
        while events.get(PATIENCE).type != ibpy.EventType.PORT_ERR:
            pass
    assert rdma_device.port.state != ibpy.PortState.ACTIVE
    faults.port_up()
    ud_pair.a.qp.reset()  # later builds of Linux 6.12 fail the QPs of a link that is taken down
    send(ud_pair, b"back")
    assert receive() == b"back"
    assert len(notes()) == is_embedded(rdma_device.name)


def test_other_faults_work_or_skip_with_the_reason(rdma_device, faults):
    if is_embedded(rdma_device.name):
        faults.fail_registration()
        with pytest.raises(ibpy.VerbsError):
            rdma_device.alloc_pd().alloc(64)
    else:
        with pytest.raises(pytest.skip.Exception, match="only the embedded device"):
            faults.fail_registration()
    with pytest.raises(AttributeError):
        faults.set_on_fire()


@pytest.fixture
def notes(request):
    """Takes the lines that would go into the summary."""

    def take():
        properties = request.node.user_properties
        taken = [text for name, text in properties if name == "rdma_note"]
        properties[:] = [each for each in properties if each[0] != "rdma_note"]
        return taken

    return take


def test_rc_waits_while_the_wire_is_cut(rc_pair, faults, notes):
    a, b = rc_pair
    b.qp.post_recv(b.pd.alloc(8))
    faults.impair(drop=1, reliable=True)
    a.qp.post_send(b"late")
    with pytest.raises(ibpy.Timeout):
        b.recv_cq.wait(1, 0.1)
    faults.clear()
    b.recv_cq.wait(1, PATIENCE)
    assert notes() == []


def test_an_impairment_that_met_no_packet_is_noted(rdma_device, faults, notes):
    faults.impair(delay=1)
    faults.impair()
    (note,) = notes()
    assert note.startswith(f"impair(delay=1) on {rdma_device.name} touched no packet: ")


def test_nothing_passes_a_port_that_is_down(rc_pair, faults):
    a, b = rc_pair
    b.qp.post_recv(b.pd.alloc(8))
    faults.port_down()
    a.qp.post_send(b"lost")
    with pytest.raises(ibpy.Timeout):
        b.recv_cq.wait(1, 0.2)
