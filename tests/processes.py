import contextlib
import ctypes
import gc
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import traceback
import warnings
from pathlib import Path


def in_fork(function):
    """Runs `function` in a forked child, which is far quicker than a new interpreter in a guest."""
    read_end, write_end = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid == 0:
        try:
            os.write(write_end, pickle.dumps(function()))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(write_end)
    with os.fdopen(read_end, "rb") as pipe:
        result = pipe.read()
    assert os.waitpid(pid, 0)[1] == 0, "the child crashed"
    assert result, "the child raised"
    return pickle.loads(result)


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


def run_script(source, **options):
    return subprocess.run(
        [sys.executable, "-c", source], capture_output=True, text=True, timeout=120, **options
    )


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


def memory_in_use():
    """Resident bytes, without freed memory that glibc keeps or files that the kernel pages in."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = Path("/proc/self/status").read_text()
    return sum(int(kib) << 10 for kib in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status))


def kernel_objects():
    """The lines of `rdma resource` that belong to this process; none where there is no RDMA."""
    if not Path("/sys/module/ib_core").exists():
        return []
    commands = "".join(f"resource show {kind}\n" for kind in ("ctx", "pd", "cq", "qp", "mr", "srq"))
    shown = subprocess.run(
        ["rdma", "-b", "-"], input=commands, capture_output=True, text=True, check=True
    )
    return [line for line in shown.stdout.splitlines() if f" pid {os.getpid()} " in line]
