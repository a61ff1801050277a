"""Loss, broken links, new partitions and a dying SM."""

import itertools
import os
import signal
import subprocess
import sys
import time

import pytest

import ibpy
import ibpy.cm
from ibpy import EventType, mad
from ibpy.sa import MCMemberRecord, NoPath, SAClient
from tests.lab.ibsim.support import console, on
from tests.waiting import eventually


def has_path(sa, dest, **options):
    sa.invalidate()
    return isinstance(sa.paths([(dest, options)])[0], ibpy.Path)


def test_look_ups_go_on_through_thirty_percent_loss(sa):
    def is_lost():
        try:
            agent.request(mad.Mad(3, 2, 1, 1), mad.Address(11), timeout=0.5, retries=0)
        except ibpy.Timeout:
            return True
        return False

    console('Error "node1"[1] 30')
    try:
        with mad.open() as port, port.agent(3, 2) as agent:
            eventually(is_lost)
        paths = sa.paths([("storage", {"service_id": n}) for n in range(1000)])
    finally:
        console('Error "node1"[1] 0')
    assert [path for path in paths if not isinstance(path, ibpy.Path) or path.sl != 5] == []


def test_a_broken_link_at_the_far_end_is_no_path(sa):
    console('Unlink "slow"')
    try:
        eventually(lambda: not has_path(sa, 16))
        with pytest.raises(NoPath):
            sa.path(16)
    finally:
        console('ReLink "slow"')
    eventually(lambda: has_path(sa, 16))


def test_our_own_link_raises_port_events_and_drops_the_cache(sa, await_event):
    sa.path(14)
    sa.on_change(lambda: changes.append(None))
    changes = []
    console('Unlink "node1"')
    try:
        await_event(EventType.PORT_ERR)
        eventually(lambda: changes)
        with pytest.raises(ibpy.StateError, match="is DOWN"):
            sa.path(14)
    finally:
        console('ReLink "node1"')
    await_event(EventType.PORT_ACTIVE)
    eventually(lambda: has_path(sa, 14))


def test_a_new_partition_reaches_both_the_verbs_port_and_the_client(sa, edit):
    assert not has_path(sa, 14, pkey=0x8030)
    edit("partitions.conf", "Tenant=", "Extra=0x0030 : ALL=full ;\nTenant=")
    with ibpy.open() as device:
        eventually(lambda: 0x8030 in device.port.pkeys())
    assert sa.path(14, pkey=0x8030).pkey == 0x8030


def test_killed_processes_give_their_client_slots_back():
    script = "import os, ibpy.mad; ibpy.mad.open(); os.kill(os.getpid(), 9)"
    for _ in range(10):  # ibsim has ten
        eventually(
            lambda: subprocess.run([sys.executable, "-c", script], env=on("node2")).returncode == -9
        )


@pytest.mark.skipif("IBPY_IBSIM_STANDBY_PID" not in os.environ, reason="needs --standby")
def test_look_ups_go_on_through_killing_the_master(sa, await_event):
    group = sa.join("ff12:401b:ffff::77", like=sa.join("ff12:401b:ffff::ffff:ffff"))
    known = sa.path("storage")
    os.kill(int(os.environ["IBPY_IBSIM_SM_PID"]), signal.SIGKILL)
    assert sa.path("storage") == known
    deadline = time.monotonic() + 60
    with mad.open() as port:
        for number in itertools.count():
            assert sa.path(15, service_id=number).sl == 5
            if port.status().sm_lid == 15:
                break
            assert time.monotonic() < deadline
    await_event(EventType.SM_CHANGE)
    assert sa.path("node3", qos_class=8).sl == 2
    eventually(lambda: sa.table(MCMemberRecord, mgid=group.mgid))


def test_a_callback_may_close_the_last_client():
    script = """if True:
        import threading
        from ibpy.sa import SAClient
        for _ in range(20):
            sa, closed = SAClient(), threading.Event()
            sa._source.session.watcher.refresh()
            sa.submit_path(14).add_done_callback(lambda _: (sa.close(), closed.set()))
            assert closed.wait(60)
    """
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.filterwarnings("ignore:no subnet administrator")
def test_no_call_outlives_its_timeout_while_the_sm_is_paused(sa):
    """ibsim itself then stalls. A call that hung would meet the test's own time limit."""
    manager, path = int(os.environ["IBPY_IBSIM_SM_PID"]), sa.path("node3")
    peer = ibpy.Endpoint(gid=path.dgid, lid=path.dlid, qp_num=9)
    with ibpy.open() as device, ibpy.cm.listen(("127.0.0.1", 0), provider="socket") as listener:
        cq = device.create_cq(256)
        qp = device.shared_pd.create_qp(ibpy.QPType.RC, send_cq=cq, recv_cq=cq)
        os.kill(manager, signal.SIGSTOP)
        try:
            found = sa.paths([(path.dgid, {"service_id": n}) for n in range(300)], timeout=1.5)
            assert {type(each) for each in found} == {ibpy.Timeout}
            qp.connect(peer, traffic_class=1, timeout=0.2)
            assert qp.path.sl_source == "default"
            with ibpy.cm.connect(listener.address, provider="socket", timeout=2) as conn:
                assert conn.path.sl_source == "default"
            sa.close()
        finally:
            os.kill(manager, signal.SIGCONT)
    with SAClient(timeout=60) as again:
        assert again.path("node3") == path
