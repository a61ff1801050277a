"""The IP link beside a plain C forwarder (forward.c), at MTU 2044, in pairs of runs.

Each end of each link is a process of its own. Both links stay up, and take turns.

    ibpy lab run --on vm -- python scripts/bench/link.py --measure tcp -- --layout shared
"""

from __future__ import annotations

import argparse
import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from programs import compiled, lab_devices, running
from rows import FLAT, Row, alone, in_turns, paired, show

import ibpy
from ibpy import lab
from ibpy.bench._demo import iperf3, ping
from ibpy.ipoib import LinkError, Namespace, read_status
from ibpy.ipoib._host.namespace import gain_tun_privilege
from ibpy.ipoib._packet import TUNSETIFF
from ibpy.ipoib._wire.addresses import LinkAddress
from ibpy.ipoib._wire.frames import Arp, ArpOperation

MEASURES = ("ping", "tcp", "udp", "costs", "idle", "neighbours")
MTU = 2044
NEIGHBOURS = 4000
FIRST_NEIGHBOUR = IPv4Address("10.1.0.2")
PLAIN_TUN = 0x1001


@dataclass(frozen=True)
class End:
    namespace: Namespace
    address: str
    process: subprocess.Popen[bytes]

    def cpu_seconds(self) -> float:
        # The clock of a whole process, as clock_getcpuclockid(3) makes it.
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def resident_mib(self) -> float:
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20

    def status(self) -> dict[str, Any]:
        return read_status("ib0", netns=self.namespace)


Link = tuple[End, End]


def start_ibpy(stack: ExitStack, number: int, device: str, flags: Sequence[str]) -> End:
    namespace, address = stack.enter_context(Namespace()), f"203.0.113.{number}"
    command = [sys.executable, "-m", "ibpy", "ipoib", "up", "ib0", f"--device={device}"]
    command += [f"--netns={namespace.path}", f"--address={address}/24", f"--mtu={MTU}", *flags]
    return End(namespace, address, stack.enter_context(running(command)))


def await_ibpy(end: End) -> None:
    while end.process.poll() is None:
        with suppress(LinkError):
            end.status()
            return
        time.sleep(0.2)
    sys.exit("ibpy ipoib up has failed")


def start_forwarders(stack: ExitStack, program: Path, devices: Sequence[str]) -> Link:
    pipes = [os.pipe() for _ in devices]
    ends = []
    for index, name in enumerate(devices):
        namespace, address = stack.enter_context(Namespace()), f"203.0.113.{index + 1}"
        tun = namespace.call(os.open, "/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(tun, TUNSETIFF, struct.pack("16sH22x", b"ib0", PLAIN_TUN))
        for words in (f"address add {address}/24 dev ib0", f"link set ib0 mtu {MTU} up"):
            namespace.run(["ip", *words.split()], check=True)
        with ibpy.open(name) as device:
            command = [str(program), name, str(device.port.select_gid().index), str(tun)]
        wiring = {"stdin": pipes[index][0], "stdout": pipes[1 - index][1], "pass_fds": [tun]}
        ends.append(End(namespace, address, stack.enter_context(running(command, **wiring))))
        os.close(tun)
    ends[0].namespace.run(["ping", "-c1", "-w60", ends[1].address], stdout=subprocess.DEVNULL)
    return ends[0], ends[1]


def idle(end: End, seconds: int) -> list[Row]:
    time.sleep(3)  # until its announcements are over
    before = end.cpu_seconds()
    time.sleep(seconds)
    share, size = 100 * (end.cpu_seconds() - before) / seconds, end.resident_mib()
    return [
        alone("An idle link's CPU", "% of a core", share, at_most=0.5),
        alone("An idle link's memory", "MiB", size, at_most=64),
    ]


def share_under_the_gil(end: End, seconds: int) -> float:
    """Of the time, in percent, by py-spy's samples."""
    rate, py_spy = 200, Path(sys.executable).with_name("py-spy")
    with tempfile.NamedTemporaryFile("r") as stacks:
        options = f"--gil --idle --nonblocking -f raw -r {rate} -d {seconds} -p {end.process.pid}"
        command = [str(py_spy), "record", *options.split(), "-o", stacks.name]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        return 100 * sum(int(line.split()[-1]) for line in stacks) / (rate * seconds)


def costs(link: Link, seconds: int) -> Iterator[Row]:
    """What decides how far the link scales. The embedded device's copies count too."""
    for load, flags in ("TCP", ()), ("UDP", ("--udp", "--bitrate=500M", "--length=1472")):
        before = [(end.cpu_seconds(), end.status()["stats"]) for end in link]
        iperf3(*link, seconds, *flags)
        for end, (cpu, stats), role in zip(link, before, ("sender", "receiver"), strict=True):
            unit, way = "byte" if load == "TCP" else "packet", "tx" if role == "sender" else "rx"
            moved = end.status()["stats"][f"{way}_{unit}s"] - stats[f"{way}_{unit}s"]
            cost = 1e9 * (end.cpu_seconds() - cpu) / moved
            yield alone(f"The {role}'s CPU per {unit} of {load}", "ns", cost)
    with ThreadPoolExecutor() as threads:
        flood = threads.submit(iperf3, *link, 2 * seconds + 2, "--parallel=4")
        time.sleep(1)
        shares = [share_under_the_gil(end, seconds) for end in link]
        flood.result()
    for role, share in zip(("sender", "receiver"), shares, strict=True):
        yield alone(f"The {role}'s time under the GIL, TCP", "%", share, at_most=5)


def invent_neighbours(end: End, device_name: str) -> None:
    """Has ARP introduce neighbours, each at a QP number of its own that nothing listens on.

    They cannot hear a probe, so they answer one in advance. That keeps them known for 20 seconds.
    """
    end.namespace.run(["ip", "route", "replace", "10.1.0.0/16", "dev", "ib0"], check=True)
    status = end.status()
    qp_num, gid = status["link_address"].split("@")
    with ibpy.open(device_name) as device:
        pd, cq = device.alloc_pd(), device.create_cq(256)
        qp = pd.create_qp(ibpy.QPType.UD, send_cq=cq, recv_cq=cq)
        to = pd.create_ah(ibpy.Path(dgid=gid)).to(int(qp_num, 16), status["qkey"])
        for number in range(NEIGHBOURS):
            link = LinkAddress(0xF00000 + number, qp.endpoint.gid)
            sender, target = FIRST_NEIGHBOUR + number, IPv4Address(end.address)
            for operation in ArpOperation.REQUEST, ArpOperation.REPLY:
                qp.post_send(Arp(operation, link, sender, link, target).frame(), to=to)
                cq.wait()
            if number % 125 == 124:
                end.status()  # answered only once the driver has caught up


def cost_per_packet(end: End, neighbours: int) -> float:
    """The driver's CPU time, in microseconds, for a 1,000-byte datagram to each in turn."""
    targets = [(str(FIRST_NEIGHBOUR + n % neighbours), 9) for n in range(NEIGHBOURS)]
    payload = bytes(1000)

    def send(rounds: int) -> None:
        for number, target in enumerate(targets * rounds):
            sender.sendto(payload, target)
            if number % 200 == 199:
                time.sleep(0.002)

    with end.namespace.call(socket.socket, type=socket.SOCK_DGRAM) as sender:
        for _ in range(6):  # the first packet for each is placed by Python
            send(1)
            end.status()
        packets, cpu = end.status()["stats"]["tx_packets"], end.cpu_seconds()
        send(10)
        cpu = end.cpu_seconds() - cpu
    return float(1e6 * cpu / (end.status()["stats"]["tx_packets"] - packets))


def comparisons(ours: Link, theirs: Link, options: argparse.Namespace) -> Iterator[Row]:
    def compare(name: str, unit: str, run: Callable[..., float], **bound: float | None) -> Row:
        pairs = in_turns(partial(run, *ours), partial(run, *theirs), options.repeats)
        return paired(f"{name} through IPoIB", unit, "C forwarder", pairs, **bound)

    def stream(*flags: str) -> Callable[[End, End], float]:
        return lambda client, server: iperf3(client, server, options.seconds, *flags)

    soft = lab_devices()[0].startswith("soft")
    if "ping" in options.measure:
        yield compare("Median ping", "ms", partial(ping, count=100), at_most=1.1 if soft else 1.5)
    if "tcp" in options.measure:
        yield compare("TCP", "Mbit/s", stream(), at_least=3 if soft else 1.5)
    if "udp" in options.measure:
        flood = stream("--udp", "--bitrate=0", "--length=1472")
        yield compare("UDP received", "Mbit/s", flood, at_least=1.5 if soft else 1.3)


def measure(options: argparse.Namespace) -> Iterator[Row]:
    devices = lab_devices()
    with ExitStack() as stack:
        forwarder = stack.enter_context(compiled("forward.c", "-libverbs", "-pthread"))
        first, second = (start_ibpy(stack, n + 1, devices[n], options.flags) for n in (0, 1))
        ours, theirs = (first, second), start_forwarders(stack, forwarder, devices)
        for end in ours:
            await_ibpy(end)
        ping(*ours, 150)  # until the neighbours are known and the announcements over
        yield from comparisons(ours, theirs, options)
        if "costs" in options.measure:
            yield from costs(ours, options.seconds)
        if "idle" in options.measure:
            yield from idle(first, 10)
        if "neighbours" in options.measure:

            def cost(neighbours: int) -> float:
                invent_neighbours(first, devices[1])
                return cost_per_packet(first, neighbours)

            pairs = in_turns(partial(cost, NEIGHBOURS), partial(cost, 1), options.repeats)
            name = f"CPU per packet among {NEIGHBOURS:,} neighbours"
            yield paired(name, "µs", "1 neighbour", pairs, at_most=FLAT)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--measure", action="append", choices=MEASURES, help="by default all")
    parser.add_argument("--seconds", type=int, default=5, help="of each iperf3 run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print a list of rows")
    parser.add_argument("flags", nargs="*", help="for `ibpy ipoib up`, after --")
    options, inside = parser.parse_args(), lab.current()
    # An idle link's CPU and memory under emulation say nothing about a real machine.
    options.measure = options.measure or (MEASURES[:3] if inside and inside.emulated else MEASURES)
    gain_tun_privilege()
    show(measure(options), as_json=options.json)


if __name__ == "__main__":
    main()
