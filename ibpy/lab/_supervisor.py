"""The parent of a lab's command. When the command or the lab ends, it ends every process below it.

It is a child subreaper, so it adopts the command's orphans, daemons included. That is a setting of
a whole process, which a library must not change in its caller's. So `_process.run_here` runs this
file as a program of its own, without ibpy or site-packages on its path.
"""

from __future__ import annotations

import marshal
import os
import signal
import sys
import time

END = signal.SIGUSR1
"""Ends the command. The lab sends it at the time limit, and the kernel when the lab dies."""
SIGNALS = END, signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP
"""Blocked from before this program starts, and taken one by one."""


class _Command:
    def __init__(
        self, words: list[str], environment: dict[str, str], mask: list[int], own_session: bool
    ) -> None:
        os.environ["PATH"] = environment.get("PATH", os.defpath)  # where it is looked for
        self._pid = os.posix_spawnp(
            words[0],
            words,
            environment,
            setsid=own_session,
            setsigmask=mask,
            setsigdef=[signal.SIGPIPE, signal.SIGXFSZ],  # Python ignores these
        )
        self._own_session = own_session
        self.status: int | None = None

    def supervise(self) -> None:
        """Passes signals on until the command has ended, or is to be ended."""
        while self.status is None and (number := signal.sigwait(SIGNALS)) != END:
            if number == signal.SIGCHLD:
                self._reap()
            else:
                self._send(number)

    def end_all(self, grace: float) -> None:
        """By SIGTERM, and after `grace` seconds by SIGKILL."""
        if self._reap():
            self._send_to_all(signal.SIGTERM)
        kill_at = time.monotonic() + grace
        while self._reap() and time.monotonic() < kill_at + max(grace, 1):
            if time.monotonic() >= kill_at:
                self._send_to_all(signal.SIGKILL)
            signal.sigtimedwait([signal.SIGCHLD], 0.05)

    def _reap(self) -> bool:
        """Whether any child is still running."""
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == self._pid and self.status is None:
                    code = os.waitstatus_to_exitcode(child[1])
                    self.status = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def _send(self, number: int) -> None:
        if self._own_session:
            _kill(-self._pid, number)
        elif self.status is None:
            _kill(self._pid, number)

    def _send_to_all(self, number: int) -> None:
        if not (tree := descendants(os.getpid())):  # /proc does not show them
            self._send(number)
        for pid in tree:
            _kill(pid, number)


def descendants(pid: int) -> set[int]:
    from pathlib import Path  # slow to import, and most commands leave nothing behind

    if Path("/proc/self").resolve().name != str(os.getpid()):
        return set()  # /proc belongs to another PID namespace, whose numbers are not ours
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            state, parent, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
        except OSError:  # it has just ended
            continue
        if state != b"Z":
            parents[int(folder.name)] = int(parent)
    tree = {pid}
    while children := {child for child, parent in parents.items() if parent in tree} - tree:
        tree |= children
    return tree - {pid}


def _kill(pid: int, number: int) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.kill(pid, number)
    except (ProcessLookupError, PermissionError):
        pass


def _main(channel: int) -> int:
    """Reads the job from `channel`, and writes an errno back if the command does not start."""
    os.set_inheritable(channel, False)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, it would never come
    with os.fdopen(channel, "rb", closefd=False) as job:
        *arguments, grace = marshal.load(job)
    try:
        command = _Command(*arguments)
    except OSError as error:
        os.write(channel, bytes([error.errno or 0]))
        return 1
    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)  # a signal to the lab's group must reach the command only once
    command.supervise()
    command.end_all(grace)
    return 1 if command.status is None else command.status


if __name__ == "__main__":
    sys.exit(_main(int(sys.argv[1])))
