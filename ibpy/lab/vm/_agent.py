"""The guest's first process. It runs the command and carries its streams over one virtio port.

It runs as a script under `python -I -S`, and imports as little as it can, since every import shows
under emulation. The host imports this module for the messages.

    guest: READY     host: perhaps SET_UP, which another READY answers
                     host: START, then INPUT (one for each WANT_INPUT) and SIGNAL
    guest: OUTPUT and ERRORS, then EXITED; or NOT_STARTED
"""

import _socket
import marshal
import os
import select
import struct
import sys
import time
from _thread import allocate_lock, start_new_thread

READY, SET_UP, START, WANT_INPUT, INPUT, SIGNAL, OUTPUT, ERRORS, NOT_STARTED, EXITED = range(10)
CHUNK = 1 << 16
_HEADER = struct.Struct("!BI")
_SIGPIPE, _SIGXFSZ = 13, 25
_SO_TIMESTAMP = 29


class Channel:
    """Messages over a byte stream. Any thread may send, and one may receive."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._sending = allocate_lock()

    def send(self, kind: int, body: bytes = b"") -> None:
        with self._sending:
            write_all(self._descriptor, _HEADER.pack(kind, len(body)) + body)

    def receive(self) -> tuple[int, bytes]:
        kind, length = _HEADER.unpack(self._read(_HEADER.size))
        return kind, self._read(length)

    def _read(self, length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (more := os.read(self._descriptor, length - len(data))):
                raise EOFError
            data += more
        return data


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def _open_stream(terminal_size: tuple[int, int] | None) -> tuple[int, int]:
    """A pipe, or a terminal where the host has one, so that colours and progress bars work."""
    if terminal_size is None:
        return os.pipe()
    import termios

    ours, theirs = os.openpty()
    settings = termios.tcgetattr(theirs)
    settings[1] &= ~termios.OPOST  # the host's terminal does that
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    termios.tcsetwinsize(theirs, terminal_size)
    return ours, theirs


def _feed(channel: Channel, stdin: int, data: bytes) -> None:
    try:
        write_all(stdin, data)
    except BrokenPipeError:
        return
    channel.send(WANT_INPUT)


def _serve_host(channel: Channel, command: int, stdin: int) -> None:
    channel.send(WANT_INPUT)
    while True:
        kind, body = channel.receive()
        if kind == SIGNAL:
            try:  # noqa: SIM105 (contextlib is slow to import)
                os.killpg(command, body[0])
            except ProcessLookupError:
                pass
        elif body:
            start_new_thread(_feed, (channel, stdin, body))
        else:
            os.close(stdin)


def _reap(command: int, report: int) -> None:
    """As process 1, this one inherits every orphan."""
    while (child := os.wait())[0] != command:
        pass
    status = os.waitstatus_to_exitcode(child[1])
    os.write(report, bytes([status if status >= 0 else 128 - status]))


def _relay(channel: Channel, streams: dict[int, int], exited: int) -> None:
    """Copies output until the command has exited, whatever it left running in the background."""
    while exited not in (ready := select.select([*streams, exited], [], [])[0]):
        for stream in ready:
            channel.send(streams[stream], os.read(stream, CHUNK))
    for stream, kind in streams.items():
        for _ in range(256):  # more than a pipe or a terminal can hold
            if select.select([stream], [], [], 0)[0]:
                channel.send(kind, os.read(stream, CHUNK))


def _set_up(command: list[bytes], env: dict[bytes, bytes]) -> bytes:
    """Starts a program that stays, and returns its first line. Its errors go to the console."""
    ours, theirs = os.pipe()
    os.posix_spawn(command[0], command, env, file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 1)])
    os.close(theirs)
    with open(ours, "rb", closefd=False) as answer:
        return answer.readline()


def _run(channel: Channel, kind: int, request: bytes) -> None:
    job = marshal.loads(request)
    time.clock_settime(time.CLOCK_REALTIME, job["time"])
    os.environb.update(job["env"])  # for the search along PATH
    for name in "TMPDIR", "XDG_RUNTIME_DIR":  # the guest's /run starts empty
        if os.environ.get(name, "").startswith(("/run/", "/dev/shm/")):
            os.makedirs(os.environ[name], 0o700, exist_ok=True)  # noqa: PTH103
    os.chdir(job["cwd"])
    if kind == SET_UP:
        channel.send(READY, _set_up(job["command"], job["env"]))
        _run(channel, *channel.receive())
        return

    stdin, feed = os.pipe()
    output, stdout = _open_stream(job["stdout"])
    errors, stderr = (output, stdout) if job["merged"] else _open_stream(job["stderr"])
    try:
        command = os.posix_spawnp(
            job["command"][0],
            job["command"],
            job["env"],
            file_actions=[
                (os.POSIX_SPAWN_DUP2, f, n) for n, f in enumerate((stdin, stdout, stderr))
            ],
            setsid=True,
            setsigdef=[_SIGPIPE, _SIGXFSZ],  # Python ignores these
        )
    except OSError as error:
        channel.send(NOT_STARTED, bytes([error.errno or 0]))
        return
    os.close(stdin)
    exited, report = os.pipe()
    start_new_thread(_serve_host, (channel, command, feed))
    start_new_thread(_reap, (command, report))
    _relay(channel, {errors: ERRORS, output: OUTPUT}, exited)
    os.sync()
    channel.send(EXITED, os.read(exited, 1))


def _keep_timestamps_on() -> None:
    """The kernel patches itself whenever the first socket asks for timestamps, as ping does, and
    when the last goes. QEMU can crash on such a patch, so this socket stays for good."""
    holder = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    holder.setsockopt(_socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
    holder.detach()


if __name__ == "__main__":
    _keep_timestamps_on()
    host = Channel(os.open(sys.argv[1], os.O_RDWR))
    host.send(READY)
    _run(host, *host.receive())
    while True:  # the host ends the guest; the other guest of a pair may still need this one
        time.sleep(60)
