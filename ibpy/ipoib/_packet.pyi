"""The per-packet work, in C: see native/packet.

A "read" is what TUN hands over: a 10-byte offload header, then an IP packet, perhaps one that
stands for many. A "frame" is what goes on the wire: the 4-byte IPoIB header, then one packet.
"""

from collections.abc import Callable
from mmap import mmap
from typing import Protocol, final

from ibpy.verbs import Completions, Destination, MemoryRegion, QueuePair, SharedReceiveQueue

COALESCE_TCP: int
COALESCE_UDP: int
TUNGETIFF: int
TUNSETIFF: int
TUNSETCARRIER: int
TUNSETOFFLOAD: int
TUNSETQUEUE: int

def checksum(data: bytes, /) -> int:
    """The Internet checksum: 0 for data that already holds a right one."""

def segment(read: bytes, /) -> list[bytes]:
    """The IP packets that `Datapath` would send for a read; none if the read is malformed."""

def coalesce(packets: tuple[bytes, ...], kinds: int, /) -> list[bytes]:
    """What `Datapath` would write to TUN for a batch of IP packets."""

@final
class NetQueue:
    """A queue pair or an SRQ, and its buffers. Making one posts every receive.

    `memory` is what `region` registers: the receive slots, the bytes for frames, those for reads
    from TUN, and a frame header for each send. A datagram queue is given its `gid`. A connected one
    is given `receives_offered`, for which its peer gets credit. An SRQ has no `qp_num`.
    """

    def __new__(
        cls,
        number: int,
        qp: QueuePair | SharedReceiveQueue,
        region: MemoryRegion,
        memory: mmap,
        slot_size: int,
        receive_slots: int,
        send_slots: int = 0,
        frame_bytes: int = 0,
        read_bytes: int = 0,
        qp_num: int = 0,
        gid: bytes | None = None,
        receives_offered: int = 0,
    ) -> NetQueue: ...
    @property
    def number(self) -> int: ...
    @property
    def sent(self) -> int: ...
    closed: bool
    offloads_checksums: bool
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
    def wake(self, channel: int, /) -> None:
        """`transmit` has work for that channel."""
    def reap_sends(self) -> None:
        """Credit messages fill a send queue. A send CQ that raises no events must be polled."""
    def initial_credits_received(self, queue: NetQueue, /) -> None: ...
    def queue_failed(self, queue: NetQueue, cause: int | Exception, /) -> None:
        """The queue is now closed. A number is the status of a completion."""

@final
class Datapath:
    """It writes to `tun`. Each of `channels` is a queue of that device to read, with a thread."""

    def __new__(
        cls,
        tun: int,
        channels: tuple[int, ...],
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
    @property
    def on_srq(self) -> dict[int, NetQueue]:
        """Those that receive through an SRQ, by the number of their QP."""
    def send_datagrams_on(self, channel: int, queue: NetQueue = ..., /) -> None:
        """The channel uses this queue in place of a hop's own, and reads TUN into its memory."""
    def transmit(self, channel: int, chain: int, /) -> int:
        """Moves a batch from TUN to the queues: a source for `ibpy.completion.Engine`.

        With several channels it also delivers a batch of that channel's flows to TUN.
        """
    def complete(self, done: Completions, /) -> None:
        """Moves a batch from the queues to TUN: a handler for `ibpy.completion.Engine`."""
    def send(self, hop: Hop, read: bytes, /) -> None:
        """Sends from any thread.

        What finds no room waits for `transmit` on a connected queue, and is otherwise dropped.
        """
    def send_frame(self, hop: Hop, frame: bytes, /) -> None: ...
    def counters(self) -> dict[str, int]: ...
