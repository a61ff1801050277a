"""The host's side of running guests: their QEMU, their streams and how they end."""

from __future__ import annotations

import json
import marshal
import os
import queue
import re
import select
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Self

from ibpy._runtime import deadline_after, next_sleep, start_thread, time_left
from ibpy.lab._errors import GuestCrash, LabError
from ibpy.lab._process import Interrupted, Job, Signals, in_foreground, kill_daemon
from ibpy.lab.vm import _agent as agent
from ibpy.lab.vm._qemu import Machine, read_console

_BOOT_TIMEOUT = 300
_STOP_TIMEOUT = 20
_CONSOLE_LINES = 40
_DIED = -1
_CAUSE = re.compile(r"\bBUG\b|Oops|general protection fault|Kernel panic")
_INIT_DIED = re.compile(r"^[^\n]*Attempted to kill init.*", re.MULTILINE | re.DOTALL)

# A guest and what its agent said, or no guest and a signal that this process received.
_Events = queue.SimpleQueue[tuple["Guest | None", int, bytes]]


class Guest:
    """One QEMU. Output goes straight to the job's files, and all else to `events`."""

    def __init__(self, machine: Machine, job: Job, events: _Events) -> None:
        self._machine, self._job, self._events = machine, job, events
        self._input_wanted = threading.Event()
        self._closed = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._console = stack.enter_context(tempfile.TemporaryFile())
            self._socket, port = map(stack.enter_context, socket.socketpair())
            with port:
                qemu = self._machine.start(self._console, port.fileno())
            stack.callback(kill_daemon, qemu)
            self._stack = stack.pop_all()
        start_thread("guest-output", self._listen, self._socket.dup())
        self._channel = agent.Channel(self._socket.fileno())
        self._sending = threading.Lock()
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is sending
        with self._sending:
            self._closed = True
        self._input_wanted.set()
        self._stack.close()

    def set_up(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._send(agent.SET_UP, self._request(command, environment))

    def start(self, environment: Mapping[str, str]) -> None:
        self._send(agent.START, self._request(self._job.command, environment))
        start_thread("guest-input", self._forward_input)

    def _request(self, command: Sequence[str], environment: Mapping[str, str]) -> bytes:
        job = self._job
        request = {
            "command": [os.fsencode(word) for word in command],
            "env": {os.fsencode(name): os.fsencode(value) for name, value in environment.items()},
            "cwd": os.fsencode(job.cwd),
            "time": time.time(),
            "stdout": _terminal_size(job.stdout),
            "stderr": _terminal_size(job.stderr),
            "merged": os.path.sameopenfile(job.stdout, job.stderr),  # which keeps their order
        }
        return marshal.dumps(request)

    def send_signal(self, number: int) -> None:
        self._send(agent.SIGNAL, bytes([number]))

    def crash(self, what: str) -> GuestCrash:
        console = read_console(self._console)
        # The panic that follows a failure of start-up or of the agent adds nothing to its message.
        lines = _INIT_DIED.sub("", console).strip().splitlines()
        # A dying kernel names the cause first, and ends in a backtrace of any length.
        first = next((n for n, line in enumerate(lines) if _CAUSE.search(line)), None)
        shown = lines[-_CONSOLE_LINES:] if first is None else lines[first:][:_CONSOLE_LINES]
        ending = "; its console:" if shown else ", and its console is empty"
        return GuestCrash("\n".join([f"the guest {what}{ending}", *shown]), console)

    def _send(self, kind: int, body: bytes = b"") -> None:
        with self._sending, suppress(ConnectionError):  # _listen reports a death
            if not self._closed:
                self._channel.send(kind, body)

    def _listen(self, connection: socket.socket) -> None:
        channel = agent.Channel(connection.fileno())
        files = {agent.OUTPUT: self._job.stdout, agent.ERRORS: self._job.stderr}
        with connection, suppress(EOFError, ConnectionError):
            while True:
                kind, body = channel.receive()
                if self._closed:
                    return
                if kind in files:
                    try:
                        agent.write_all(files[kind], body)
                    except OSError:  # as after `| head`, or on a full disk
                        self._events.put((None, signal.SIGPIPE, b""))
                elif kind == agent.WANT_INPUT:
                    self._input_wanted.set()
                else:
                    self._events.put((self, kind, body))
        self._events.put((self, _DIED, b""))

    def _forward_input(self) -> None:
        stdin = self._job.stdin
        # A background job that read its terminal would be stopped.
        if self._machine.number == 0 and (in_foreground(stdin) or not os.isatty(stdin)):
            with suppress(OSError):
                while self._input_wanted.wait() and not self._closed:
                    if select.select([stdin], [], [], 0.2)[0] and not self._closed:
                        self._input_wanted.clear()
                        if not (data := os.read(stdin, agent.CHUNK)):
                            break
                        self._send(agent.INPUT, data)
        self._send(agent.INPUT)


class Run:
    """One boot of one guest or two, from start to exit status.

    `set_up` is a program that runs in the guest before the command, and stays. It prints one line
    of JSON, with `variables` for the command or with an `error`.
    """

    def __init__(self, job: Job, signals: Signals, set_up: Sequence[str] = ()) -> None:
        self._job, self._signals, self._set_up = job, signals, set_up
        self._events: _Events = queue.SimpleQueue()
        self.started = False

    def run(self, machines: Sequence[Machine], environments: Sequence[Mapping[str, str]]) -> int:
        self._signals.relay = lambda number: self._events.put((None, number, b""))
        with ExitStack() as stack:
            guests = [stack.enter_context(Guest(m, self._job, self._events)) for m in machines]
            self._await_ready(guests)
            if self._set_up:
                environments = list(map(self._run_set_up, guests, environments))
            self.started = True
            for guest, environment in zip(guests, environments, strict=True):
                guest.start(environment)
            return self._await_exit(guests)

    def _run_set_up(self, guest: Guest, environment: Mapping[str, str]) -> Mapping[str, str]:
        guest.set_up(self._set_up, environment)
        if not (line := self._await_ready([guest])):
            raise guest.crash("could not set the lab up")
        answer = json.loads(line)
        if "error" in answer:
            raise LabError(answer["error"])
        return {**environment, **answer["variables"], **self._job.env}

    def _await_ready(self, guests: list[Guest]) -> bytes:
        """Returns what the last one said."""
        booting, deadline = set(guests), deadline_after(_BOOT_TIMEOUT)
        while booting:
            try:
                guest, kind, said = self._next(deadline)
            except queue.Empty:
                raise booting.pop().crash(f"did not boot within {_BOOT_TIMEOUT} s") from None
            if guest is None:
                raise Interrupted(kind)
            if kind == _DIED:
                raise guest.crash("died while booting")
            booting.remove(guest)
        return said

    def _await_exit(self, guests: list[Guest]) -> int:
        job = self._job
        statuses: dict[Guest, int] = {}
        deadline = deadline_after(job.timeout)
        stopping, timed_out = 0, False
        while len(statuses) < len(guests):
            try:
                guest, kind, body = self._next(deadline)
            except queue.Empty:
                if stopping:
                    break
                guest, kind, body, timed_out = None, signal.SIGTERM, b"", True
            if guest is None:
                if stopping and kind != signal.SIGPIPE:  # asked twice: do not wait any longer
                    break
                if not stopping:
                    stopping, deadline = kind, deadline_after(_STOP_TIMEOUT)
                    for each in guests:
                        each.send_signal(kind)
            elif kind == _DIED:
                raise guest.crash("crashed, so the command neither passed nor failed")
            else:
                statuses[guest] = body[0] if kind == agent.EXITED else job.not_started(body[0])
        if timed_out:
            raise job.timed_out()
        if len(statuses) < len(guests):
            return 128 + stopping
        return next(filter(None, statuses.values()), 0)

    def _next(self, deadline: float) -> tuple[Guest | None, int, bytes]:
        while time_left(deadline):
            with suppress(queue.Empty):
                return self._events.get(timeout=next_sleep(deadline))
        return self._events.get_nowait()


def _terminal_size(descriptor: int) -> tuple[int, int] | None:
    if not os.isatty(descriptor):
        return None
    size = os.get_terminal_size(descriptor)
    return size.lines, size.columns
