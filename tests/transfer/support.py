import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from ibpy import transfer
from tests.cm.support import PATIENCE
from tests.processes import forked
from tests.waiting import eventually

KIB, MIB = 1 << 10, 1 << 20


class Ends:
    """Makes servers and peers that a loaded machine cannot time out, and closes them."""

    def __init__(self, net):
        self.net = net
        self._usual = {"provider": net.provider, "grace": PATIENCE, "peer_timeout": 2 * PATIENCE}

    def listening(self, **options):
        return self._usual | {"device": self.net.device, "handshake_timeout": PATIENCE} | options

    def connecting(self, **options):
        return self._usual | {"device": self.net.client_device, "timeout": PATIENCE} | options

    def listen(self, **options):
        server = transfer.listen((self.net.host, 0), **self.listening(**options))
        return self.net.stack.enter_context(server)

    def connect(self, address, **options):
        peer = transfer.connect(address, **self.connecting(**options))
        return self.net.stack.enter_context(peer)

    def pair(self, **options):
        """The client, the server's peer and the server."""
        server = self.listen(**options)
        return self.connect(server.address, **options), server.accept(PATIENCE), server

    @contextmanager
    def client_process(self, server, act=lambda peer: None):
        """Gives the pid of a client that has run `act`, and the server's peer."""

        def child(pipe):
            peer = transfer.connect(server.address, **self.connecting())
            act(peer)
            pipe.send("ready")
            pipe.recv()

        with forked(child) as (pid, pipe):
            pipe.recv()
            yield pid, server.accept(PATIENCE)

    @contextmanager
    def server_process(self, arrays, **options):
        """Gives the pid of a server that exposes `arrays`, and a client of it."""

        def child(pipe):
            server = transfer.listen((self.net.host, 0), **self.listening())
            for name, array in arrays.items():
                server.expose(name, array, writable=True)
            pipe.send(server.address)
            pipe.recv()

        with forked(child) as (pid, pipe):
            yield pid, self.connect(pipe.recv(), **options)


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    threads = Path(f"/proc/{pid}/task")
    eventually(lambda: all(") T " in stat.read_text() for stat in threads.glob("*/stat")))


def noise(size, seed=0):
    """Repeats after a prime number of bytes, so that no misplaced chunk can pass."""
    block = random.Random(seed).randbytes(min(size, 65521))
    return (block * (size // 65521 + 1))[:size]


def in_thread(function, *arguments, **keywords):
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(function, *arguments, **keywords)
    finally:
        pool.shutdown(wait=False)


def is_free(buffer):
    """A bytearray that is registered, or has any view, cannot be resized."""
    buffer.append(buffer.pop())
    return True
