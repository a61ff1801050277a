"""Two ends on one machine, and a way to see that nothing was left behind."""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import threading
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import pytest

import ibpy
import ibpy.cm
import ibpy.lab
from ibpy.cm._devices import _pool
from tests.waiting import eventually

PATIENCE = 60
LAB = ibpy.lab.current()
EMULATED = bool(LAB and LAB.emulated)


soak_if_emulated = pytest.mark.soak if EMULATED else lambda test: test


def post_receive(conn):
    conn.context = conn.pd.alloc(4096)
    conn.qp.post_recv(conn.context, wr_id=1)


def carries(sender, receiver, message=b"hello"):
    """Whether a message gets across. The receiver must have run `post_receive`."""
    sender.qp.post_send(message)
    sender.send_cq.wait(1, PATIENCE)
    [done] = receiver.recv_cq.wait(1, PATIENCE)
    return bytes(receiver.context.view[: done.byte_len]) == message


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


def address_of(device):
    """The embedded device's addresses are not the host's, so TCP goes over loopback there."""
    ifindex = device.port.select_gid().ifindex
    if device.name.startswith("soft") or not ifindex:
        return "127.0.0.1"
    shown = subprocess.check_output(["ip", "-j", "address", "show", socket.if_indextoname(ifindex)])
    return json.loads(shown)[0]["addr_info"][0]["local"]


@dataclass
class Net:
    """Listens on one device and connects from its twin, if it has one. Closes all that it makes."""

    provider: str
    host: str
    device: str
    client_device: str
    stack: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def listening(self, **options):
        defaults = {"provider": self.provider, "device": self.device, "setup": post_receive}
        return defaults | {"handshake_timeout": PATIENCE} | options

    def connecting(self, **options):
        defaults = {"provider": self.provider, "device": self.client_device, "setup": post_receive}
        return defaults | {"timeout": PATIENCE} | options

    def listen(self, port=0, **options):
        listener = ibpy.cm.listen((self.host, port), **self.listening(**options))
        return self.stack.enter_context(listener)

    def connect(self, listener, **options):
        conn = ibpy.cm.connect(listener.address, **self.connecting(**options))
        return self.stack.enter_context(conn)

    def accept(self, listener):
        return self.stack.enter_context(listener.accept(PATIENCE))

    def pair(self, listening=None, **connecting):
        listener = self.listen(**listening or {})
        return self.connect(listener, **connecting), self.accept(listener)


def census():
    """This process's descriptors and threads, and what is open on the devices that cm opened."""
    targets = []
    for fd in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with contextlib.suppress(OSError):
            targets.append(os.readlink(f"/proc/self/fd/{fd}").partition(":[")[0])  # noqa: PTH115
    objects = [str(child) for device in _pool._users for child in device._living_children()]
    objects += map(str, _pool._users.elements())
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("ibpy-")]
    return {"descriptors": sorted(targets), "objects": sorted(objects), "threads": sorted(threads)}


@contextlib.contextmanager
def nothing_left_behind():
    """Threads that are winding down get time to do so; the garbage collector gets no say."""

    def quiet():
        return not {"ibpy-connect", "ibpy-handshake", "ibpy-disconnect"} & {
            thread.name for thread in threading.enumerate()
        }

    eventually(quiet)
    before = census()
    yield
    with suppress(AssertionError):  # the next line says what is left
        eventually(lambda: not _surplus(census(), before))
    assert not _surplus(census(), before)


def _surplus(after, before):
    return {
        kind: extra
        for kind in after
        if (extra := list((Counter(after[kind]) - Counter(before[kind])).elements()))
    }


@contextlib.contextmanager
def forked(function):
    """Runs `function(pipe)` in a child, and gives its pid and the other end of the pipe."""
    ours, theirs = multiprocessing.Pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        try:
            ours.close()
            function(theirs)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    theirs.close()
    try:
        yield pid, ours
    finally:
        ours.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
