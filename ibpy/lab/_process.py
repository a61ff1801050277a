"""Starting and ending processes, so that none outlives the lab."""

from __future__ import annotations

import errno
import marshal
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ibpy._errors import Timeout
from ibpy._text import printable
from ibpy.lab import _supervisor
from ibpy.lab._errors import LabError

CANNOT_RUN, NOT_FOUND = 126, 127
SBIN = "/usr/local/sbin:/usr/sbin:/sbin"
_STOP_TIMEOUT = 5
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


@dataclass(frozen=True, kw_only=True)
class Job:
    """The checked arguments of `Fabric.run`."""

    command: list[str]
    env: dict[str, str]
    cwd: Path
    share: list[Path]
    timeout: float | None
    stdin: int
    stdout: int
    stderr: int

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """The fabric's variables override ours, and the caller's override both."""
        return {**os.environ, "PWD": str(self.cwd), **variables, **self.env}

    def timed_out(self) -> Timeout:
        return Timeout(f"{self.command[0]} was ended at its time limit of {self.timeout:g} s")

    def exec_error(self) -> int | None:
        """The errno that will keep the command from starting on this machine, if it shows now."""
        name = self.command[0]
        folders = [""] if os.sep in name else os.get_exec_path(self.environment({}))
        paths = (self.cwd / folder / name for folder in folders)
        found = [path for path in paths if os.access(path, os.F_OK)]
        if any(path.is_file() and os.access(path, os.X_OK) for path in found):
            return None
        return errno.EACCES if found else errno.ENOENT

    def not_started(self, code: int) -> int:
        """Says why the command did not start, as a shell would, and returns a shell's status."""
        reason = "command not found" if code == errno.ENOENT else os.strerror(code)
        os.write(self.stderr, f"ibpy: {printable(self.command[0])}: {reason}\n".encode())
        return NOT_FOUND if code == errno.ENOENT else CANNOT_RUN


class Interrupted(BaseException):
    """Unwinds a fabric that was told to stop while no command was running."""

    def __init__(self, number: int) -> None:
        self.signal = number


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a program to stop. Under nohup, SIGHUP is not one."""
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM] + ([] if under_nohup else [signal.SIGHUP])


class Signals:
    """Hands each request to stop to `relay`. Until one is set, the first raises Interrupted."""

    def __init__(self) -> None:
        self.relay: Callable[[int], object] | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in stop_signals():
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def ignore(self) -> None:
        """Ignores further signals, so that none interrupts the teardown."""
        self.relay = lambda _: None

    def _handle(self, number: int, _: object) -> None:
        if self.relay is None:
            self.ignore()
            raise Interrupted(number)
        self.relay(number)


def which(name: str) -> str | None:
    """Looks in the sbin folders too, which an ordinary user's PATH lacks."""
    return shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:{SBIN}")


def find_program(name: str, package: str) -> str:
    if path := which(name):
        return path
    raise LabError(f"this lab needs the program {name}; install {package}")


def spawn_daemon(command: Sequence[str | Path], **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process that Ctrl-C does not reach, and that dies with the calling thread."""
    die_with_parent = _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return subprocess.Popen(command, start_new_session=True, preexec_fn=die_with_parent, **options)


def kill_daemon(process: subprocess.Popen[bytes]) -> None:
    """Ends a process from `spawn_daemon`, with its children."""
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def run_tool(*command: str | Path, cwd: Path | None = None, input: bytes = b"") -> bytes:
    """Runs a set-up step and returns its output. A failure quotes the end of what it said."""
    pipe = subprocess.PIPE
    # A make that started us must not hand its variables to a make that we start.
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    with spawn_daemon(
        command, cwd=cwd, env=env | {"LC_ALL": "C"}, stdin=pipe, stdout=pipe, stderr=pipe
    ) as process:
        try:
            output, errors = process.communicate(input)
        finally:
            kill_daemon(process)
    if process.returncode:
        said = "; ".join(errors.decode(errors="replace").strip().splitlines()[-3:])
        raise LabError(f"{Path(command[0]).name} failed with status {process.returncode}: {said}")
    return output


def in_foreground(descriptor: int) -> bool:
    """Whether this is our terminal, and what is typed there goes to our process group."""
    try:
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    except OSError:
        return False


def run_here(job: Job, environment: Mapping[str, str], signals: Signals) -> int:
    # At a terminal the command stays in our process group, so that job control works and Ctrl-C
    # reaches it directly. Elsewhere it gets its own, so that we can signal its children too.
    interactive = any(map(in_foreground, (job.stdin, job.stdout, job.stderr)))
    mask = list(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, ())))
    order = marshal.dumps((job.command, dict(environment), mask, not interactive, _STOP_TIMEOUT))
    early: list[int] = []
    signals.relay = early.append
    channel, theirs = socket.socketpair()
    with channel:
        with theirs:
            supervisor = _start_supervisor(job, theirs.fileno(), own_session=not interactive)

        def relay(number: int) -> None:
            if not (interactive and number == signal.SIGINT):
                supervisor.send_signal(number)

        try:
            channel.sendall(order)
            signals.relay = relay
            for number in early:
                supervisor.send_signal(number)
            # Given a limit, this polls, and so also notices a signal that reached another thread.
            status = supervisor.wait(job.timeout or math.inf)
        except subprocess.TimeoutExpired:
            raise job.timed_out() from None
        finally:
            signals.ignore()
            supervisor.send_signal(_supervisor.END)
            supervisor.wait()
        with suppress(BlockingIOError):
            if code := channel.recv(1, socket.MSG_DONTWAIT):
                return job.not_started(code[0])
    return status if status >= 0 else 128 - status


def _start_supervisor(job: Job, channel: int, *, own_session: bool) -> subprocess.Popen[bytes]:
    end_with_parent = _prctl(_PR_SET_PDEATHSIG, _supervisor.END)
    adopt_orphans = _prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _supervisor.SIGNALS)
        os.set_inheritable(channel, True)
        end_with_parent()
        adopt_orphans()

    return subprocess.Popen(
        [sys.executable, "-I", "-S", _supervisor.__file__, str(channel)],
        cwd=job.cwd,
        stdin=job.stdin,
        stdout=job.stdout,
        stderr=job.stderr,
        close_fds=False,  # what our own caller passed down, as for `<(command)`
        start_new_session=own_session,
        preexec_fn=prepare,
    )


def _prctl(option: int, value: int) -> Callable[[], object]:
    import ctypes

    prctl = ctypes.CDLL(None).prctl  # looked up now: the forked child must take no lock
    return lambda: prctl(option, int(value))
