"""The work of `ibpy demo`: two nodes, and what ping and iperf3 make of the link between them."""

from __future__ import annotations

import json
import re
import shutil
import statistics
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ibpy import lab
from ibpy._text import printable
from ibpy.bench._errors import BenchError
from ibpy.bench._plan import plan_for_this_machine
from ibpy.bench._results.store import document
from ibpy.bench._results.summary import Document
from ibpy.bench._running.session import Progress, run
from ibpy.lab.host import survey

if TYPE_CHECKING:
    from ibpy.ipoib import Namespace
    from ibpy.ipoib._internal import Node

LAYOUTS = ("shared", "split")
PINGS = 20
SECONDS = 2

_PACKAGES = {"ping": "iputils-ping", "iperf3": "iperf3"}
_TIMEOUT = 60


class End(Protocol):
    @property
    def namespace(self) -> Namespace: ...

    @property
    def address(self) -> str: ...


@dataclass(frozen=True)
class _Linux:
    namespace: Namespace
    address: str = "203.0.113.2"


@dataclass(frozen=True)
class Figures:
    """A figure is None if the program that measures it is not installed."""

    layout: str
    mtu: int
    ping_ms: float | None
    tcp_mbps: float | None


def choose_devices() -> tuple[str, str] | None:
    """The devices for the two nodes, or None if there is neither a lab nor a real device."""
    if inside := lab.current():
        first, *others = inside.devices
        twins = [name for name in others if name[:-1] == first[:-1] and inside.name != "host"]
        return first, twins[0] if twins else first
    usable, _ = survey()
    # Two of the machine's own devices may be on different networks, but one can reach itself.
    return (usable[0], usable[0]) if usable else None


def missing_packages() -> list[str]:
    return [package for program, package in _PACKAGES.items() if not shutil.which(program)]


def has_linux_peer() -> bool:
    inside = lab.current()
    return inside is not None and inside.name == "vm-ib"


def measure(devices: tuple[str, str], layout: str) -> Figures:
    from ibpy.ipoib._internal import linked_pair

    with (
        _linked_to_linux(devices[0], layout)
        if has_linux_peer()
        else linked_pair(*devices, layout=layout)
    ) as (a, b):
        return Figures(
            layout,
            a.interface.mtu,
            ping(a, b, PINGS) if shutil.which("ping") else None,
            iperf3(a, b, SECONDS) if shutil.which("iperf3") else None,
        )


@contextmanager
def _linked_to_linux(device: str, layout: str) -> Iterator[tuple[Node, End]]:
    from ibpy.ipoib import Namespace
    from ibpy.ipoib._internal import await_reachable, node

    with Namespace("/proc/1/ns/net") as first, node(device, 1, layout=layout) as ours:
        linux = _Linux(first)
        _run(linux, ["ip", "address", "replace", f"{linux.address}/24", "dev", "ib0"])
        await_reachable(ours, linux.address)
        yield ours, linux


def compare_briefly(devices: Sequence[str], progress: Progress | None = None) -> Document:
    """Shared against split CQs, in about ten seconds."""
    plan = plan_for_this_machine(strategies=("tasklet", "napi"), senders=("batched",), repeats=3)
    return document(run(plan, devices=devices, progress=progress))


def ping(source: End, target: End, count: int) -> float:
    """The median round trip, in milliseconds."""
    text = _run(source, ["ping", "-n", "-i0.02", f"-c{count}", target.address])
    return statistics.median(map(float, re.findall(r"time=([\d.]+)", text)))


def iperf3(source: End, target: End, seconds: int, *options: str) -> float:
    """What arrived, in Mbit/s."""
    command = ["iperf3", "--server", "--one-off", "--forceflush"]
    with target.namespace.popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not any("listening" in line for line in server.stdout or ()):
                raise BenchError("the iperf3 server did not start")
            text = _run(
                source, ["iperf3", "--json", f"-t{seconds}", "-c", target.address, *options]
            )
        finally:
            server.kill()
    report = json.loads(text)
    if "error" in report:
        raise BenchError(f"iperf3 failed: {report['error']}")
    return float(report["end"]["sum_received"]["bits_per_second"]) / 1e6


def _run(node: End, command: list[str]) -> str:
    command = ["env", "LC_ALL=C", *command]
    try:
        done = node.namespace.run(command, capture_output=True, text=True, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise BenchError(f"{command[2]} did not finish in {_TIMEOUT} s") from None
    if done.returncode:
        words = " ".join((done.stderr or done.stdout).split())
        raise BenchError(f"{command[2]} failed: {printable(words[-200:])}")
    return str(done.stdout)
