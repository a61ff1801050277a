"""The nodes of a run, as the coordinator sees them, and starting those on this host."""

import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from ibpy import lab
from ibpy._errors import InvalidArgument
from ibpy._text import quoted
from ibpy.bench._errors import BenchError
from ibpy.bench._nodes import gil
from ibpy.bench._nodes.cpus import for_two_nodes
from ibpy.bench._nodes.protocol import PHASES, Channel, Request, gather
from ibpy.bench._plan import MAX_SECONDS
from ibpy.lab._internal import kill_daemon, spawn_daemon

T = TypeVar("T")


def checked_timeout(seconds: float | None = None) -> float:
    """How long a node may take over a step, beyond the step's own length."""
    if seconds is None:
        inside = lab.current()
        return 120 if inside and inside.emulated else 30
    if not 0 < seconds <= MAX_SECONDS:
        raise InvalidArgument(f"timeout must be above 0 and at most {MAX_SECONDS} s, not {seconds}")
    return seconds


@dataclass(frozen=True)
class Placement:
    """Where this host's nodes run. With one device or CPU set, both nodes share it."""

    devices: Sequence[str] = ()
    cpus: Sequence[frozenset[int]] = ()

    def __post_init__(self) -> None:
        if len(self.devices) > 2 or len(self.cpus) > 2:
            raise InvalidArgument("there are two nodes, so give at most two devices or CPU sets")
        for cpus in self.cpus:
            if not cpus or not cpus <= os.sched_getaffinity(0):
                raise InvalidArgument(
                    f"cannot pin to CPUs {quoted(sorted(cpus))}: "
                    f"this process may use {quoted(sorted(os.sched_getaffinity(0)))}"
                )

    @contextmanager
    def node(self, side: int, name: str) -> Iterator[Channel]:
        """Starts a node process, which lives until the block ends or this process does."""
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "ibpy.bench._nodes.node", str(theirs.fileno())]
        if self.devices:
            command.append(self.devices[side % len(self.devices)])
        with Channel(ours, name) as channel:
            with theirs, gil.preloading() as (library, environment):
                process = spawn_daemon(
                    command,
                    pass_fds=[theirs.fileno(), library],
                    env=environment,
                    stdout=2,  # it must not end up in a JSON document
                )
            try:
                if self.cpus:
                    os.sched_setaffinity(process.pid, self.cpus[side % len(self.cpus)])
                yield channel
            finally:
                kill_daemon(process)


@dataclass(frozen=True)
class NodeGroup:
    """Channels 2n and 2n + 1 lead to the nodes of pair n. All take each step together."""

    channels: Sequence[Channel]
    timeout: float
    ranks: Sequence[int] | None = None

    def tell(self, request: Request, about: object = None) -> None:
        self.exchange([request] * len(self.channels), about)

    def ask(self, kind: type[T], requests: Sequence[Request], about: object = None) -> list[T]:
        answers = zip(self.channels, self.exchange(requests, about), strict=True)
        return [channel.parse(kind, answer) for channel, answer in answers]

    def exchange(self, requests: Sequence[Request], about: object) -> list[object]:
        try:
            for channel, request in zip(self.channels, requests, strict=True):
                channel.send(request)
            return gather(self.channels, self.timeout + requests[0].seconds, silence=self.timeout)
        except BenchError as error:
            raise with_phase(requests[0].step, about, error) from None

    def finish(self) -> None:
        """Tells remote nodes that the run ended well. They hang up instead of answering."""
        for channel in self.channels:
            channel.send(Request("finish"))


def with_phase(step: str, about: object, error: BenchError) -> BenchError:
    return BenchError(f"{error} (phase: {PHASES[step]}{f', {about}' if about else ''})")


@contextmanager
def local_group(placement: Placement, timeout: float, *, pinned: bool) -> Iterator[NodeGroup]:
    """Two nodes on this host: on a lab's first two devices, unless others are named."""
    if pinned and not placement.cpus:
        placement = Placement(placement.devices, for_two_nodes(os.sched_getaffinity(0)))
    if not placement.devices and (inside := lab.current()):
        kind = inside.devices[0].rstrip("0123456789") if inside.devices else ""
        pair = [device for device in inside.devices if device.startswith(kind)][:2]
        if os.environ.get("IBPY_DEVICE") in pair:
            placement = Placement(pair, placement.cpus)
    with ExitStack() as stack:
        names = "the sending node", "the receiving node"
        yield NodeGroup(
            [stack.enter_context(placement.node(*item)) for item in enumerate(names)], timeout
        )
