"""The client of the subnet administrator."""

from __future__ import annotations

import errno
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar, Unpack

from ibpy import mad, verbs
from ibpy._errors import ClosedError, Error, InvalidArgument, NoDevice, VerbsError
from ibpy._runtime import Outcome, checkpoint, on_fork
from ibpy._runtime.futures import Sink, Steps, drive, wait, wait_async
from ibpy._text import in_range, quoted
from ibpy.mad import MadPort, Method
from ibpy.mad._internal import checked_timeout, find
from ibpy.sa import _messages
from ibpy.sa._batch import Wanted, look_up_all
from ibpy.sa._destination import Destination, DestinationLike, parse_destination
from ibpy.sa._groups import Group, Join, JoinState
from ibpy.sa._layout import Record
from ibpy.sa._path_query import PathOptions, PathQuery
from ibpy.sa._paths import PathLookup
from ibpy.sa._records import SL2VLRecord
from ibpy.sa._routes import Routes
from ibpy.sa._scheduler import DEFAULT_CAP
from ibpy.sa._subnet import Subnet
from ibpy.verbs import Path
from ibpy.verbs._internal import GidLike, Key, PathCache

T = TypeVar("T")
R = TypeVar("R", bound=Record)

_log = logging.getLogger("ibpy.sa")


class SAClient:
    """Asks a port's subnet administrator for paths, groups and other records. Thread safe.

    A method blocks, its `_async` twin is for asyncio, and `submit_` returns a future at once.
    A future's callbacks run on the thread that receives MADs, and must not block.

    Args:
        device: a name such as "mlx5_0:1", an open device or port, or a `MadPort`.
            None means $IBPY_DEVICE, else the first active InfiniBand port.
        timeout: seconds for a query, retries included, unless it is given its own.
        cache_time: seconds for which a path is reused. 0 turns the cache off.
        max_in_flight: the most queries on the wire. The clients of a port share the lowest.

    Raises:
        NoDevice: there is no such port.
        VerbsError: an InfiniBand port offers neither its umad device nor rdma_cm.
    """

    def __init__(
        self,
        device: str | verbs.Device | verbs.Port | MadPort | None = None,
        *,
        timeout: float = 10.0,
        cache_time: float = 60.0,
        max_in_flight: int = DEFAULT_CAP,
    ) -> None:
        if not cache_time >= 0:
            raise InvalidArgument(f"cache_time must be 0 or more, not {quoted(cache_time)}")
        self._max_in_flight = in_range("max_in_flight", max_in_flight, 1, 256)
        self.closed = False
        self._timeout = checked_timeout(timeout)
        self._cache = PathCache(cache_time)
        self._callbacks: list[Callable[[], object]] = []
        self._lock = threading.RLock()
        self._source = self._open(device)
        on_fork(self._after_fork)
        if isinstance(self._source, Subnet):
            # Held from missing the cache to asking, so that an answer cannot slip in between.
            self._lock = self._source.session.lock

    @property
    def has_sa(self) -> bool:
        """False on RoCE, or without access to umad. Then only paths can be had, from rdma_cm."""
        return isinstance(self._source, Subnet)

    # Paths

    def path(
        self, dest: DestinationLike, *, timeout: float | None = None, **options: Unpack[PathOptions]
    ) -> Path:
        """The path to a GID, GUID, LID or node name, or on RoCE to an IP address or host.

        Args:
            service_id, qos_class, traffic_class: what the fabric's QoS policy chooses the SL by.
            pkey: the partition; by default the port's first.
            sgid: where the path starts; by default at this port.
            sl: insists on an SL, which the policy may refuse.
            mtu, rate_gbps, packet_lifetime: a value, a comparison such as ">=2048", or "best".

        Raises:
            NoPath: the destination is unknown, or no path to it meets the query.
            Timeout: the SA did not answer or stayed busy; at once if the port knows no SM.
            StateError: the port is not active.
        """
        if path := self._cache.get((dest, *options, *options.values())):
            return path
        self._require_other_thread()
        outcome: Outcome[Path] = Outcome()
        return self._start_path(self._deadline(timeout), dest, options, outcome) or outcome.wait()

    async def path_async(
        self, dest: DestinationLike, *, timeout: float | None = None, **options: Unpack[PathOptions]
    ) -> Path:
        """`path` for asyncio."""
        outcome: Outcome[Path] = Outcome()
        path = self._cached_path(dest, options)
        path = path or self._start_path(self._deadline(timeout), dest, options, outcome)
        if path or outcome.done():
            await checkpoint()
        return path or await outcome.wait_async()

    def submit_path(
        self, dest: DestinationLike, *, timeout: float | None = None, **options: Unpack[PathOptions]
    ) -> Future[Path]:
        """`path` without waiting."""
        future: Future[Path] = Future()
        if path := self._start_path(self._deadline(timeout), dest, options, future):
            future.set_result(path)
        return future

    def paths(
        self, wanted: Iterable[Wanted], *, timeout: float | None = None
    ) -> list[Path | Error]:
        """Looks up many paths at once, in less time for each. `timeout` is for them all.

        An item is a destination, or a pair of one and a dict of `path`'s options.
        Its place in the result holds its path, or the error that `path` would have raised.
        """
        return self._wait(partial(self._submit_paths, wanted, timeout))

    async def paths_async(
        self, wanted: Iterable[Wanted], *, timeout: float | None = None
    ) -> list[Path | Error]:
        """`paths` for asyncio."""
        return await wait_async(self._submit_paths(wanted, timeout))

    def vl(self, path: Path, *, timeout: float | None = None) -> int | None:
        """The virtual lane on which a path leaves its port. None without an SA."""
        if isinstance(self._source, Routes):
            return None
        lid = path.slid or self._source.session.status.lid
        return self.get(SL2VLRecord, lid=lid, timeout=timeout).vls[path.sl]

    def invalidate(self, dest: DestinationLike | None = None) -> None:
        """Forgets the cached paths to one destination, or all of them."""
        is_gone = None if dest is None else partial(_leads_to, parse_destination(dest))
        with self._lock:
            self._cache = self._cache.without(is_gone)

    def on_change(self, callback: Callable[[], object]) -> None:
        """Calls `callback()` whenever the port, its SM or a joined group has changed.

        The cache is empty by then. The callback runs on a thread of ours, and must not block.
        """
        self._callbacks.append(callback)

    # Multicast

    def join(
        self,
        mgid: GidLike,
        *,
        pkey: int | str | None = None,
        state: JoinState = JoinState.FULL,
        like: Group | None = None,
        timeout: float | None = None,
    ) -> Group:
        """Makes the port a member of a group, and keeps it one until `leave` or `close`.

        With `like`, a group that does not exist is created with that one's Q_Key, MTU, rate and SL.
        `pkey` defaults to that of `like`, then to the one in an IPoIB MGID, then to the port's
        first. Joining again only refreshes the answer.

        Raises:
            SAError: the SA refused; the message names the group and the status.
        """
        return self._wait(
            partial(self.submit_join, mgid, pkey=pkey, state=state, like=like, timeout=timeout)
        )

    async def join_async(
        self,
        mgid: GidLike,
        *,
        pkey: int | str | None = None,
        state: JoinState = JoinState.FULL,
        like: Group | None = None,
        timeout: float | None = None,
    ) -> Group:
        """`join` for asyncio."""
        return await wait_async(
            self.submit_join(mgid, pkey=pkey, state=state, like=like, timeout=timeout)
        )

    def submit_join(
        self,
        mgid: GidLike,
        *,
        pkey: int | str | None = None,
        state: JoinState = JoinState.FULL,
        like: Group | None = None,
        timeout: float | None = None,
    ) -> Future[Group]:
        """`join` without waiting."""
        join, deadline = Join.parse(mgid, state, pkey, like), self._deadline(timeout)
        return self._subnet("joining a group").memberships.join(join, deadline, self)

    def leave(self, group: Group, *, notify: bool = True, timeout: float | None = None) -> None:
        """Ends this client's membership, and the port's if no other client in the process has one.

        The SA cannot tell us from the kernel, so for a group that a kernel interface may also
        use, pass `notify=False`: the port then stays a member.
        """
        self._wait(partial(self.submit_leave, group, notify=notify, timeout=timeout))

    async def leave_async(
        self, group: Group, *, notify: bool = True, timeout: float | None = None
    ) -> None:
        """`leave` for asyncio."""
        await wait_async(self.submit_leave(group, notify=notify, timeout=timeout))

    def submit_leave(
        self, group: Group, *, notify: bool = True, timeout: float | None = None
    ) -> Future[None]:
        """`leave` without waiting."""
        if not isinstance(group, Group):
            raise InvalidArgument(f"leave takes the Group that join returned, not {quoted(group)}")
        deadline = self._deadline(timeout)
        return self._subnet("leaving a group").memberships.leave(group, notify, deadline, self)

    # Any record

    def get(self, record: type[R], /, *, timeout: float | None = None, **fields: object) -> R:
        """The one record with these field values: `get(NodeRecord, lid=14)`.

        Raises:
            SAError: there is none, or there are several.
        """
        found: R = self._wait(partial(self._submit, Method.GET, record, fields, timeout))
        return found

    async def get_async(
        self, record: type[R], /, *, timeout: float | None = None, **fields: object
    ) -> R:
        """`get` for asyncio."""
        found: R = await wait_async(self._submit(Method.GET, record, fields, timeout))
        return found

    def table(
        self, record: type[R], /, *, timeout: float | None = None, **fields: object
    ) -> list[R]:
        """All the records with these field values.

        Raises:
            TruncatedTable: the reply came without RMPP, as on ibsim, and may have been cut.
        """
        found: list[R] = self._wait(
            partial(self._submit, Method.GET_TABLE, record, fields, timeout)
        )
        return found

    async def table_async(
        self, record: type[R], /, *, timeout: float | None = None, **fields: object
    ) -> list[R]:
        """`table` for asyncio."""
        found: list[R] = await wait_async(self._submit(Method.GET_TABLE, record, fields, timeout))
        return found

    def close(self) -> None:
        """Pending queries fail with `ClosedError`. Groups are no longer renewed, but not left."""
        if isinstance(self._source, Subnet) and self._source.session.driver.inherited:
            self.closed = True  # In a forked child the lock may be held for ever.
            return
        with self._lock:
            if self.closed:
                return
            self.closed = True
            self._cache = PathCache(0)
        if isinstance(self._source, Subnet):
            self._source.exit(self)
        else:
            self._source.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<SAClient {self._source.name}{', closed' if self.closed else ''}>"

    def _open(self, device: str | verbs.Device | verbs.Port | MadPort | None) -> Subnet | Routes:
        if isinstance(device, MadPort):
            return Subnet.enter(device, self)
        try:
            status = find(device)
            if not status.is_infiniband:
                raise NoDevice(errno.ENODEV, f"{status.name} is not an InfiniBand port")
        except VerbsError as error:
            return Routes(device, error)
        try:
            with mad.open(status.name) as port:
                return Subnet.enter(port, self)
        except VerbsError as error:
            try:
                return Routes(device or status.name, error)
            except VerbsError:
                raise error from None

    def _deadline(self, timeout: float | None) -> float:
        if self.closed:
            raise self._closed_error()
        if isinstance(self._source, Subnet):
            self._source.session.driver.require_usable()  # in a forked child, before any lock
        return monotonic() + (self._timeout if timeout is None else checked_timeout(timeout))

    def _has_failed(self) -> bool:
        return isinstance(self._source, Subnet) and self._source.session.closed

    def _closed_error(self) -> ClosedError:
        return ClosedError(f"the SA client of {self._source.name} is closed")

    def _subnet(self, what: str) -> Subnet:
        if isinstance(self._source, Routes):
            raise self._source.needs_sa(what)
        return self._source

    def _require_other_thread(self) -> None:
        if isinstance(self._source, Subnet):
            self._source.session.require_other_thread()

    def _wait(self, submit: Callable[[], Future[T]]) -> T:
        self._require_other_thread()
        return wait(submit())

    def _cached_path(self, dest: DestinationLike, options: Mapping[str, Any]) -> Path | None:
        return self._cache.get((dest, *options, *options.values()))

    def _start_path(
        self, deadline: float, dest: DestinationLike, options: Mapping[str, Any], sink: Sink
    ) -> Path | None:
        """Returns the path if it is cached. Otherwise `sink` gets the outcome."""
        query, key = PathQuery.parse(dest, options), (dest, *options, *options.values())
        with self._lock:
            if path := self._cache.get(key):
                return path
            if self.closed:
                raise self._closed_error()
            if isinstance(self._source, Routes):
                self._source.start(query, deadline, partial(self._cache.put, key), sink)
            else:
                session = self._source.session
                PathLookup(session, query, deadline, self, self._cache, key).start(sink)
        return None

    def _submit_paths(
        self, wanted: Iterable[Wanted], timeout: float | None
    ) -> Future[list[Path | Error]]:
        return look_up_all(wanted, self._start_path, self._max_in_flight, self._deadline(timeout))

    def _submit(
        self, method: Method, record: type[Record], fields: dict[str, object], timeout: float | None
    ) -> Future[Any]:
        message, deadline = _messages.request(method, record, fields), self._deadline(timeout)
        what = f"a {record.__name__} query"
        session = self._subnet(what).session

        def decode(reply: bytes, by_rmpp: bool) -> object:
            if method == Method.GET_TABLE:
                return _messages.table(reply, by_rmpp, record, what)
            return _messages.one(reply, record, what)

        def steps() -> Steps[object]:
            yield from session.ready(deadline)
            return (yield session.submit(message, decode, deadline, self))

        return drive(steps())

    def _after_fork(self) -> None:
        """So that a cached path is refused like any other."""
        self._cache = PathCache(0)

    def _run_callbacks(self) -> None:
        for callback in self._callbacks.copy():
            try:
                callback()
            except BaseException:  # such as pytest.fail's; the others must still run
                _log.exception("an on_change callback failed")


def _leads_to(destination: Destination, key: Key, path: Path) -> bool:
    if parse_destination(key[0]) == destination:
        return True
    if destination.gid:
        return destination.gid == path.dgid
    return destination.guid == path.dgid.guid if destination.guid else destination.lid == path.dlid
