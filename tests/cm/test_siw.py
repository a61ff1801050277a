"""siw's races: it answers a connect before it watches the socket, and it flushes only once."""

import contextlib
import os
import subprocess
import threading
from pathlib import Path

import pytest

import ibpy.cm
from ibpy._runtime import run_in_background
from tests.processes import forked
from tests.waiting import eventually

from .support import PATIENCE

CONNECTS = 200  # of which about one in twenty meets the gap, for a client that does not pause


@pytest.fixture
def preemptible_kernel(tmp_path):
    subprocess.run(["mount", "-t", "debugfs", "none", tmp_path], check=True)
    setting = Path(tmp_path, "sched/preempt")
    before = setting.read_text().partition("(")[2].partition(")")[0]
    setting.write_text("full")
    yield
    setting.write_text(before)
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.guest
@pytest.mark.soak  # switching preemption patches the kernel, which can crash an emulated guest
def test_a_first_message_reaches_a_listener_that_its_client_preempts(siw, preemptible_kernel):
    def serve(pipe):
        os.sched_setaffinity(0, {0})
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        listener = siw.listen()
        pipe.send(listener.address)
        while True:
            with listener.accept(PATIENCE) as conn:
                conn.recv_cq.wait(1, PATIENCE)

    def greet(pipe):
        os.sched_setaffinity(0, {0})
        for _ in range(CONNECTS):
            with ibpy.cm.connect(address, **siw.connecting()) as conn:
                conn.qp.post_send(b"first")
                conn.wait_disconnect(10)
        pipe.send("all were read")

    with forked(serve) as (_, server):
        address = server.recv()
        with forked(greet) as (_, client):
            assert client.recv() == "all were read"


@pytest.mark.guest
def test_what_is_posted_after_siw_has_flushed_and_before_ibpy_knows_is_flushed_too(siw):
    client, server = siw.pair(setup=None)
    held, release = threading.Event(), threading.Event()

    async def hold_up_the_monitor():
        held.set()
        release.wait(PATIENCE)

    run_in_background(hold_up_the_monitor())
    try:
        held.wait(PATIENCE)
        server.close()
        eventually(lambda: client.qp.state is ibpy.QPState.ERR)
        for _ in range(5):
            with contextlib.suppress(ibpy.VerbsError):  # siw refuses some, having queued them
                client.qp.post_send(b"late")
        posted = client.qp.max_send_wr - client.qp.send_room
    finally:
        release.set()
    flushed = client.send_cq.wait(posted, PATIENCE, check=False)
    assert {done.status for done in flushed} == {ibpy.Status.WR_FLUSH_ERR}
