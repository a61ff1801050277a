"""What other packages of ibpy may use of `lab`, beyond its public names."""

from ibpy.lab._doctor import examine
from ibpy.lab._fabric import fabric_class
from ibpy.lab._fault_audit import (
    BY_CHANCE,
    SENT_NOTHING,
    AuditedFaults,
    healed_afterwards,
    impair_call,
    untouched,
)
from ibpy.lab._iproute import query
from ibpy.lab._links import why_no_links
from ibpy.lab._loopback import address_of, connected, own_queues
from ibpy.lab._pcap import Frame, write_pcap
from ibpy.lab._process import kill_daemon, spawn_daemon, stop_signals
from ibpy.lab._sniffer import MAX_FRAMES, Sniffer
from ibpy.lab._supervisor import descendants
from ibpy.lab._wires import RxeWire, Wire, lab_interface, renew_rxe, wait_until, wire_of
from ibpy.lab.faults import _impairment as checked_impairment
from ibpy.lab.soft._adapters import ADAPTERS, adapter_name
from ibpy.lab.soft._trace import (
    TRACE_VARIABLE,
    Trace,
    TracedQP,
    read_traces,
    remove_finished_traces,
)

__all__ = [
    "ADAPTERS",
    "BY_CHANCE",
    "MAX_FRAMES",
    "SENT_NOTHING",
    "TRACE_VARIABLE",
    "AuditedFaults",
    "Frame",
    "RxeWire",
    "Sniffer",
    "Trace",
    "TracedQP",
    "Wire",
    "adapter_name",
    "address_of",
    "checked_impairment",
    "connected",
    "descendants",
    "examine",
    "fabric_class",
    "healed_afterwards",
    "impair_call",
    "kill_daemon",
    "lab_interface",
    "own_queues",
    "query",
    "read_traces",
    "remove_finished_traces",
    "renew_rxe",
    "spawn_daemon",
    "stop_signals",
    "untouched",
    "wait_until",
    "why_no_links",
    "wire_of",
    "write_pcap",
]
