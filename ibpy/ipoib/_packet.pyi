"""The per-packet work, in C: see native/packet.

A "read" is what TUN hands over: a 10-byte offload header, then an IP packet, perhaps one that
stands for many. A "frame" is what goes on the wire: the 4-byte IPoIB header, then one packet.
"""

from collections.abc import Callable
from mmap import mmap
from typing import Protocol, final

from ibpy.verbs import Completions, Destination, MemoryRegion, QueuePair

COALESCE_TCP: int
COALESCE_UDP: int
TUNGETIFF: int
TUNSETIFF: int
TUNSETCARRIER: int
TUNSETOFFLOAD: int

def checksum(data: bytes, /) -> int:
    """The Internet checksum: 0 for data that already holds a right one."""

def segment(read: bytes, /) -> list[bytes]:
    """The IP packets that `Datapath` would send for a read; none if the read is malformed."""

def coalesce(packets: tuple[bytes, ...], kinds: int, /) -> list[bytes]:
    """What `Datapath` would write to TUN for a batch of IP packets."""

@final
class NetQueue:
    """A queue pair and its buffers. Making one posts every receive.

    `memory` is what `region` registers, and the slot counts are the depths of the queues.
    A datagram queue is given its own `qp_num` and `gid`; one without them is connected.
    """

    def __new__(
        cls,
        number: int,
        qp: QueuePair,
        region: MemoryRegion,
        memory: mmap,
        slot_size: int,
        send_slots: int,
        receive_slots: int,
        qp_num: int = 0,
        gid: bytes | None = None,
    ) -> NetQueue: ...
    @property
    def number(self) -> int: ...
    @property
    def sent(self) -> int: ...
    closed: bool
    def grant_initial_credits(self) -> None:
        """Gives the peer of a connected queue its first credits. Call it once."""

@final
class Hop:
    """Where packets go next, and how long they may be."""

    def __new__(cls, queue: NetQueue, mtu: int, destination: Destination | None = None) -> Hop: ...
    @property
    def queue(self) -> NetQueue: ...
    @property
    def mtu(self) -> int: ...
    @property
    def destination(self) -> Destination | None: ...
    @property
    def packets(self) -> int:
        """How many of the host's packets took this hop."""
    closed: bool
    """A closed hop counts as absent wherever `Datapath.hops` lists it."""

class Upcalls(Protocol):
    """Called on the threads that move packets, for whatever needs a decision."""

    def tx_miss(self, read: bytes, segment_length: int, /) -> None:
        """Its flow has no open hop that takes segments this long, or it is IGMP, say."""
    def rx_control(self, frame: bytes, /) -> None:
        """It is neighbour discovery, or not IP, or with `dhcp` it is for a DHCP client."""
    def reap_sends(self) -> None:
        """Credit messages fill a send queue. A send CQ that raises no events must be polled."""
    def initial_credits_received(self, queue: NetQueue, /) -> None: ...
    def queue_failed(self, queue: NetQueue, cause: int | Exception, /) -> None:
        """The queue is now closed. A number is the status of a completion."""

@final
class Datapath:
    def __new__(
        cls,
        tun: int,
        upcalls: Upcalls,
        coalescing: int,
        tap: Callable[[bytes, Hop | None], None] | None = None,
        dhcp: bool = False,
    ) -> Datapath: ...
    @property
    def hops(self) -> dict[bytes, Hop]:
        """By packed source and destination address."""
    @property
    def queues(self) -> dict[int, NetQueue]:
        """By number."""
    def transmit(self, chain: int, /) -> int:
        """Moves a batch from TUN to the queues: a source for `ibpy.completion.Engine`."""
    def complete(self, done: Completions, /) -> None:
        """Moves a batch from the queues to TUN: a handler for `ibpy.completion.Engine`."""
    def send(self, hop: Hop, read: bytes, /) -> bool:
        """Sends from any thread, and says whether all has gone.

        On a connected queue the rest waits for `transmit`. Otherwise it is dropped and counted.
        """
    def send_frame(self, hop: Hop, frame: bytes, /) -> None: ...
    def counters(self) -> dict[str, int]: ...
