"""The nodes of a test. Run as a program, this module is another host, which makes interfaces."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from multiprocessing.managers import BaseManager
from pathlib import Path

from ibpy.ipoib import Interface, Namespace
from ibpy.ipoib._host.namespace import open_namespace
from ibpy.ipoib._pair import Node
from ibpy.ipoib._wire.addresses import LinkAddress
from ibpy.lab._process import kill_daemon, spawn_daemon

PATIENCE = 90


class _Interfaces(BaseManager):
    pass


_Interfaces.register("Interface", Interface)


class OtherHost:
    """A process of its own, since ibsim attaches a whole process to one host."""

    def __init__(self, name, folder):
        address = str(folder / "socket")
        self._process = spawn_daemon(
            [sys.executable, __file__, address],
            env=os.environ | {"SIM_HOST": name},
            cwd=folder,
            stdout=subprocess.PIPE,
        )
        assert self._process.stdout.readline()
        interfaces = _Interfaces(address, authkey=b"test")
        interfaces.connect()
        self.interface = interfaces.Interface

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._process:
            kill_daemon(self._process)


def addresses(number, subnet=0):
    return f"10.0.{subnet}.{number}", f"2001:db8:{subnet + 1}::{number}"


@contextmanager
def ibpy_node(number, subnet=0, *, host=None, namespace=None, **options):
    """On ib0's port, unless `host` is given."""
    address, address6 = addresses(number, subnet)
    options.setdefault("addresses", [f"{address}/24", f"{address6}/64"])
    make = host.interface if host else Interface
    with ExitStack() as stack:
        namespace = namespace or stack.enter_context(Namespace())
        interface = stack.enter_context(closing(make("py0", netns=namespace.path, **options)))
        interface.wait_for_carrier(PATIENCE)
        yield Node(interface, namespace, address, address6)


@dataclass
class Linux:
    name: str
    address: str
    address6: str
    namespace = open_namespace(None)

    def ip(self, *commands):
        """Runs `ip`, with the interface's name in place of each "@"."""
        script = "\n".join(commands).replace("@", self.name)
        return subprocess.check_output(["ip", "-batch", "-"], input=script, text=True)

    def up(self):
        self.ip(
            "link set @ up",
            f"address replace {self.address}/24 broadcast + dev @",
            f"address replace {self.address6}/64 dev @ nodad",
        )

    @property
    def link_address(self):
        """As ibpy prints one."""
        text = Path("/sys/class/net", self.name, "address").read_text()
        return str(LinkAddress.unpack(bytes.fromhex(text.replace(":", ""))))


@contextmanager
def linux_node(pkey=None, subnet=0):
    """ib0, or a child of it in a partition."""
    linux = Linux(f"ib0.{pkey:x}" if pkey else "ib0", *addresses(1, subnet))
    if pkey:
        linux.ip(f"link add link ib0 name @ type ipoib pkey {pkey:#x}")
    try:
        linux.up()
        yield linux
    finally:
        undo = "link set @ up", "address flush dev @ scope global", "neighbour flush dev @"
        linux.ip(*(["link delete @"] if pkey else undo))


if __name__ == "__main__":
    server = _Interfaces(sys.argv[1], authkey=b"test").get_server()
    print("ready", flush=True)
    server.serve_forever()
