import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import ibpy

DEPTH, SLOT, GRH = 512, 64, 40
PATIENCE = 30
RIGHTS = (
    ibpy.Access.LOCAL_WRITE
    | ibpy.Access.REMOTE_WRITE
    | ibpy.Access.REMOTE_READ
    | ibpy.Access.REMOTE_ATOMIC
)

without_rdma_cm = pytest.mark.skipif(
    Path("/sys/class/infiniband/soft0").exists(), reason="in a lab the embedded device has rdma_cm"
)


class End:
    """A QP that sends and receives numbers."""

    def __init__(self, device, kind, **options):
        self.device, self.pd = device, device.alloc_pd()
        self.sends, self.receives = device.create_cq(DEPTH), device.create_cq(DEPTH)
        self.qp = self.pd.create_qp(
            ibpy.QPType[kind],
            send_cq=self.sends,
            recv_cq=self.receives,
            max_send_wr=DEPTH,
            max_recv_wr=DEPTH,
            **options,
        )
        self.memory = self.pd.alloc(DEPTH * SLOT, access=RIGHTS)
        self._skip = GRH if kind == "UD" else 0

    def expect(self, count=DEPTH):
        for slot in range(count):
            self.qp.post_recv(self.memory[slot * SLOT : (slot + 1) * SLOT], wr_id=slot)

    def send(self, *numbers, to=None):
        """Returns how each send ended."""
        for number in numbers:
            self.qp.post_send(number.to_bytes(4), to=to)
        return [wc.status for wc in self.sends.wait(len(numbers), timeout=PATIENCE, check=False)]

    def received(self, count=None):
        """Waits for `count` numbers, or takes those that are there."""
        done = self.receives.wait(count, PATIENCE) if count else self.receives.poll(DEPTH)
        starts = (wc.wr_id * SLOT + self._skip for wc in done)
        return [int.from_bytes(self.memory.view[start : start + 4]) for start in starts]


def path_to(end, **changes):
    """A path that no subnet administrator is asked for."""
    endpoint = end.qp.endpoint
    return ibpy.Path(**{"dgid": endpoint.gid, "dlid": endpoint.lid} | changes)


@contextmanager
def open_ends(kind, *, pkey=None, sl=0):
    with ibpy.open("soft0") as first, ibpy.open("soft1") as second:
        a, b = End(first, kind, pkey=pkey), End(second, kind, pkey=pkey)
        for end, peer in (a, b), (b, a):
            path = path_to(peer, sl=sl, pkey=pkey or 0xFFFF)
            end.qp.connect(peer.qp.endpoint, path=path, ack_timeout=10)
        yield a, b


def event_types(stream):
    return [event.type.name for event in iter(stream.poll, None)]


def need(program):
    if not (found := shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")):
        pytest.skip(f"{program} is not installed")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(*command, **options):
    """A process with its output piped, which does not outlive the block."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def python(script, *arguments, **options):
    return running(sys.executable, "-uc", script, *arguments, **options)
