import contextlib
import copy
import gc
import itertools
import signal
import time
import weakref

import pytest

import ibpy
from ibpy import Feature, QPType
from ibpy._conformance.links import PATIENCE, one
from tests.cm.support import EMULATED
from tests.leaks import interrupt_everywhere, nothing_left_behind
from tests.processes import descriptors, kernel_objects, memory_in_use, run_script


def family(name):
    """One of everything that depends on another, with a request posted."""
    device = ibpy.open(name)
    pd, cq = device.alloc_pd(), device.create_cq(8)
    qp, mr = pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq), pd.alloc(64)
    qp.post_recv(mr)
    return {"device": device, "pd": pd, "cq": cq, "qp": qp, "mr": mr}


@pytest.fixture
def nothing_leaks(rdma_device_name):
    family(rdma_device_name)["device"].close()  # loads what stays loaded
    gc.collect()
    before = descriptors(), kernel_objects()
    yield
    gc.collect()
    assert descriptors() <= before[0]  # an earlier test's idle threads may have ended meanwhile
    assert kernel_objects() == before[1]


@pytest.mark.usefixtures("nothing_leaks")
@pytest.mark.parametrize("how", ["close", "drop", "cycle"])
def test_any_order_of_teardown_releases_everything(rdma_device_name, how):
    for order in itertools.islice(itertools.permutations(range(5)), 0, None, 5):
        objects = list(family(rdma_device_name).values())
        gone = [weakref.ref(each) for each in objects]
        for index, following in zip(order, order[1:] + order[:1], strict=True):
            if how == "close":
                objects[index].close()
            elif how == "cycle":
                objects[index].friend = objects[following]
        for index in order:
            objects[index] = None
        if how == "cycle":
            gc.collect(1)
        else:
            assert [reference() for reference in gone] == [None] * 5


def test_closing_a_parent_closes_its_children_and_no_others(rdma_device_name):
    expected = {"device": "device pd cq qp mr", "pd": "pd qp mr", "cq": "cq qp", "mr": "mr"}
    for closed, children in expected.items():
        objects = family(rdma_device_name)
        objects[closed].close()
        assert [name for name, each in objects.items() if each.closed] == children.split()


def test_a_second_close_does_nothing_and_use_names_the_object(rdma_device_name):
    device, pd, cq, qp, mr = family(rdma_device_name).values()
    piece, batch, port = mr[:8], qp.recv_batch([mr]), device.port
    device.close()
    uses = {
        device: [
            device.alloc_pd,
            device.events,
            port.query,
            port.gids,
            lambda: device.create_cq(1),
        ],
        pd: [lambda: pd.alloc(1), lambda: pd.register(bytearray(1)), pd.__enter__],
        cq: [cq.poll, cq.arm, cq.wait, lambda: cq.poll_into(ibpy.Completions(1))],
        qp: [qp.query, qp.reset, batch.post, lambda: qp.post_send(b""), lambda: qp.send_room],
        mr: [lambda: mr.view, lambda: mr.remote, lambda: mr[:1], lambda: piece.view],
    }
    for each, calls in uses.items():
        each.close()
        for call in calls:
            with pytest.raises(ibpy.ClosedError) as raised:
                call()
            assert str(raised.value) == f"{each} is closed"


def test_objects_cannot_be_copied_or_used_half_made(rdma_device_name):
    for each in family(rdma_device_name).values():
        with pytest.raises(TypeError):
            copy.copy(each)
        assert type(each).__new__(type(each)).closed
    with pytest.raises(ibpy.ClosedError):
        ibpy.QueuePair.__new__(ibpy.QueuePair).post_send(b"")


def test_completions_outlive_their_qp(rc):
    a, b = rc
    b.recv_batch([b.pd.alloc(1)] * 2, wr_ids=[5, 6]).post()
    b.recv_cq.arm()
    a.post_send(b"x")
    b.recv_cq.channel.get(PATIENCE)
    b.close()
    assert one(b.recv_cq).wr_id == 5
    assert not any(wc.ok for wc in b.recv_cq.poll())


@pytest.mark.rdma("direct_connect")
def test_a_script_that_raises_with_events_in_hand_exits_with_its_own_traceback(rdma_device):
    result = run_script(
        "import ibpy, threading, time\n"
        "dev = ibpy.open(); cq = dev.create_cq(8); pd = dev.alloc_pd()\n"
        "qp = pd.create_qp(ibpy.QPType.RC, send_cq=cq, recv_cq=cq); qp.connect(qp.endpoint)\n"
        "cq.arm(); qp.post_recv(pd.alloc(8)); qp.post_send(b'x'); cq.channel.get(30)\n"
        "cq.arm(); qp.post_recv(pd.alloc(8)); qp.post_send(b'x'); cq.wait(4, 30, spin=True)\n"
        "threading.Thread(target=cq.wait, kwargs={'spin': True}, daemon=True).start()\n"
        "print(time.monotonic(), flush=True); raise KeyError('mine')"
    )
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "KeyError: 'mine'")
    assert result.stderr.count("Traceback") == 1
    assert time.monotonic() - float(result.stdout) < PATIENCE


def open_and_close_everything(name):
    with ibpy.open(name) as device, device.events() as events:
        pd, cq = device.alloc_pd(), device.create_cq(8)
        srq = pd.create_srq(4)
        qp = pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq, srq=srq)
        srq.post_recv(pd.register(bytearray(4096)))
        events.poll()
        if device.supports(Feature.DIRECT_CONNECT):
            qp.connect(qp.endpoint)
            qp.post_send(bytes(1000))
            cq.wait(2, PATIENCE)
            pd.create_ah(qp.path)
            pd.alloc_window()


@pytest.mark.usefixtures("nothing_leaks")
@pytest.mark.parametrize("rounds", [50, pytest.param(1000, marks=pytest.mark.soak)])
def test_opening_and_closing_everything_leaves_memory_and_descriptors_flat(
    rdma_device_name, rounds
):
    def after(count):
        for _ in range(count):
            open_and_close_everything(rdma_device_name)
        return memory_in_use(), len(gc.get_objects())

    (memory_before, objects_before), (memory, objects) = after(rounds // 5), after(rounds)
    print(f"{objects - objects_before:+} objects, {memory - memory_before:+} bytes")
    assert objects - objects_before < 20
    assert memory - memory_before < 1 << 20


@pytest.mark.usefixtures("nothing_leaks")
def test_ctrl_c_during_teardown_is_raised_and_leaves_nothing(rdma_device_name, monkeypatch):
    device, _, cq, qp, _ = family(rdma_device_name).values()
    interruptions = [KeyboardInterrupt, KeyboardInterrupt]

    def once_interrupted(method):
        def interrupted(self):
            monkeypatch.setattr(type(self), method.__name__, method)
            raise interruptions.pop()

        return interrupted

    monkeypatch.setattr(type(cq), "close", once_interrupted(type(cq).close))
    monkeypatch.setattr(type(qp), "_free", once_interrupted(type(qp)._free))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt):
                device.close()
    finally:
        signal.signal(signal.SIGINT, previous)
    device.close()
    assert (interruptions, cq.closed, qp.closed) == ([], True, True)


def test_cqs_that_were_waited_on_keep_one_descriptor_each(rdma_device):
    before, cqs = descriptors(), [rdma_device.create_cq(1) for _ in range(100)]
    for cq in cqs:
        with pytest.raises(ibpy.Timeout):
            cq.wait(1, 0)
    assert descriptors() - before <= 100 + 2 * 32


def test_ctrl_c_at_any_moment_of_making_objects_leaves_nothing(rdma_device_name):
    def job():
        with ibpy.open(rdma_device_name) as device:
            pd, cq = device.alloc_pd(), device.create_cq(64)
            made = pd.create_qp(ibpy.QPType.RC, send_cq=cq, recv_cq=cq), pd.alloc(64)
            device.events().fileno()
            with contextlib.suppress(ibpy.Timeout):
                cq.wait(1, 0.0002)
            return made

    job()
    gc.collect()
    before = kernel_objects()
    with nothing_left_behind(collect=True):
        assert interrupt_everywhere(job, every=23 if EMULATED else 1) > 10
    assert kernel_objects() == before
