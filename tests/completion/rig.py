"""Two engines joined by an RC connection, with numbered, checksummed messages between them."""

import struct
import threading
import zlib

import ibpy
from ibpy.completion import Engine, Transmit
from tests.waiting import eventually

PATIENCE = 30
SLOT = 64
HEADER = struct.Struct("<II")


def message(number):
    body = (b"%d," % number * SLOT)[: SLOT - HEADER.size]
    return HEADER.pack(number, zlib.crc32(body, number)) + body


class End:
    """`before_batch(done)` runs first in the handler, so that a test can watch or hold it."""

    def __init__(self, device, depth=32, **options):
        self.received = []
        self.last_returned = -1
        self.posted = self.to_send = 0
        self.before_batch = lambda done: None
        self.engine = Engine(device, self.handle, send_depth=depth, recv_depth=depth, **options)
        pd = device.alloc_pd()
        self.qp = pd.create_qp(
            ibpy.QPType.RC,
            send_cq=self.engine.send_cq,
            recv_cq=self.engine.recv_cq,
            max_send_wr=depth,
            max_recv_wr=depth,
        )
        inbox = pd.alloc(depth * SLOT)
        self.slots = [inbox[i * SLOT : (i + 1) * SLOT] for i in range(depth)]
        self.qp.recv_batch(self.slots, wr_ids=range(depth)).post()
        self.source = self.engine.add_source(self.transmit)
        self._lock = threading.Lock()

    def send(self, count):
        self.to_send += count
        self.source.wake()

    def transmit(self, chain):
        numbers = range(self.posted, min(self.to_send, self.posted + 16))
        if not numbers:
            return Transmit.IDLE
        posted = self.engine.send(self.qp, [message(n) for n in numbers], wr_ids=numbers)
        self.posted += posted
        return Transmit.MORE if posted else Transmit.FULL

    def handle(self, done):
        self.before_batch(done)
        done.check()
        for completion in done:
            if completion.is_recv:
                slot = self.slots[completion.wr_id]
                number, checksum = HEADER.unpack_from(slot.view)
                assert zlib.crc32(slot.view[HEADER.size :], number) == checksum
                self.received.append(number)
                self.qp.post_recv(slot, completion.wr_id)
            else:
                with self._lock:
                    self.last_returned = max(self.last_returned, completion.wr_id)

    def await_received(self, count):
        eventually(lambda: self.engine.check() or len(self.received) >= count)

    def await_buffers(self):
        eventually(lambda: self.engine.check() or self.last_returned == self.to_send - 1)


def exchange(a, b, count):
    for end in a, b:
        end.send(count)
    for end in a, b:
        end.await_received(count)
        end.await_buffers()
