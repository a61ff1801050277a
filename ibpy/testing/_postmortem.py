"""What a failed test's report says of other processes, and the pcap that it leaves."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator
from enum import Enum
from pathlib import Path

from ibpy._errors import Error
from ibpy._text import printable
from ibpy.lab._internal import (
    MAX_FRAMES,
    Frame,
    Trace,
    TracedQP,
    descendants,
    query,
    read_traces,
    write_pcap,
)
from ibpy.testing._evidence import at_most
from ibpy.testing._selection import is_embedded
from ibpy.testing._testbed import Testbed
from ibpy.verbs import QPState, QPType, Status

_MAX_NAME = 150


def describe(testbed: Testbed, nodeid: str, folder: Path) -> Iterator[str]:
    device, since = testbed.device or "", testbed.started_ns
    path = folder / capture_name(nodeid)
    if is_embedded(device):
        traces = sorted(read_traces(testbed.traces), key=lambda trace: trace.pid)
        yield from at_most([line for trace in traces for line in _traced_qps(trace, since)])
        yield _save(path, [f for trace in traces for f in trace.frames if f.time_ns >= since])
        return
    yield from at_most(list(_kernel_qps()))
    if not testbed.sniffer:
        yield f"no pcap: {testbed.why_no_sniffer}"
        return
    frames = list(testbed.sniffer.frames())
    yield _save(path, frames)
    if len(frames) == MAX_FRAMES:
        yield "those are the first; later ones did not fit"
    elif not frames and device.startswith("rxe"):
        yield "rxe shows only what passes between two devices, as with `rdma_hosts` or `faults`"


def capture_name(nodeid: str) -> str:
    """Safe in a shell and as a CI artifact. A checksum keeps apart what had to be changed."""
    plain = nodeid.replace(".py::", "::").replace("::", ".").replace("/", ".").replace("[", "-")
    plain = plain.removesuffix("]")
    name = re.sub(r"[^\w.-]+", "_", plain, flags=re.ASCII).lstrip(".-")[:_MAX_NAME]
    if name != plain:
        name += f"-{zlib.crc32(ascii(nodeid).encode()):08x}"
    return f"{name}.pcap"


def _save(path: Path, frames: list[Frame]) -> str:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return f"packets: {write_pcap(path, frames)} in {path}"
    except OSError as error:
        return f"no pcap: {path}: {error.strerror}; name another folder with --rdma-captures"


def _traced_qps(trace: Trace, since: int) -> Iterator[str]:
    if trace.pid == os.getpid():
        return
    owner = f"{trace.program} (pid {trace.pid}{'' if trace.running else ', ended'})"
    for qp in trace.qps:
        if qp.changed_ns >= since or (trace.running and not qp.destroyed):
            yield printable(f"{owner}: {_describe_traced(qp)}")


def _describe_traced(qp: TracedQP) -> str:
    facts = [_name(QPState, qp.state)]
    if qp.dest_qp_num:
        facts.append(f"peer QP {qp.dest_qp_num:#x}")
    if qp.first_error:
        facts.append(f"first error {_name(Status, qp.first_error)}")
    if qp.destroyed:
        facts.append("destroyed")
    return f"{_name(QPType, qp.type)} QP {qp.qp_num:#x} on {qp.device}: {', '.join(facts)}"


def _name(kind: type[Enum], value: int) -> str:
    return next((member.name for member in kind if member.value == value), str(value))


def _kernel_qps() -> Iterator[str]:
    """The kernel knows only those of processes that are still running."""
    if not (children := descendants(os.getpid())):
        return
    try:
        qps = query("rdma", "resource show qp")
    except Error as error:
        yield f"the children's QPs cannot be listed: {error}"
        return
    for qp in qps:
        if qp.get("pid") in children:
            peer = f", peer QP {qp['rqpn']:#x}" if qp.get("rqpn") else ""
            yield printable(
                f"{qp.get('comm')} (pid {qp['pid']}): "
                f"{qp['type']} QP {qp['lqpn']:#x} on {qp['ifname']}: {qp['state']}{peer}"
            )
