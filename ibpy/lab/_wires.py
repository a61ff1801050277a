"""The network beneath a lab's rxe and siw devices, which a test may disturb.

Both ends of a connection are on one machine, so the kernel would carry their traffic internally.
Routing rules send it over a veth pair instead, where netem can get at it.
"""

from __future__ import annotations

import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ibpy._runtime import deadline_after, time_left
from ibpy.lab._errors import LabError
from ibpy.lab._fabric import current
from ibpy.lab._iproute import batch, query
from ibpy.lab._links import PREFIX
from ibpy.lab._loopback import address_of_interface

_SETTLE_TIMEOUT = 30
_FIRST_TABLE = 0x1B000000  # plus an interface's index
_NET = Path("/sys/class/net")


def lab_interface(device: str) -> str | None:
    """The network interface of an rxe or siw device, if the surrounding lab made it."""
    lab = current()
    if not (lab and device in lab.devices and device.startswith(("rxe", "siw"))):
        return None
    file = "parent" if device.startswith("rxe") else "ports/1/gid_attrs/ndevs/0"
    interface = Path("/sys/class/infiniband", device, file).read_text().strip()
    return interface if lab.name == "vm" or interface.startswith(PREFIX) else None


def wire_of(device: str) -> Wire | None:
    if not (interface := lab_interface(device)):
        return None
    if device.startswith("siw"):
        return SiwWire(interface)
    far = int(_attribute(interface, "iflink"))
    if far == socket.if_nametoindex(interface):
        return None  # a network card, whose other end is in another guest
    return RxeWire(interface, socket.if_indextoname(far))


class Wire(ABC):
    """Before `close`, end any impairment and bring the link up."""

    def __init__(self, interface: str, egress: str) -> None:
        self._interface, self._egress = interface, egress
        self._table = _FIRST_TABLE + socket.if_nametoindex(interface)
        self._undo = ExitStack()
        self._prepared = False

    def impair(self, *, drop: float, duplicate: float, delay: float) -> None:
        self._prepare_once()
        settings = f"loss {drop:%} duplicate {duplicate:%} delay {round(1e6 * delay)}us"
        batch("tc", f"qdisc add dev {self._egress} root netem {settings}")

    def end_impairment(self) -> tuple[int, int]:
        """Returns how many packets met it, and how many of them were dropped."""
        netem = query("tc", f"-statistics qdisc show dev {self._egress} root")[0]
        batch("tc", f"qdisc del dev {self._egress} root")
        return netem["packets"] + netem["qlen"] + netem["drops"], netem["drops"]

    @abstractmethod
    def down(self) -> None: ...

    @abstractmethod
    def up(self) -> None: ...

    def close(self) -> None:
        self._undo.close()
        self._prepared = False

    @abstractmethod
    def _prepare(self) -> None: ...

    def _prepare_once(self) -> None:
        if not self._prepared:
            self._prepare()
            self._prepared = True


class RxeWire(Wire):
    """A veth pair with an rxe device at each end. Packets between the two cross it anyway."""

    def __init__(self, interface: str, far: str) -> None:
        super().__init__(interface, egress=interface)
        self._far = far

    @contextmanager
    def as_source(self) -> Iterator[None]:
        """A client of the far end that binds no address starts here, not at the far end itself."""
        self._add_route()
        far_address = address_of_interface(self._far)
        with _rule(f"from 0.0.0.0/32 to {far_address} iif lo", self._table):
            yield

    def down(self) -> None:
        batch("ip", f"link set {self._interface} down")

    def up(self) -> None:
        batch("ip", f"link set {self._interface} up")
        _await_running(self._interface, self._far)  # until then a send fails, and its QP with it
        self._add_route()

    def _add_route(self) -> None:
        """It has no effect without the rule, and the kernel drops it when the link goes down."""
        near, far = map(address_of_interface, (self._interface, self._far))
        batch("ip", f"route replace {far} dev {self._interface} src {near} table {self._table}")

    def _prepare(self) -> None:
        """Pins the neighbours: if ARP were impaired too, no address handle could be made."""
        entries = [
            f"neigh replace {address_of_interface(to)} dev {at} lladdr {_attribute(to, 'address')}"
            for at, to in ((self._interface, self._far), (self._far, self._interface))
        ]
        batch("ip", *(f"{entry} nud permanent" for entry in entries))
        self._undo.callback(batch, "ip", *(f"{entry} nud stale" for entry in entries))


class SiwWire(Wire):
    """One siw device serves both ends. All TCP to its address gets a veth pair of its own."""

    def __init__(self, interface: str) -> None:
        name = f"{PREFIX}-{socket.if_nametoindex(interface):x}"
        super().__init__(interface, egress=f"{name}a")
        self._ingress = f"{name}b"

    def down(self) -> None:
        self._prepare_once()  # siw reports a link that is down, but TCP would go on
        batch("ip", f"link set {self._interface} down", f"link set {self._ingress} down")

    def up(self) -> None:
        batch("ip", f"link set {self._interface} up", f"link set {self._ingress} up")
        _await_running(self._egress, self._ingress)

    def _prepare(self) -> None:
        # With one MAC address for both ends no ARP is needed. The MTU suits loopback's segments.
        ends, alike = (self._egress, self._ingress), "address 02:00:00:00:00:01 mtu 65535"
        address = address_of_interface(self._interface)
        batch("ip", f"link del {self._egress}", check=False)  # left by a run that was killed
        batch("ip", f"link add {self._egress} {alike} type veth peer name {self._ingress} {alike}")
        self._undo.callback(batch, "ip", f"link del {self._egress}")
        settings = Path("/proc/sys/net/ipv4/conf", self._ingress)
        (settings / "accept_local").write_text("1")
        (settings / "rp_filter").write_text("2")
        batch(
            "ip",
            *(f"link set {end} arp off addrgenmode none" for end in ends),
            *(f"link set {end} up" for end in ends),
            # An interface without an address fails the reverse path filter, however loose.
            f"address add 127.255.255.254/32 dev {self._ingress}",
            f"route add {address} dev {self._egress} table {self._table}",
        )
        _await_running(*ends)
        self._undo.enter_context(_rule(f"to {address} iif lo ipproto tcp", self._table))


def renew_rxe(device: str) -> bool:
    """Makes a lab's device again if its management QP has failed, as when its link was down.

    Returns False if that is needed but the device is open somewhere: deleting it would block.
    """
    if not (interface := lab_interface(device)):
        return True
    qps = query("rdma", f"resource show qp link {device}/1")
    if not any(qp["type"] == "GSI" and qp["state"] == "ERR" for qp in qps):
        return True
    (resources,) = query("rdma", f"resource show {device}")
    if resources.get("ctx", 1):
        return False
    batch("rdma", f"link delete {device}", f"link add {device} type rxe netdev {interface}")
    return True


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = deadline_after(_SETTLE_TIMEOUT)
    while not condition():
        if not time_left(deadline):
            raise LabError(f"{what} took more than {_SETTLE_TIMEOUT} s")
        time.sleep(0.01)


@contextmanager
def _rule(selector: str, table: int) -> Iterator[None]:
    """A rule that comes before the one for local addresses, which has priority 0.

    Rules of one priority apply in the order of their making. So that one is made again, with a
    stand-in meanwhile, since the machine must never be without it.
    """
    batch("ip", f"rule del table {table}", check=False)  # left by a run that was killed
    commands = [f"rule add pref 0 {selector} lookup {table}"]
    if local := query("ip", "-details rule show pref 0 table local"):
        own, spare = (f"pref 0 lookup local protocol {p}" for p in (local[0]["protocol"], 99))
        commands += [f"rule add {spare}", f"rule del {own}", f"rule add {own}", f"rule del {spare}"]
    try:
        batch("ip", *commands)
        yield
    finally:
        batch("ip", f"rule del table {table}", check=False)


def _await_running(*interfaces: str) -> None:
    wait_until(
        lambda: all(_attribute(name, "operstate") == "up" for name in interfaces),
        f"bringing {interfaces[0]} up",
    )


def _attribute(interface: str, name: str) -> str:
    return (_NET / interface / name).read_text().strip()
