"""DHCP servers: dnsmasq, and replies made by hand."""

import os
import shutil
import socket
import struct
import subprocess
from contextlib import contextmanager

import pytest

from tests.waiting import eventually

SERVER, OFFERED = "203.0.113.1", "203.0.113.50"
OFFER, ACK, NAK = 2, 5, 6
CODES = {
    "mask": 1, "routers": 3, "mtu": 26, "duration": 51, "overload": 52, "type": 53, "server": 54,
    "t1": 58, "t2": 59, "client_id": 61, "classless_routes": 121,
}  # fmt: skip

ip = socket.inet_aton


def reply(kind=ACK, xid=7, address=OFFERED, *, file=b"", tail=b"\xff", **options):
    """An option that is None is left out."""
    usual = {"type": bytes([kind]), "server": ip(SERVER), "mask": ip("255.255.255.0")}
    options = usual | {"duration": (1000).to_bytes(4)} | options
    data = struct.pack("!BBxxI8x4s88x128sI", 2, 32, xid, ip(address), file, 0x63825363)
    for name, value in options.items():
        data += b"" if value is None else bytes([CODES[name], len(value)]) + value
    return data + tail


class Dnsmasq:
    def __init__(self, directory):
        self.log_file, self.lease_file = directory / "dnsmasq.log", directory / "leases"

    def logged(self, text):
        return self.log_file.read_text().count(text)

    def leases(self):
        """Addresses by client identifier."""
        lines = map(str.split, self.lease_file.read_text().splitlines())
        return {fields[-1]: fields[2] for fields in lines}


@contextmanager
def dnsmasq(popen, directory, *options, interface="ib0", pool=f"{OFFERED},203.0.113.99"):
    """`popen` starts it in the interface's namespace."""
    program = shutil.which("dnsmasq", path=os.environ["PATH"] + ":/usr/sbin")
    if not program:
        pytest.skip("dnsmasq is not installed")
    server = Dnsmasq(directory)
    command = [program, "--no-daemon", "--conf-file=/dev/null", "--port=0", "--no-ping"]
    command += [f"--interface={interface}", "--bind-interfaces", "--log-facility=-"]
    command += [f"--dhcp-range={pool}", f"--dhcp-leasefile={server.lease_file}", *options]
    with (
        server.log_file.open("w") as log,
        popen(command, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        try:
            eventually(lambda: server.logged("IP range") or process.poll() is not None)
            assert process.poll() is None
            yield server
        finally:
            process.kill()
            print(server.log_file.read_text())  # pytest shows this if the test has failed
