"""libibumad: the ports that it lists, and the transport over one of them."""

from __future__ import annotations

import errno
import functools
import os
import struct
from collections.abc import Sequence
from typing import Any

from ibpy._errors import NoDevice, VerbsError
from ibpy.mad import _rmpp
from ibpy.mad._transports.base import (
    AgentFactory,
    Incoming,
    Outgoing,
    PortStatus,
    Registration,
    state_name,
)
from ibpy.mad._wire import MAD_SIZE, Address
from ibpy.verbs import Gid
from ibpy.verbs._internal import Library, ffi, is_embedded, lib

UDEV_FIX = (
    'put KERNEL=="umad*", GROUP="rdma", MODE="0660" in /etc/udev/rules.d/90-umad.rules, '
    "join the group rdma, and run `udevadm trigger`"
)

# struct ib_user_mad: agent, status, timeout, retries and length, then an address of 44 bytes.
_ENTRY = struct.Struct("=5I44s")
_ADDRESS = struct.Struct(">IIHBB?BBB16sI2s6x")
_PKEY_INDEX = struct.Struct("=H")
_PADDING = [bytes(size) for size in range(8)]
_BATCH = 32
"""Taking all at once would leave the peer idle while we work on them."""


@functools.cache
def _library() -> Library:
    return Library("libibumad.so.3", "ibpy_umad", package="libibumad3 (or libibumad)")


def list_ports() -> list[PortStatus]:
    """Every port of every device that the kernel has, whether or not it may be opened."""
    names = ffi.new(f"char[{lib.UMAD_MAX_DEVICES}][{lib.UMAD_CA_NAME_LEN}]")
    count = _library().umad_get_cas_names(names, len(names))
    devices = [os.fsdecode(ffi.string(names[i])) for i in range(count)]
    # In a lab the embedded devices are in sysfs too, but they carry no MADs.
    return [port for name in devices if not is_embedded(name) for port in _read_ports(name)]


def _read_ports(device: str) -> list[PortStatus]:
    ca = ffi.new("umad_ca_t *")
    if _library().umad_get_ca(os.fsencode(device), ca) < 0:
        return []
    try:
        return [
            _port_status(f"{device}:{number}", ca.node_guid, port)
            for number, port in enumerate(ca.ports)
            if port
        ]
    finally:
        _library().umad_release_ca(ca)


def _port_status(name: str, node_guid: int, port: Any) -> PortStatus:
    return PortStatus(
        name=name,
        node_guid=int.from_bytes(struct.pack("=Q", node_guid)),
        gid=Gid(struct.pack("=QQ", port.gid_prefix, port.port_guid)),
        state=state_name(port.state),
        lid=port.base_lid,
        lmc=port.lmc,
        sm_lid=port.sm_lid,
        sm_sl=port.sm_sl,
        pkeys=tuple(port.pkeys[i] for i in range(port.pkeys_size)),
        is_infiniband=ffi.string(port.link_layer) != b"Ethernet",
    )


@functools.lru_cache(maxsize=1024)
def _pack_address(address: Address) -> bytes:
    return _ADDRESS.pack(
        address.qpn, address.qkey, address.lid, address.sl, address.path_bits,
        address.gid is not None, address.gid_index, address.hop_limit, address.traffic_class,
        address.gid or b"", address.flow_label, _PKEY_INDEX.pack(address.pkey_index),
    )  # fmt: skip


@functools.lru_cache(maxsize=1024)
def _unpack_address(raw: bytes) -> Address:
    qpn, _, lid, sl, path_bits, has_grh, gid_index, _, traffic_class, gid, flow_label, index = (
        _ADDRESS.unpack(raw)
    )
    address = Address(lid, qpn, sl=sl, pkey_index=_PKEY_INDEX.unpack(index)[0], path_bits=path_bits)
    if not has_grh:
        return address
    return address._replace(
        gid=Gid(gid), gid_index=gid_index, traffic_class=traffic_class, flow_label=flow_label
    )


class _ReceiveBuffer:
    """Slots to receive into, each with room for a MAD of `room` bytes."""

    def __init__(self, slots: int, room: int) -> None:
        self._slots, self._room = slots, room
        self._slot = struct.Struct(f"{_ENTRY.format}{room}s")
        self._memory = ffi.new("char[]", slots * self._slot.size)

    def fill(self, calls: Any, fd: int, milliseconds: int) -> int:
        """Returns how many slots were filled, or -errno."""
        count: int = lib.ibpy_umad_receive_batch(
            calls, fd, self._memory, self._slots, self._room, milliseconds
        )
        return count

    def packets(self, count: int) -> list[Incoming]:
        filled = self._slot.iter_unpack(ffi.unpack(self._memory, count * self._slot.size))
        return [
            (mad[:length], _unpack_address(source), status != 0)
            for _, status, _, _, length, source, mad in filled
        ]

    def large_enough(self) -> _ReceiveBuffer:
        """After ENOSPC, a buffer for the message that did not fit."""
        return _ReceiveBuffer(1, _ENTRY.unpack_from(ffi.buffer(self._memory))[4])


class UmadTransport:
    """The kernel's umad device for one port."""

    has_rmpp = True

    def __init__(self, name: str) -> None:
        self.name = name
        self._device, _, self._number = name.rpartition(":")
        umad = _library()
        self._calls = ffi.new(
            "struct ibpy_umad *",
            {"umad_send": umad.umad_send, "umad_recv": umad.umad_recv, "umad_poll": umad.umad_poll},
        )
        self._kernel_rmpp: set[int] = set()
        self._buffer = _ReceiveBuffer(_BATCH, MAD_SIZE)
        self._fd = self._open()

    def _open(self) -> int:
        ffi.errno = 0
        fd: int = _library().umad_open_port(os.fsencode(self._device), int(self._number))
        if fd >= 0:
            return fd
        code, what = ffi.errno or -fd, f"cannot open the umad device of {self.name}"
        if code in (errno.EACCES, errno.EPERM):
            raise VerbsError(code, f"{what}: permission denied; run as root, or {UDEV_FIX}")
        raise NoDevice(code, f"{what}: {os.strerror(code)}; run `modprobe ib_umad`")

    def status(self, open_agent: AgentFactory) -> PortStatus:
        for port in _read_ports(self._device):
            if port.name == self.name:
                return port
        raise NoDevice(errno.ENODEV, f"port {self.name} is gone")

    def register(self, registration: Registration) -> int:
        mask = sum(1 << method for method in registration.methods)
        attributes = {
            "mgmt_class": registration.mgmt_class,
            "mgmt_class_version": registration.class_version,
            "method_mask": [mask % 2**64, mask >> 64],
            "oui": registration.oui,
            "rmpp_version": _rmpp.VERSION if registration.kernel_rmpp else 0,
        }
        handle = ffi.new("uint32_t *")
        attribute_struct = ffi.new("struct umad_reg_attr *", attributes)
        if code := abs(_library().umad_register2(self._fd, attribute_struct, handle)):
            hint = "; another program may serve one of its methods" if registration.methods else ""
            raise VerbsError(
                code,
                f"{self.name} refused an agent for class {registration.mgmt_class:#04x}: "
                f"{os.strerror(code)}{hint}",
            )
        if registration.kernel_rmpp:
            self._kernel_rmpp.add(handle[0])
        return int(handle[0])

    def unregister(self, handle: int) -> None:
        self._kernel_rmpp.discard(handle)
        _library().umad_unregister(self._fd, handle)

    def send(self, packets: Sequence[Outgoing]) -> list[tuple[bytes, OSError]]:
        batch = bytearray()
        for handle, message, to, response_time in packets:
            # The kernel's RMPP takes its number of resends from the retries of the message.
            segmented = handle in self._kernel_rmpp and _rmpp.is_active(message)
            batch += _ENTRY.pack(
                handle, 0, int(response_time * 1000), _rmpp.RESENDS if segmented else 0,
                len(message), _pack_address(to),
            )  # fmt: skip
            batch += message
            batch += _PADDING[-len(message) % 8]
        if lib.ibpy_umad_send_batch(self._calls, self._fd, ffi.from_buffer(batch), len(batch)):
            return self._refusals(packets, batch)
        return []

    def _refusals(
        self, packets: Sequence[Outgoing], batch: bytearray
    ) -> list[tuple[bytes, OSError]]:
        refusals: list[tuple[bytes, OSError]] = []
        at = 0
        for _, message, to, _ in packets:
            if code := _ENTRY.unpack_from(batch, at)[1]:
                why = f"{self.name} cannot send a MAD to {to}: {os.strerror(code)}"
                refusals.append((message, VerbsError(code, why)))
            at += _ENTRY.size + len(message) + -len(message) % 8
        return refusals

    def receive(self, timeout: float) -> list[Incoming]:
        buffer = self._buffer
        count = buffer.fill(self._calls, self._fd, int(timeout * 1000) + 1)
        if count == -errno.ENOSPC:  # a message that the kernel has reassembled
            buffer = buffer.large_enough()
            count = buffer.fill(self._calls, self._fd, 0)
        if count in (-errno.EINTR, -errno.EAGAIN):
            return []
        if count < 0:
            raise VerbsError(-count, f"{self.name} cannot receive MADs: {os.strerror(-count)}")
        return buffer.packets(count)

    def close(self) -> None:
        _library().umad_close_port(self._fd)
