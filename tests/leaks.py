"""Ways to see that nothing was left behind, also by Ctrl-C."""

import contextlib
import gc
import itertools
import os
import sys
import threading
from collections import Counter
from unittest import mock

from ibpy._runtime import Workers, workers
from ibpy.cm._devices import _pool
from tests.waiting import eventually


def descriptors():
    """What each open descriptor is."""
    targets = []
    for fd in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with contextlib.suppress(OSError):
            targets.append(os.readlink(f"/proc/self/fd/{fd}").partition(":[")[0])  # noqa: PTH115
    return targets


def census():
    """This process's descriptors and threads, and what is open on the devices that cm opened."""
    objects = [
        str(child) for device in list(_pool.value.users) for child in device._living_children()
    ]
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("ibpy-")]
    return Counter(descriptors() + objects + threads)


@contextlib.contextmanager
def nothing_left_behind(collect=False):
    """Idle threads get time to end. The garbage collector has a say only with `collect`."""

    def leftovers():
        if collect:
            gc.collect()
        return census() - before

    eventually(lambda: "ibpy-worker" not in census())
    before = census()
    yield
    with contextlib.suppress(AssertionError):
        eventually(lambda: not leftovers(), timeout=30)
    assert not leftovers(), f"left behind: {dict(leftovers())}"


def interrupt_everywhere(job, every=1, after=lambda: None):
    """Runs `job` over and over, with Ctrl-C a little later each time. Returns how many times.

    Python looks for signals as a function begins, and as a call into C returns.
    """
    for moment in itertools.count(0, every):
        steps = itertools.count(moment, -1)

        def interrupt(frame, event, _, steps=steps):
            if event in ("call", "c_return") and not next(steps):
                raise KeyboardInterrupt

        hook, sys.unraisablehook = sys.unraisablehook, lambda _: None  # one in a finalizer
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                job()
            finally:
                sys.setprofile(None)
                sys.unraisablehook = hook
        after()
        if next(steps) >= 0:
            break
    return moment // every


@contextlib.contextmanager
def no_new_threads():
    """As under a container's limit on processes. No idle worker is left to take a call either."""
    with (
        mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("no new thread")),
        mock.patch.object(workers, "_pools", Workers("worker")._pools),
    ):
        yield
