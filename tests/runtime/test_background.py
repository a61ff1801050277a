"""Workers, the background loop, fork, and the system's own errors."""

import errno
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
from functools import partial

import pytest

import ibpy
from ibpy._errors import system_errors
from ibpy._runtime import (
    Loop,
    PerProcess,
    WaitQueue,
    Workers,
    deadline_after,
    run_blocking,
    run_in_background,
    sleep,
    start_thread,
    workers,
)
from tests.leaks import interrupt_everywhere, nothing_left_behind
from tests.processes import forked


def test_calls_that_block_do_not_hold_each_other_up_and_their_threads_end():
    together = threading.Barrier(41)
    with nothing_left_behind():
        for _ in range(40):
            workers.submit(together.wait, 60)
        together.wait(60)


def test_one_worker_keeps_the_order_and_outlives_an_error(caplog):
    serial, seen = Workers("serial", limit=1), []
    for number in range(50):
        serial.submit(seen.append, number)
        serial.submit(divmod, 1, 0)
    assert run_blocking(serial.call(seen.copy)) == list(range(50))
    assert "ZeroDivisionError" in caplog.text


def test_a_call_is_left_behind_at_its_deadline_and_skipped_if_it_has_not_begun():
    serial, release, ran = Workers("serial", limit=1), threading.Event(), []
    for call in partial(release.wait, 60), partial(ran.append, 1):
        with pytest.raises(ibpy.Timeout):
            run_blocking(serial.call(call, deadline=deadline_after(0.05)))
    release.set()
    with pytest.raises(KeyError):
        run_blocking(serial.call({}.pop, "missing"))
    assert ran == []


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_ctrl_c_at_any_moment_of_a_call_leaves_no_thread_stuck():
    def job():
        run_blocking(Workers("fresh").call(int))
        run_in_background(sleep(0))

    with nothing_left_behind(collect=True):
        assert interrupt_everywhere(job) > 50
    assert run_blocking(workers.call(int, "7")) == 7


def test_cancelled_timers_do_not_pile_up():
    loop = Loop()
    for _ in range(1000):
        loop.call_at(deadline_after(60), print).cancel()
    assert len(loop._timers) <= 32
    loop.close()


def test_work_runs_in_the_network_namespace_of_whoever_gave_it():
    script = """
import ctypes, os, queue, threading
from ibpy._runtime import run_blocking, run_in_background, sleep, workers
here, answers = lambda: os.readlink("/proc/thread-self/ns/net"), queue.SimpleQueue()
async def report():
    answers.put(here())
    await sleep(60)
def ask():
    run_in_background(report())
    print(here(), answers.get(), run_blocking(workers.call(here)))
ask()
threading.Thread(target=lambda: (ctypes.CDLL(None).unshare(0x40000000), ask())).start()
"""
    shown = subprocess.check_output(["unshare", "-r", sys.executable, "-c", script], text=True)
    outside, inside = (set(line.split()) for line in shown.splitlines())
    assert len(outside) == len(inside) == 1
    assert outside != inside


def test_a_forked_child_starts_afresh_and_holds_no_connection_open():
    state, (ours, theirs), ran = PerProcess(list), socket.socketpair(), queue.SimpleQueue()
    state.value.append("parent")
    source = WaitQueue().watch(ours.fileno())
    source.close_on_fork()
    run_in_background(sleep(1))
    run_blocking(workers.call(int))

    async def in_child():
        ran.put(await workers.call(os.getpid))

    def child(pipe):
        run_in_background(in_child())
        pipe.send((state.value, ran.get(timeout=60)))
        pipe.poll(None)

    with theirs, forked(child) as (pid, pipe):
        assert (pipe.recv(), state.value) == (([], pid), ["parent"])
        source.close()
        ours.close()
        theirs.settimeout(60)
        assert theirs.recv(1) == b""


@pytest.mark.parametrize(
    ("code", "kind"), [(errno.EMFILE, OSError), (errno.EACCES, PermissionError)]
)
def test_a_system_error_keeps_its_class_and_errno(code, kind):
    with pytest.raises(kind, match="cannot go on: why") as caught, system_errors("cannot go on"):
        raise OSError(code, "why")
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert (isinstance(error, ibpy.Error), isinstance(error, kind)) == (True, True)
        assert error.errno == code


def test_a_thread_that_cannot_start_is_an_error_of_ibpy_and_a_runtime_error():
    usual = threading.stack_size(1 << 46)
    try:
        with pytest.raises(RuntimeError, match="cannot start a thread") as caught:
            start_thread("huge", print)
    finally:
        threading.stack_size(usual)
    assert isinstance(caught.value, ibpy.Error)


def test_a_task_that_exits_does_not_end_the_loop_of_the_others():
    done = queue.SimpleQueue()

    async def leave():
        sys.exit(1)

    async def stay():
        await sleep(0.05)
        done.put(True)

    run_in_background(stay())
    run_in_background(leave())
    assert done.get(timeout=60)
