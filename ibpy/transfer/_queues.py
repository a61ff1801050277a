"""The verbs beneath one connection: it posts the protocol's packets, and moves bulk data."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from ibpy._errors import Error, VerbsError
from ibpy.cm import Connection
from ibpy.transfer._frames import Hello
from ibpy.transfer._protocol import RING_SIZE, SLOT_SIZE, SLOTS, Packet
from ibpy.verbs import Access, Piece, ProtectionDomain, RemoteRegion, Transport
from ibpy.verbs._internal import Loan

CHUNK = 4 << 20
"""The most that is registered and posted at a time, which takes a millisecond or two."""
MAX_IN_FLIGHT = 4 * CHUNK
"""The most that has to drain after a timeout, and that a packet can be queued behind."""

_BOUNCE_BUFFERS, _BOUNCE_SIZE = 16, 4096
_PACKET_REQUESTS = 2  # a write and a send


def lend(pd: ProtectionDomain, view: memoryview, access: int) -> Loan | Error:
    """A buffer that cannot be registered fails its own call, and not the connection."""
    try:
        return Loan(pd, view[:], access)
    except Error as error:
        return error.with_traceback(None)


class Move:
    """Reads or writes a local buffer, from or to rows of a remote one.

    Attributes:
        busy: the device may still touch the buffer. `on_idle` is called when that ends.
        error: why it stopped short, unless it was halted.
    """

    __slots__ = (
        "batches", "bounce", "busy", "done", "error", "is_read", "local", "on_idle", "posted",
        "remote", "row_size", "rows", "size",
    )  # fmt: skip

    def __init__(
        self,
        local: memoryview,
        remote: RemoteRegion,
        rows: Sequence[int] | None,
        is_read: bool,
        on_idle: Callable[[], object],
    ) -> None:
        self.local, self.remote, self.is_read, self.on_idle = local, remote, is_read, on_idle
        self.size = size = len(local)
        self.rows = rows or (0,)
        self.row_size = size // len(self.rows)
        self.posted = self.done = self.batches = 0
        self.busy = size > 0
        self.bounce: tuple[Piece, memoryview] | None = None
        self.error: Error | None = None


class Queues:
    """Made in the connection's `setup`. Its owner's lock guards it.

    Attributes:
        ring: where the peer writes the bodies that do not fit a slot.
        moves: those that have more to post, which take turns.
    """

    def __init__(self, conn: Connection) -> None:
        self.qp, self._pd = conn.qp, conn.pd
        self.ring = conn.pd.alloc(RING_SIZE, Access.REMOTE_WRITE)
        self.moves: deque[Move] = deque()
        self._in_flight: deque[tuple[Move, int, Piece | Loan]] = deque()
        self._bytes_in_flight = 0
        self._max_batch = max(conn.qp.max_send_wr // 4, 1)
        self._flushes_writes = conn.device.transport is Transport.IWARP
        self._read_access = int(Access.LOCAL_WRITE)
        if conn.device._capabilities.reads_by_remote_write:
            self._read_access |= int(Access.REMOTE_WRITE)

        # Ours mirror the peer's slots and ring, so credit for those frees these too.
        self._out = conn.pd.alloc(RING_SIZE + SLOTS * SLOT_SIZE, Access(0))
        self._out_view = self._out.view
        self._packets_sent = 0

        # Copying a little is quicker than registering it. The last byte is where flushes land.
        bounce = conn.pd.alloc(_BOUNCE_BUFFERS * _BOUNCE_SIZE + 1)
        pieces = (bounce[n * _BOUNCE_SIZE :][:_BOUNCE_SIZE] for n in range(_BOUNCE_BUFFERS))
        self._bounces = [(piece, piece.view) for piece in pieces]
        self._flush_sink = bounce[-1:]

        self._slots = conn.pd.alloc(SLOTS * SLOT_SIZE)
        self.slots_view, self.ring_view = self._slots.view, self.ring.view
        for start in range(0, SLOTS * SLOT_SIZE, SLOT_SIZE):
            self.post_slot(start)

    def post_slot(self, start: int) -> None:
        self.qp.post_recv(self._slots[start : start + SLOT_SIZE], start)

    def has_room(self) -> bool:
        return self.qp.send_room >= _PACKET_REQUESTS

    def post_packet(self, packet: Packet, peer: Hello | None) -> None:
        header, body, place = packet
        qp, out = self.qp, self._out
        if place is None:
            header += body
        else:
            assert peer
            end = place + len(body)
            self._out_view[place:end] = body
            qp.post_write(out[place:end], peer.ring[place:end], signaled=False)
        if len(header) <= qp.max_inline_data:
            qp.post_send(header, signaled=False)
        else:
            start = RING_SIZE + self._packets_sent % SLOTS * SLOT_SIZE
            self._out_view[start : start + len(header)] = header
            qp.post_send(out[start : start + len(header)], signaled=False)
        self._packets_sent += 1

    def start(self, move: Move) -> None:
        if move.busy:
            self.moves.append(move)

    def halt(self, move: Move) -> None:
        """Posts no more of it. What is posted cannot be recalled, and has to drain."""
        if move in self.moves:
            self.moves.remove(move)
            if not move.batches:
                self._finish(move)

    def post_moves(self) -> None:
        moves = self.moves
        while moves and self._bytes_in_flight < MAX_IN_FLIGHT:
            move = moves[0]
            wanted = min(len(move.rows), self._max_batch)
            if self.qp.send_room < max(wanted + self._flushes_writes, _PACKET_REQUESTS):
                return
            self._post_batch(move)
            moves.popleft()
            if move.posted < move.size and not move.error:
                moves.append(move)
            elif not move.batches:
                self._finish(move)

    def batch_completed(self) -> None:
        """Only the last request of a batch is signaled, and nothing else is."""
        move, size, local = self._in_flight.popleft()
        if type(local) is Loan:
            local.close()
        self._bytes_in_flight -= size
        move.done += size
        move.batches -= 1
        if move.done == move.size or not (move.batches or move in self.moves):
            self._finish(move)

    def close(self) -> None:
        """Gives all memory back, once the queue pair has been destroyed."""
        for _, _, local in self._in_flight:
            if type(local) is Loan:
                local.close()
        for view in self.ring_view, self.slots_view, self._out_view:
            view.release()
        for each in self.moves, self._in_flight, self._bounces:
            each.clear()

    def _finish(self, move: Move) -> None:
        if bounce := move.bounce:
            if move.is_read and move.done == move.size:
                move.local[:] = bounce[1][: move.size]
            self._bounces.append(bounce)
        move.busy, move.bounce = False, None
        move.on_idle()

    def _post_batch(self, move: Move) -> None:
        start, row_size = move.posted, move.row_size
        if row_size > CHUNK:
            size = min(CHUNK, row_size - start % row_size)
        else:
            size = min(move.size - start, min(CHUNK // row_size, self._max_batch) * row_size)
        if size == move.size <= _BOUNCE_SIZE and self._bounces:
            piece, view = move.bounce = self._bounces.pop()
            if not move.is_read:
                view[:size] = move.local
            self._post_rows(move, piece, size)
            return
        try:
            access = self._read_access if move.is_read else 0
            loan = Loan(self._pd, move.local[start : start + size], access)
        except VerbsError as error:
            move.error = error.with_traceback(None)
        else:
            self._post_rows(move, loan, size)

    def _post_rows(self, move: Move, local: Piece | Loan, size: int) -> None:
        post = self.qp.post_read if move.is_read else self.qp.post_write
        remote, row_size = move.remote, move.row_size
        first, skip = divmod(move.posted, row_size)
        move.posted += size
        move.batches += 1
        self._in_flight.append((move, size, local))
        self._bytes_in_flight += size
        start = 0
        if size > row_size:
            last = first + size // row_size - 1
            for row in move.rows[first:last]:
                end, place = start + row_size, row * row_size
                post(local[start:end], remote[place : place + row_size], signaled=False)
                start = end
            first = last
        target = remote[move.rows[first] * row_size + skip :]
        # On iWARP a write completes before it has arrived. A read behind it tells when it has.
        flushes = self._flushes_writes and not move.is_read
        post(local[start:size], target, signaled=not flushes)
        if flushes:
            self.qp.post_read(self._flush_sink, target)
