"""A program that makes the guest's kernel one more user of a simulated host's port.

The kernel's datagrams go through queue pairs on the embedded device, and its MADs through ibsim.
It is a process of its own, because libumad2sim attaches a whole process to one host.
"""

from __future__ import annotations

import itertools
import logging
import os
from contextlib import suppress
from functools import lru_cache

from ibpy import verbs
from ibpy._errors import Error
from ibpy._runtime import Loop, Source, start_thread
from ibpy.lab.vm_ib._messages import DEVICE, HEADER, MAX_MTU, Header, Type, port_attributes
from ibpy.mad import Address
from ibpy.mad._internal import MAD_SIZE, IbsimTransport, Registration, find
from ibpy.verbs import Destination, Device, Gid, Path, QPState, QPType

_GSI_QP = 1
_GRH_SIZE = 40
_SLOT = _GRH_SIZE + MAX_MTU
_DEPTH = 512
_BATCH = 64
_TRANSACTIONS = 4096

_log = logging.getLogger("ibpy.lab")


class Kernel:
    def __init__(self) -> None:
        self.fd = os.open(DEVICE, os.O_RDWR)

    def read(self) -> tuple[Header, memoryview]:
        """Raises BlockingIOError when there is no more."""
        message = os.read(self.fd, HEADER.size + MAX_MTU)
        return Header.unpack(message), memoryview(message)[HEADER.size :]

    def write(self, header: Header, data: bytes | memoryview = b"") -> None:
        os.write(self.fd, header.pack() + data)


class Mads:
    """QP 1. ibsim hands requests only to subnet managers, so what comes from it is an answer.

    It overwrites the top of a transaction ID, by which the kernel knows its agent. So each request
    travels under a number of ours.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._ibsim = kernel, IbsimTransport(find(None).name)
        self._transactions = [bytes(8)] * _TRANSACTIONS
        self._numbers = itertools.cycle(range(_TRANSACTIONS))
        start_thread("bridge-mads", self._receive)

    def send(self, header: Header, mad: bytes) -> None:
        agent = self._ibsim.register(Registration(mgmt_class=mad[1], class_version=mad[2]))
        to = Address(header.lid, sl=header.sl, pkey_index=header.pkey_index)
        number = next(self._numbers)
        self._transactions[number] = mad[8:16]
        self._ibsim.send([(agent, mad[:8] + number.to_bytes(8) + mad[16:], to, 0.0)])

    def deliver(self, mad: bytes, source: Address) -> None:
        header = Header(
            Type.DATAGRAM, _GSI_QP, _GSI_QP, lid=source.lid, sl=source.sl,
            pkey_index=source.pkey_index,
        )  # fmt: skip
        self._kernel.write(header, bytes(_GRH_SIZE) + mad.ljust(MAD_SIZE, b"\0"))

    def _receive(self) -> None:
        while True:
            for mad, source, undeliverable in self._ibsim.receive(timeout=1.0):
                if not undeliverable:
                    transaction = self._transactions[int.from_bytes(mad[8:16]) % _TRANSACTIONS]
                    self.deliver(mad[:8] + transaction + mad[16:], source)


class Twin:
    """The embedded queue pair that stands for one of the kernel's, and has the same number."""

    def __init__(self, pd: verbs.ProtectionDomain, kernel: Kernel, loop: Loop) -> None:
        self._kernel, self._loop = kernel, loop
        self._sent, self._received = (pd.device.create_cq(_DEPTH) for _ in range(2))
        self.qp = pd.create_qp(
            QPType.UD,
            send_cq=self._sent,
            recv_cq=self._received,
            max_send_wr=_DEPTH,
            max_recv_wr=_DEPTH,
        )
        self._memory = pd.register(bytearray(2 * _DEPTH * _SLOT))
        slots = [self._memory[n * _SLOT : (n + 1) * _SLOT] for n in range(2 * _DEPTH)]
        self._receive_slots, self._send_slots = slots[:_DEPTH], slots[_DEPTH:]
        self._sends = 0
        self._pkey_index: int | None = None
        self._source = Source(self._received.channel.fileno(), self._receive)
        self._received.arm()
        loop.watch([self._source], self)

    def close(self) -> None:
        self._loop.unwatch([self._source], self)
        for resource in self.qp, self._sent, self._received, self._memory:
            resource.close()

    def modify(self, pkey_index: int, qkey: int) -> None:
        qp = self.qp
        if pkey_index == self._pkey_index:
            qp.modify(QPState.RTS, qkey=qkey)
            return
        self._pkey_index = pkey_index
        qp.modify(QPState.RESET)
        self._receive()  # what came before the reset must not be posted twice
        qp.modify(QPState.INIT, pkey_index=pkey_index, port_num=qp.pd.device.port.number, qkey=qkey)
        qp.recv_batch(self._receive_slots).post()
        qp.modify(QPState.RTR)
        qp.modify(QPState.RTS, sq_psn=0)

    def send(self, data: memoryview, to: Destination) -> None:
        if not self.qp.send_room:
            self._sent.wait(_DEPTH // 2, check=False)
        slot = self._send_slots[self._sends % _DEPTH][: len(data)]
        slot.view[:] = data
        self.qp.post_send(slot, to=to)
        self._sends += 1

    def _receive(self) -> None:
        self._received.channel.poll()
        self._received.arm()
        qp, posting = self.qp, self.qp.state is not QPState.RESET
        for done in self._received.poll(_DEPTH):
            slot = self._receive_slots[done.wr_id]
            if done.ok:
                header = Header(
                    Type.DATAGRAM, qp.qp_num, done.src_qp, lid=done.slid, sl=done.sl,
                    has_grh=done.has_grh,
                )  # fmt: skip
                self._kernel.write(header, slot.view[: done.byte_len])
            if posting:
                qp.post_recv(slot, done.wr_id)


class Bridge:
    def __init__(self, device: Device, loop: Loop) -> None:
        self._port, self._pd, self._loop = device.port, device.alloc_pd(), loop
        self._kernel = Kernel()
        self._mads = Mads(self._kernel)
        self._twins: dict[int, Twin] = {}
        self._events = device.events()
        self._destination = lru_cache(maxsize=1024)(self._make_destination)
        self._describe_port()
        requests = Source(self._kernel.fd, self._serve_kernel)
        loop.watch([requests, Source(self._events.fileno(), self._pass_events)], self)

    def _describe_port(self) -> None:
        self._kernel.write(Header(Type.PORT), port_attributes(self._port))

    def _pass_events(self) -> None:
        """libibverbs has the kernel's numbers for events."""
        while event := self._events.poll():
            if event.port == self._port.number:
                self._describe_port()
                self._kernel.write(Header(Type.EVENT), bytes([event.type]))

    def _serve_kernel(self) -> None:
        with suppress(BlockingIOError):
            for _ in range(_BATCH):
                header, data = self._kernel.read()
                try:
                    self._carry_out(header, data)
                except Error as error:
                    _log.warning("the kernel's %s failed: %s", Type(header.type).name, error)

    def _carry_out(self, header: Header, data: memoryview) -> None:
        match header.type:
            case Type.DATAGRAM if header.qpn != _GSI_QP:
                self._twins[header.qpn].send(data, self._destination(header))
            case Type.DATAGRAM if header.lid == self._port.query().lid:
                source = Address(header.lid, sl=header.sl, pkey_index=header.pkey_index)
                self._mads.deliver(bytes(data), source)
            case Type.DATAGRAM:
                self._mads.send(header, bytes(data))
            case Type.CREATE_QP:
                twin = Twin(self._pd, self._kernel, self._loop)
                self._twins[twin.qp.qp_num] = twin
                self._kernel.write(Header(Type.CREATE_QP, twin.qp.qp_num))
            case Type.MODIFY_QP:
                self._twins[header.qpn].modify(header.pkey_index, header.qkey)
            case Type.DESTROY_QP:
                self._twins.pop(header.qpn).close()
            case Type.ATTACH:
                self._twins[header.qpn].qp.attach(header.gid, header.lid)
            case Type.DETACH:
                self._twins[header.qpn].qp.detach(header.gid, header.lid)

    def _make_destination(self, header: Header) -> Destination:
        path = Path(
            dgid=Gid(header.gid), dlid=header.lid, sl=header.sl, hop_limit=header.hop_limit,
            traffic_class=header.traffic_class, flow_label=header.flow_label,
        )  # fmt: skip
        return self._pd.create_ah(path).to(header.remote_qpn, header.qkey)


def main() -> None:
    logging.basicConfig()
    loop = Loop()
    Bridge(verbs.open("soft0"), loop)
    while True:
        loop.run_once()


if __name__ == "__main__":
    main()
