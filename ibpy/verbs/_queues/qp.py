"""Queue pairs. Posting is the ring's; states, peers and groups are here."""

from __future__ import annotations

import errno
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Unpack

from ibpy._errors import (
    ClosedError,
    InvalidArgument,
    NotSupported,
    ProtectionError,
    StateError,
    VerbsError,
)
from ibpy._text import in_range, quoted
from ibpy.verbs import _ring
from ibpy.verbs._addressing import site
from ibpy.verbs._addressing.ah import AddressHandle
from ibpy.verbs._addressing.destinations import Destinations
from ibpy.verbs._addressing.resolver import PathRequest
from ibpy.verbs._addressing.routing import GRH_SIZE, path_back, path_request
from ibpy.verbs._devices.port import Port
from ibpy.verbs._endpoint import Endpoint, qp_type_of
from ibpy.verbs._enums import Access, EventType, Feature, Opcode, QPState, QPType, Status, Transport
from ibpy.verbs._failures import call, describe_failure, error_code, qp_observers
from ibpy.verbs._identifiers import Gid, GidLike, parse_pkey
from ibpy.verbs._memory.region import MemoryRegion
from ibpy.verbs._memory.window import MemoryWindow
from ibpy.verbs._path import Path
from ibpy.verbs._queues import qp_attributes, qp_connect
from ibpy.verbs._queues.batches import receive_batch, send_batch
from ibpy.verbs._queues.cq import CompletionQueue
from ibpy.verbs._queues.qp_attributes import Changes, QPAttributes
from ibpy.verbs._queues.qp_shape import (
    Shape,
    describe_receives,
    make_qp,
    postable_opcodes,
    why_not_postable,
)
from ibpy.verbs._queues.srq import SharedReceiveQueue
from ibpy.verbs._queues.transitions import transition_error
from ibpy.verbs._remote import RemoteRegion
from ibpy.verbs._resource import Resource, expect
from ibpy.verbs._ring import Completion, Destination, Piece
from ibpy.verbs._shim import ffi

if TYPE_CHECKING:
    from ibpy.verbs._memory.buffers import Buffer, Local
    from ibpy.verbs._memory.pd import ProtectionDomain


# In SQD a send waits; in SQE and ERR it is flushed, which tells the caller more than a refusal.
_TAKES_SENDS = {QPState.RTS, QPState.SQD, QPState.SQE, QPState.ERR}
_DRAIN_PATIENCE, _DRAIN_INTERVAL = 0.25, 0.0005


@_ring.own_hot_methods
class QueuePair(Resource, _ring.QueuePair):
    """A send queue and a receive queue. `ProtectionDomain.create_qp` makes one.

    Every post raises, with nothing posted, QueueFull, ProtectionError, ClosedError, StateError,
    NotSupported or InvalidArgument. A request holds its memory until its completion is polled.
    """

    pd: ProtectionDomain
    type: QPType
    qp_num: int
    send_cq: CompletionQueue
    recv_cq: CompletionQueue
    srq: SharedReceiveQueue | None
    max_send_wr: int
    max_recv_wr: int
    max_send_sge: int
    max_recv_sge: int
    max_inline_data: int
    path: Path | None
    """The path that it is connected along."""

    def __init__(
        self,
        pd: ProtectionDomain,
        type: QPType,
        send_cq: CompletionQueue,
        recv_cq: CompletionQueue,
        srq: SharedReceiveQueue | None,
        shape: Shape,
        pkey: int | str | None,
        qkey: int,
        gid_index: int | None,
    ) -> None:
        device = pd.device
        self.pd, self.type, self.path = pd, qp_type_of(type), None
        self.send_cq, self.recv_cq, self.srq = send_cq, recv_cq, srq
        self._check_relatives()
        self._port, self._library = device.port, device._library
        self._pkey = site.pkey(self._port) if pkey is None else parse_pkey(pkey)
        self._qkey = in_range("qkey", qkey, 0, 2**32 - 1)
        self._gid_index = (
            None if gid_index is None else self._port.select_gid(index=gid_index).index
        )
        self._psn = _random_psn()
        self._last_state = QPState.RESET  # for a device that cannot be asked
        self._lock = threading.RLock()
        self._groups: set[tuple[Gid, int]] = set()
        self._destinations = Destinations()
        with self._creating(device, pd, send_cq, recv_cq, *filter(None, [srq])):
            native = make_qp(self, shape)
            self.qp_num = native.qp_num
            self._adopt(f"{self.type} QP {self.qp_num:#x} on {device}", pd)
            datagrams = self.type == QPType.UD
            self._make_queues(
                send_cq, recv_cq, srq, self.max_send_wr, self.max_recv_wr, self.max_send_sge,
                device.limits.max_sge_rd or self.max_send_sge, self.max_recv_sge,
                self.max_inline_data, postable_opcodes(device, self.type), datagrams,
                device._capabilities.reads_by_remote_write,
            )  # fmt: skip
            describe_receives(self, device, datagrams=datagrams, messages=not datagrams)
            qp_connect.bring_up(self)

    @property
    def state(self) -> QPState:
        """Its state now. A failed request moves it to ERR, or SQE, by itself."""
        try:
            return QPState(self._query(qp_attributes.STATE).qp_state)
        except NotSupported:  # mana cannot be asked, but a failure leaves a completion or an event
            with self._hold():
                self._rescue_completions()
            self.pd.device._read_events()
            return self._last_state

    @property
    def endpoint(self) -> Endpoint:
        """What a peer needs to connect or send to it."""
        self._require_open()
        info, path = self._port.query(), self.path
        return Endpoint(
            gid=path.sgid
            if path and path.sgid
            else self._port.select_gid(index=self._gid_index).gid,
            lid=info.lid,
            qp_num=self.qp_num,
            psn=self._psn,
            mtu=path.mtu if path and self.type != QPType.UD else info.active_mtu,
            pkey=path.pkey if path else self._partition(),
            qkey=self._qkey,
            qp_type=self.type,
            max_rd_atomic=qp_connect.reads_served(self.pd.device),
        )

    def connect(
        self,
        endpoint: Endpoint,
        *,
        path: Path | None = None,
        sl: int | None = None,
        mtu: int | None = None,
        gid_index: int | None = None,
        traffic_class: int | None = None,
        ack_timeout: int | None = None,
        retry_count: int = 6,
        rnr_retry: int = 7,
        min_rnr_timer: int = 12,
        max_rd_atomic: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Makes it ready to talk to `endpoint`. On UD this only sets where sends go by default.

        What is not given is chosen: the path by the SA on InfiniBand and by rdma_cm's route on
        RoCE, the smaller MTU, and `ack_timeout` (4.096 µs * 2 ** n) from the path. `rnr_retry=7`
        waits for ever for the peer to post a receive; rxe reads `retry_count=7` the same way.
        `path` and `query` show the result.

        Without `path` it may wait for up to `timeout` seconds, by default 5 for the SA and 0.6
        for a route. If no answer comes it takes SL 0.

        Raises:
            StateError: the port is not active, or lacks the GID or P_Key, or the QP is connected.
            TransitionError: the device refused.
            NotSupported: on iWARP, which needs `ibpy.cm`.
        """
        with self._hold(), self._lock:
            if self.type != QPType.UD:
                qp_connect.require_unconnected(self)
            retries = qp_connect.Retries(
                ack_timeout, retry_count, rnr_retry, min_rnr_timer, max_rd_atomic
            )
            usual_gid_index = self._gid_index
            try:
                if gid_index is not None:
                    self._gid_index = self._port.select_gid(index=gid_index).index
                path = self._path_to(
                    endpoint,
                    path=path,
                    sl=sl,
                    mtu=mtu,
                    traffic_class=traffic_class,
                    timeout=timeout,
                )
                self._connect_along(path, endpoint, retries)
            except BaseException:
                self._gid_index = usual_gid_index
                raise

    def modify(self, state: QPState | None = None, **changes: Unpack[Changes]) -> None:
        """Changes state and attributes, as `ibv_modify_qp` does, with the mask worked out.

        Moving to ERR flushes what is posted. Moving to RESET drops it without completions.

        Raises:
            TransitionError: naming the missing or surplus attributes, or the likely cause.
        """
        with self._hold(), self._lock:
            port = Port(self.pd.device, changes.get("port_num", self._port.number))
            self._modify_raw(*qp_attributes.encode(port, state, changes, self._gid_index))
            self._port = port
            self.path = changes.get("path", self.path)
            self._qkey = changes.get("qkey", self._qkey)
            self._psn = changes.get("sq_psn", self._psn)

    def query(self) -> QPAttributes:
        """Its attributes, as the device has them. mana raises NotSupported."""
        return qp_attributes.decode(self._query())

    def reset(self) -> None:
        """Makes it as new, with the same number but a new endpoint. Posted requests are dropped."""
        with self._hold(), self._lock:
            self.modify(QPState.RESET)
            self._psn = _random_psn()
            qp_connect.bring_up(self)

    def batch(
        self,
        pieces: Iterable[Local | bytes],
        *,
        wr_ids: Iterable[int] | None = None,
        opcode: Opcode = Opcode.SEND,
        remotes: Iterable[RemoteRegion] | None = None,
        signal_every: int = 1,
        inline: bool = False,
        to: Destination | Endpoint | None = None,
    ) -> _ring.Batch:
        """Builds one send for each piece, or one write or read for each piece and remote.

        `wr_ids` default to 0, 1, 2 and so on. The last request is signaled whatever
        `signal_every` says.
        """
        return send_batch(self, pieces, wr_ids, opcode, remotes, signal_every, inline, to)

    def recv_batch(
        self, pieces: Iterable[Local], *, wr_ids: Iterable[int] | None = None
    ) -> _ring.Batch:
        """Builds one receive for each piece. `wr_ids` default to 0, 1, 2 and so on."""
        self._require_own_receives()
        return receive_batch(self, self.max_recv_wr, pieces, wr_ids)

    def post_bind(
        self,
        window: MemoryWindow,
        piece: Piece | MemoryRegion,
        access: Access,
        wr_id: int = 0,
        *,
        signaled: bool = True,
    ) -> RemoteRegion:
        """Opens `window` onto `piece`, and returns what the peer may aim at once this completes.

        A type 2 window serves this QP's peer only, and must be invalidated before it is rebound.
        """
        expect("window", window, MemoryWindow)
        return window._bind(self, piece, access, wr_id, signaled)

    def post_invalidate(
        self, window: MemoryWindow, wr_id: int = 0, *, signaled: bool = True
    ) -> None:
        """Revokes the key of a type 2 window."""
        expect("window", window, MemoryWindow)
        window._invalidate(self, wr_id, signaled)

    def attach(self, group: GidLike, mlid: int = 0) -> None:
        """Makes a UD QP receive a multicast group. The fabric must also be told, by a join."""
        self.pd.device.require(Feature.MULTICAST)
        gid = Gid(group)
        if self.type != QPType.UD or not gid.is_multicast:
            raise InvalidArgument(f"only a UD QP and a multicast GID attach, not {self} and {gid}")
        with self._hold(), self._lock:
            if (gid, mlid) not in self._groups:
                self._multicast("ibv_attach_mcast", gid, in_range("mlid", mlid, 0, 0xFFFF))
                self._groups.add((gid, mlid))

    def detach(self, group: GidLike, mlid: int = 0) -> None:
        """Undoes `attach`. Closing the QP does so too."""
        gid = Gid(group)
        with self._hold(), self._lock:
            if (gid, mlid) not in self._groups:
                raise InvalidArgument(f"{self} is not attached to {gid} with mlid {mlid:#x}")
            self._multicast("ibv_detach_mcast", gid, mlid)
            self._groups.remove((gid, mlid))

    def destination(
        self, to: Endpoint | None = None, *, timeout: float | None = None
    ) -> Destination:
        """Where a UD send with that `to` goes. The newest 1,024 are kept, to save the look-up.

        It may wait for the SA or for a route, as `connect` does. A post to an endpoint that was not
        looked up waits for the SA for at most 0.25 s, and never for a route: it takes SL 0, and
        later posts take the path that is found meanwhile.
        """
        if to is None:
            return self._destination_for_post(to)
        self._check_destination(to)
        if known := self._destinations.current(to, posting=False):
            return known
        with self._hold():
            return self._destinations.resolve(self, to, timeout)

    def sender_of(self, received: Completion, piece: Piece | MemoryRegion) -> Destination:
        """Where to answer a datagram that arrived in `piece`. Keep it for further answers.

        Raises:
            NotSupported: on EFA, and on mlx4's CQs with timestamps, which do not name the sender.
        """
        expect("received", received, Completion)
        if self.type != QPType.UD or not (received.is_recv and received.ok):
            raise InvalidArgument(f"only a successful UD receive has a sender, not {received!r}")
        grh = bytes(piece[:GRH_SIZE].view)
        path = path_back(self._port, received, grh, self.endpoint.pkey)
        return AddressHandle(self.pd, path).to(received.src_qp, self._qkey)

    def _check_relatives(self) -> None:
        for name, cq in (("send_cq", self.send_cq), ("recv_cq", self.recv_cq)):
            expect(name, cq, CompletionQueue)
            if cq.device is not self.pd.device:
                raise InvalidArgument(f"{cq} and {self.pd} must come from one call of ibpy.open")
        if self.srq is not None:
            expect("srq", self.srq, SharedReceiveQueue)
            if self.srq.pd is not self.pd:
                raise ProtectionError(f"{self.srq} is in {self.srq.pd}, not in {self.pd}")
            if self.type == QPType.UC:
                raise InvalidArgument("a UC QP cannot use an SRQ; leave srq out, or use RC or UD")

    def _partition(self) -> int:
        """The P_Key that it has now. Only a connected type takes another when it connects."""
        if self.type == QPType.UD:
            return self._port._pkey_at(self._query(qp_attributes.PKEY_INDEX).pkey_index)
        return self._pkey or self._port._pkey_at(0)

    def _query(self, *mask: int) -> Any:
        with self._hold():
            return qp_attributes.query(self._library, self._native, self, *mask)

    def _modify_raw(self, attributes: Any, mask: int) -> None:
        """`ibv_modify_qp`, and what the ring must know of it."""
        resetting = mask & qp_attributes.STATE and attributes.qp_state == QPState.RESET
        with self._hold(), self._lock:
            if resetting:
                self._allow(False, False, False, 0)
                self._stop_receiving()
            if result := self._library.ibv_modify_qp(self._native, attributes, mask):
                raise transition_error(self, attributes, mask, error_code(result))
            if resetting:
                self._rescue_completions()
                self._discard_requests()
                self._last_state = QPState.RESET
                self._destinations.clear()
                self.path = None
                for window in self._living_children():  # its bind may have been dropped
                    window.close()
            elif mask & qp_attributes.STATE:
                self._note_state(QPState(attributes.qp_state))
                if attributes.qp_state == QPState.ERR:
                    self._report_failure(Status.WR_FLUSH_ERR, "it was moved to ERR")

    def _connected(self, path: Path) -> None:
        """A connection manager has connected it."""
        with self._hold(), self._lock:
            self.path = path
            self._note_state(QPState.RTS)  # older siw drivers do not report their state

    def _note_state(self, state: QPState) -> int:
        """Tells the ring what can be posted, and returns the longest message."""
        longest, self._last_state = 0, state
        if state in _TAKES_SENDS:
            info = self._port.query()
            longest = info.active_mtu if self.type == QPType.UD else info.max_message or 2**31
        self._allow(state in _TAKES_SENDS, state != QPState.RESET, state == QPState.ERR, longest)
        return longest

    def _stop_receiving(self) -> None:
        """Some devices purge a QP's completions as it ends, and with them an SRQ's receives."""
        if self.srq is not None:
            failed = self._library.ibv_modify_qp(self._native, *qp_attributes.to_error())
            if not (failed or self.srq.closed):
                self._await_last_receive()
            self.pd.device._events.drained.discard(self._key)
        self._rescue_completions()

    def _await_last_receive(self) -> None:
        """Until LAST_WQE_REACHED, the device may hold a receive that it took from the SRQ."""
        device = self.pd.device
        patience = _DRAIN_PATIENCE if device._capabilities.announces_last_wqe else 0
        deadline = time.monotonic() + patience
        while True:
            late = time.monotonic() >= deadline
            device._read_events()
            if (drained := self._key in device._events.drained) or late or device.closed:
                device._capabilities.announces_last_wqe = drained
                return
            time.sleep(_DRAIN_INTERVAL)

    def _multicast(self, verb: str, group: Gid, mlid: int) -> None:
        gid = ffi.new("union ibv_gid *", {"raw": bytes(group)})
        call(self._library, verb, f"{self} and group {group}", self._native, gid, mlid)

    def _check_peer(self, peer: Endpoint) -> None:
        expect("the peer", peer, Endpoint)
        if peer.qp_type != self.type:
            raise InvalidArgument(f"{self} cannot talk to {peer}; both must be of one type")

    def _check_destination(self, to: Endpoint | None) -> None:
        if self.type != QPType.UD:
            raise InvalidArgument(f"{self} sends only to its peer; to= is for UD")
        if to is not None and not isinstance(to, Endpoint):
            raise TypeError(f"to must be an Endpoint or ah.to(qp_num, qkey), not {quoted(to)}")

    def _path_request(self, peer: Endpoint) -> PathRequest:
        self._check_peer(peer)
        return path_request(self._port, peer, self._pkey, self._gid_index)

    def _path_to(self, peer: Endpoint, **choices: Any) -> Path:
        self._check_peer(peer)
        port, gid_index = self._port, self._gid_index
        return qp_connect.choose_path(port, peer, pkey=self._pkey, gid_index=gid_index, **choices)

    def _connect_along(self, path: Path, peer: Endpoint, retries: qp_connect.Retries) -> None:
        if self.type == QPType.UD:
            self._destinations.default, self.path = self._destination_along(path, peer), path
            return
        to_rtr, to_rts = qp_connect.steps(self._port, self._psn, peer, path, retries)
        self.modify(QPState.RTR, **to_rtr)
        self.modify(QPState.RTS, **to_rts)

    def _destination_along(self, path: Path, peer: Endpoint) -> Destination:
        qp_connect.require_one_partition(self, path, peer)
        return AddressHandle(self.pd, path, self._gid_index).to(peer.qp_num, peer.qkey)

    def _report_failure(self, code: Status | EventType, description: str) -> None:
        if self._last_state != QPState.RESET:
            self._last_state = QPState.ERR
        if observer := qp_observers.get((self.pd.device._key, self.qp_num)):
            observer.qp_failed(code, description)

    def _require_own_receives(self) -> None:
        if self.srq is not None:
            raise InvalidArgument(f"{self} receives through {self.srq}; post receives there")

    # The ring calls the following when a post or a poll leaves its fast path.

    def _destination_for_post(self, to: Endpoint | None) -> Destination:
        self._check_destination(to)
        if to is None:
            if not self._destinations.default:
                raise InvalidArgument(f"a send on {self} needs to=, or a connect() before it")
            return self._destinations.default
        if known := self._destinations.current(to, posting=True):
            return known
        with self._hold():
            return self._destinations.resolve_for_post(self, to)

    def _request_failed(self, opcode: Opcode, status: Status) -> None:
        self._report_failure(status, describe_failure(opcode, status))

    def _require_can_send(self, length: int) -> None:
        with self._hold(), self._lock:
            longest = self._note_state(state := self.state)
        if state not in _TAKES_SENDS:
            iwarp = self.pd.device.transport == Transport.IWARP
            fix = "connect it with ibpy.cm" if iwarp else "connect it first"
            fix = "call reset()" if self.type == QPType.UD else fix
            raise StateError(errno.ENOTCONN, f"{self} cannot send in state {state}; {fix}")
        if length > longest:
            limit = "the port's MTU" if self.type == QPType.UD else "the port's longest message"
            raise InvalidArgument(f"{self} cannot send {length} bytes: {limit} is {longest}")

    def _require_can_receive(self, _count: int) -> None:
        self._require_own_receives()
        with self._hold(), self._lock:
            self._note_state(state := self.state)
        if state == QPState.RESET:
            raise StateError(errno.EINVAL, f"{self} cannot receive in state RESET; call reset()")

    def _flush(self, _count: int) -> None:
        """Completes a post to a failed QP: rxe sits on such a receive, and siw on anything."""
        with suppress(ClosedError), self._hold(), self._lock:
            if self.pd.device.transport == Transport.IWARP:
                self._flush_refused(_count)
            elif (state := self.state) == QPState.ERR:
                self._modify_raw(*qp_attributes.to_error())
            else:
                self._note_state(state)

    def _flush_refused(self, _count: int) -> None:
        """Completes what the device will not. mana and EFA refuse a post to a failed QP."""
        with suppress(ClosedError), self._hold(), self._lock:
            self._flush_in_software()
            for cq in self.send_cq, self.recv_cq:
                cq.channel._deliver(cq)  # in place of the event that the device would raise

    def _refuse_opcode(self, opcode: int) -> None:
        raise why_not_postable(self, opcode)

    def _stage(self, buffer: Buffer) -> _ring.Region:
        return self.pd._bounce.copy(self.pd, buffer)

    def _free(self) -> None:
        while self._groups:
            with suppress(VerbsError):  # if it matters, destroying fails too
                self._multicast("ibv_detach_mcast", *self._groups.pop())
        if self._native is not None:
            self._stop_receiving()
        self._destroy_native(self._library, "ibv_destroy_qp")
        self._rescue_completions()
        self._free_queues()
        self._destinations.clear()


def _random_psn() -> int:
    """Keeps late packets of an earlier connection from passing as new ones."""
    return int.from_bytes(os.urandom(3))
