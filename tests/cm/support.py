"""Two ends on one machine, and a way to see that nothing was left behind."""

import contextlib
import json
import resource
import socket
import subprocess
from dataclasses import dataclass, field

import pytest

import ibpy
import ibpy.cm
import ibpy.lab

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
    """Outside a lab the embedded device has no interface, and TCP goes over loopback."""
    ifindex = device.port.select_gid().ifindex
    if not ifindex:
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


def scaled(full, small):
    """The full size takes minutes in emulation, so there it is left to `make soak`."""
    return [small, pytest.param(full, marks=pytest.mark.soak)] if EMULATED else [full]


def raise_descriptor_limit():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
