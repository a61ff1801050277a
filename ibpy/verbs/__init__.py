"""Devices, protection domains, memory, queues, addresses and events."""

from ibpy._errors import (
    ClosedError,
    CompletionError,
    Error,
    InvalidArgument,
    NoDevice,
    NotSupported,
    ProtectionError,
    QueueFull,
    StateError,
    Timeout,
    TransitionError,
    VerbsError,
)
from ibpy.verbs._addressing.ah import AddressHandle
from ibpy.verbs._devices.capabilities import Limits
from ibpy.verbs._devices.device import Device
from ibpy.verbs._devices.events import Event, EventStream
from ibpy.verbs._devices.loader import DeviceInfo, devices
from ibpy.verbs._devices.port import GidEntry, Port, PortInfo
from ibpy.verbs._devices.selection import open
from ibpy.verbs._endpoint import Endpoint
from ibpy.verbs._enums import (
    Access,
    EventType,
    Feature,
    GidType,
    LinkLayer,
    Opcode,
    PortState,
    QPState,
    QPType,
    Status,
    Transport,
)
from ibpy.verbs._identifiers import Gid
from ibpy.verbs._memory.pd import ProtectionDomain
from ibpy.verbs._memory.region import MemoryRegion
from ibpy.verbs._memory.window import MemoryWindow
from ibpy.verbs._path import Path
from ibpy.verbs._queues.channel import CompletionChannel
from ibpy.verbs._queues.cq import CompletionQueue
from ibpy.verbs._queues.qp import QueuePair
from ibpy.verbs._queues.qp_attributes import QPAttributes
from ibpy.verbs._queues.srq import SharedReceiveQueue
from ibpy.verbs._remote import RemoteRegion
from ibpy.verbs._ring import Batch, Completion, Completions, Destination, Piece

__all__ = [
    "Access",
    "AddressHandle",
    "Batch",
    "ClosedError",
    "Completion",
    "CompletionChannel",
    "CompletionError",
    "CompletionQueue",
    "Completions",
    "Destination",
    "Device",
    "DeviceInfo",
    "Endpoint",
    "Error",
    "Event",
    "EventStream",
    "EventType",
    "Feature",
    "Gid",
    "GidEntry",
    "GidType",
    "InvalidArgument",
    "Limits",
    "LinkLayer",
    "MemoryRegion",
    "MemoryWindow",
    "NoDevice",
    "NotSupported",
    "Opcode",
    "Path",
    "Piece",
    "Port",
    "PortInfo",
    "PortState",
    "ProtectionDomain",
    "ProtectionError",
    "QPAttributes",
    "QPState",
    "QPType",
    "QueueFull",
    "QueuePair",
    "RemoteRegion",
    "SharedReceiveQueue",
    "StateError",
    "Status",
    "Timeout",
    "TransitionError",
    "Transport",
    "VerbsError",
    "devices",
    "open",
]
