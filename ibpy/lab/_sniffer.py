"""Keeps the packets of a lab's rxe or siw device in a ring that the kernel fills (packet(7))."""

from __future__ import annotations

import mmap
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack

from ibpy.lab._loopback import address_of_interface
from ibpy.lab._pcap import LINKTYPE_ETHERNET, Frame

MAX_FRAMES = 8192

_FRAME_SIZE, _BLOCK_SIZE = 512, 1 << 16
_SOL_PACKET, _ETH_P_ALL = 263, 3
_RX_RING, _VERSION, _IGNORE_OUTGOING = 5, 10, 23
_TPACKET_V2 = 1
_HEADER = struct.Struct("=IIIH2xII")  # struct tpacket2_hdr, as far as it matters here
_IPV4 = b"\x08\x00"


class Sniffer:
    """No thread reads the ring, so once it is full, later packets are lost until `clear`."""

    def __init__(self, device: str, interface: str) -> None:
        # siw's TCP may take any interface, so it is picked out by its address, as it arrives.
        is_siw = device.startswith("siw")
        self._address = socket.inet_aton(address_of_interface(interface)) if is_siw else None
        size = MAX_FRAMES * _FRAME_SIZE
        layout = struct.pack("=4I", _BLOCK_SIZE, size // _BLOCK_SIZE, _FRAME_SIZE, MAX_FRAMES)
        with ExitStack() as stack:
            protocol = socket.htons(_ETH_P_ALL) if is_siw else 0  # 0: nothing until it is bound
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, protocol)
            stack.enter_context(self._socket)
            self._socket.setsockopt(_SOL_PACKET, _VERSION, _TPACKET_V2)
            self._socket.setsockopt(_SOL_PACKET, _IGNORE_OUTGOING, is_siw)
            self._socket.setsockopt(_SOL_PACKET, _RX_RING, layout)
            self._ring = stack.enter_context(mmap.mmap(self._socket.fileno(), size))
            if not is_siw:
                self._socket.bind((interface, _ETH_P_ALL))
            self.close = stack.pop_all().close

    def clear(self) -> None:
        """A frame whose status word is 0 is the kernel's to fill."""
        with memoryview(self._ring) as view, view.cast("I") as words:
            words[:: _FRAME_SIZE // 4] = memoryview(bytes(4 * MAX_FRAMES)).cast("I")

    def frames(self) -> Iterator[Frame]:
        uptime, now = time.monotonic_ns(), time.time_ns()
        for start in range(0, len(self._ring), _FRAME_SIZE):
            status, length, kept, at, seconds, nanoseconds = _HEADER.unpack_from(self._ring, start)
            data = self._ring[start + at : start + at + kept] if status else b""
            if data and self._is_wanted(data):
                stamp = seconds * 10**9 + nanoseconds
                if stamp < now - uptime:  # rxe stamps what it receives with the monotonic clock
                    stamp += now - uptime
                yield Frame(stamp, LINKTYPE_ETHERNET, length, data)

    def _is_wanted(self, frame: bytes) -> bool:
        if self._address is None:
            return True
        return frame[12:14] == _IPV4 and self._address in (frame[26:30], frame[30:34])
