"""What a MAD port needs from whatever carries its datagrams."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from ibpy.mad._wire import Address
from ibpy.verbs import Gid

if TYPE_CHECKING:
    from ibpy.mad._agent import Agent


@dataclass(frozen=True, slots=True, kw_only=True)
class PortStatus:
    """A port as its subnet manager has set it up, at one moment."""

    name: str
    """DEVICE:PORT."""
    node_guid: int
    gid: Gid
    state: str
    """DOWN, INIT, ARMED or ACTIVE."""
    lid: int
    lmc: int
    sm_lid: int
    sm_sl: int
    pkeys: tuple[int, ...]
    """By index; an unused slot holds 0."""
    is_infiniband: bool = True


def state_name(code: int) -> str:
    return {2: "INIT", 3: "ARMED", 4: "ACTIVE", 5: "ACTIVE"}.get(code, "DOWN")


class Registration(NamedTuple):
    """The MADs that an agent deals in."""

    mgmt_class: int
    class_version: int
    methods: frozenset[int] = frozenset()
    """The requests that it serves."""
    oui: int = 0
    kernel_rmpp: bool = False


# These two are plain tuples because one is made for every packet.

Outgoing: TypeAlias = tuple[int, bytes, Address, float]
"""An agent's handle, the MAD, its destination, and for how many seconds a response may come."""

Incoming: TypeAlias = tuple[bytes, Address, bool]
"""The MAD, its source, and whether it is a request of ours that the transport has given up on."""


AgentFactory: TypeAlias = Callable[[int, int], "Agent"]
"""Takes a class and its version."""


class Transport(Protocol):
    """One thread receives, while any other may call the rest."""

    name: str
    has_rmpp: bool

    def status(self, open_agent: AgentFactory) -> PortStatus:
        """`open_agent` is for a transport that can learn it only by sending MADs."""

    def register(self, registration: Registration) -> int:
        """Returns the handle to send with."""

    def unregister(self, handle: int) -> None: ...

    def send(self, packets: Sequence[Outgoing]) -> list[tuple[bytes, OSError]]:
        """Returns the MADs that were refused."""

    def receive(self, timeout: float) -> list[Incoming]: ...

    def close(self) -> None: ...
