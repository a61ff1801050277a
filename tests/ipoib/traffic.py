"""Ordinary IP traffic between nodes."""

import hashlib
import json
import random
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from ibpy import lab
from ibpy.ipoib import LinkError, read_status
from tests.waiting import eventually

EMULATED = getattr(lab.current(), "emulated", False)
PATIENCE = 90 if EMULATED else 30


def run(node, command, check=True, timeout=PATIENCE):
    result = node.namespace.run(command.split(), capture_output=True, text=True, timeout=timeout)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result.stdout + result.stderr


def ping(node, address, options=""):
    """Sends echo requests until one is answered."""
    command = f"ping -n -c1 -W2 {options} {address}"
    return eventually(lambda: " 1 received" in (text := run(node, command, check=False)) and text)


def drops(node, reason):
    return node.interface.stats()["drops"].get(reason, 0)


def new_socket(node, address, kind=socket.SOCK_DGRAM):
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    made = node.namespace.call(socket.socket, family, kind)
    made.settimeout(PATIENCE)
    return made


def arrives(sender, address, receiver, message=b"hello"):
    """Sends a datagram, and says whether that or an earlier copy has come."""
    with suppress(OSError):
        sender.sendto(message, address)
    receiver.settimeout(0.01)
    with suppress(TimeoutError):
        return receiver.recv(65535) == message
    return False


class Transfer:
    """Random bytes by TCP, for as long as the block lasts and until `size` have gone.

    At the end, the digests of what was sent and what arrived must be equal.
    """

    def __init__(self, source, sink, address=None, size=0):
        address = address or sink.address
        self.received = 0
        self._size = size
        self._enough = threading.Event()
        with new_socket(sink, address, socket.SOCK_STREAM) as listener:
            listener.bind((address, 0))
            listener.listen()
            self._sender = new_socket(source, address, socket.SOCK_STREAM)
            self._sender.connect(listener.getsockname())
            self._receiver, _ = listener.accept()
        self._receiver.settimeout(PATIENCE)

    def __enter__(self):
        self._threads = ThreadPoolExecutor(2)
        self._digests = [self._threads.submit(self._send), self._threads.submit(self._receive)]
        return self

    def __exit__(self, failure, *_):
        self._enough.set()
        with self._sender, self._receiver, self._threads:
            if failure:
                for end in (self._sender, self._receiver):
                    end.shutdown(socket.SHUT_RDWR)
                return
            sent, received = (digest.result() for digest in self._digests)
        assert sent == received
        assert self.received >= self._size

    def flows(self):
        """Waits for more to arrive than can have been under way already."""
        start = self.received
        eventually(lambda: self.received > start + (1 << 20))

    def _send(self):
        digest, sent, noise = hashlib.md5(), 0, random.Random(0).randbytes(1 << 18)
        while sent < self._size or not self._enough.is_set():
            block = sent.to_bytes(8) + noise[sent % 251 :]
            self._sender.sendall(block)
            digest.update(block)
            sent += len(block)
            if self._size and sent >= self._size:
                break
        self._sender.shutdown(socket.SHUT_WR)
        return digest.digest()

    def _receive(self):
        digest = hashlib.md5()
        while block := self._receiver.recv(1 << 18):
            digest.update(block)
            self.received += len(block)
        return digest.digest()


def transfer(source, sink, size=1 << 20, address=None):
    with Transfer(source, sink, address, size):
        pass


def iperf3(client, server, *options):
    """The bytes that arrived in each direction, in a second of traffic both ways at once."""
    command = ["iperf3", "--server", "--one-off", "--forceflush"]
    with server.namespace.popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            next(line for line in process.stdout if "listening" in line)
            text = run(client, f"iperf3 --json --bidir -t1 -c {server.address} {' '.join(options)}")
        finally:
            process.kill()
    end = json.loads(text)["end"]
    return end["sum_received"]["bytes"], end["sum_received_bidir_reverse"]["bytes"]


class Daemon:
    """`ibpy ipoib up ib0` in a process of its own."""

    def __init__(self, process, namespace, address):
        self.process, self.namespace, self.address = process, namespace, address

    def status(self):
        assert self.process.poll() is None, self.process.stderr.read()
        with suppress(LinkError):
            return read_status("ib0", netns=self.namespace)
        return None

    def await_carrier(self):
        eventually(lambda: (self.status() or {}).get("carrier"), timeout=3 * PATIENCE)
        return self

    def end(self, how=None):
        """Its exit status and what it wrote."""
        if how:
            self.process.send_signal(how)
        errors = self.process.communicate(timeout=PATIENCE)[1]
        return self.process.returncode, errors


@contextmanager
def daemon(namespace, number, *options, env=None, cwd=None):
    address = f"203.0.113.{number}"
    command = [sys.executable, "-m", "ibpy", "ipoib", "up", "ib0", "--netns", namespace.path]
    command += ["--address", f"{address}/24", "--address", f"2001:db8::{number}/64", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env, cwd=cwd) as process:
        try:
            yield Daemon(process, namespace, address)
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()
                if not process.stderr.closed:  # pytest shows this if the test has failed
                    print(f"{address} ended with {process.wait()}: {process.stderr.read()}")
