"""The load generator, native/load. Every call releases the GIL while it works.

`stats` is `RxStats.words`. A `rate` is in packets, or for bytes in bytes, a second; 0 is unlimited.
"""

from array import array

from ibpy.verbs import Completions, Destination, MemoryRegion, QueuePair

_Slots = tuple[MemoryRegion, memoryview, int]  # a region, its view, and the size of one slot

def send_datagrams(fd: int, stream: int, size: int, seconds: float, rate: float, /) -> int:
    """Returns how many it sent."""

def receive_datagrams(fd: int, stats: array[int], size: int, /) -> int: ...
def send_bytes(fd: int, min_write: int, seconds: float, rate: float, /) -> int:
    """Writes at least `min_write` bytes at a time, and returns how many in all."""

def receive_bytes(fd: int, stats: array[int], /) -> int: ...
def echo(fd: int, /) -> int: ...
def ping(
    fd: int, stats: array[int], size: int, seconds: float, timeout_ms: int, samples: array[int], /
) -> int:
    """Makes round trips until `samples` is full of nanoseconds, or for `seconds` if it is empty.

    Returns how many packets it sent. One that has no echo after `timeout_ms` is given up.
    """

def probe(fd: int, stream: int, size: int, due: array[int], end: int, echoed: array[int], /) -> int:
    """Sends a packet at each time in `due`, answered or not, and notes when each echo came.

    Times are nanoseconds from the call. It waits until `end` at most, and returns how many came.
    """

def post(
    qp: QueuePair,
    to: Destination | None,
    slots: _Slots,
    position: int,
    stream: int,
    sequence: int,
    size: int,
    count: int,
    chain: int,
    /,
) -> int:
    """Posts up to `count` packets from the slots after `position`, and returns how many."""

def receive(
    done: Completions, qp: QueuePair, slots: _Slots, grh: int, stats: array[int], /
) -> tuple[int, list[tuple[int, int]]]:
    """Checks and reposts the receives.

    Returns how many there were, and (stream, sequence) for other streams' packets.
    """

def start_profile(context: int, /) -> None:
    """Times the hot verbs of the `struct ibv_context` at this address."""

def stop_profile(context: int, /) -> tuple[float, float]:
    """Returns the CPU seconds that they took, and those that timing them took."""
