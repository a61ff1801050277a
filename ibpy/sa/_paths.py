"""Finds paths by asking the SA: from any spelling of a destination to one PathRecord query."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from ibpy._runtime.futures import Sink, Steps, drive_into
from ibpy._text import quoted
from ibpy.mad import Method, PortStatus
from ibpy.sa import _messages
from ibpy.sa._errors import INVALID_GID, NO_RECORDS, NoPath, SAError, TruncatedTable
from ibpy.sa._path_query import PathQuery, decode_path
from ibpy.sa._records import NodeRecord
from ibpy.sa._scheduler import Waiter
from ibpy.sa._session import Session, is_usable, pkey_index
from ibpy.verbs import Gid, Path
from ibpy.verbs._internal import FULL_MEMBER, Key, PathCache, format_guid

_CHANNEL_ADAPTER = 1
_CUT_HINT = "; it cannot list them all, so give a description in full"
_IP_HINT = "; on InfiniBand give a GID, not an IP address"


def partition(status: PortStatus, wanted: int | None) -> int | None:
    """The port's own P_Key for a partition, by default its first. None if it is no member."""
    if wanted is None:
        for pkey in status.pkeys:
            if pkey & ~FULL_MEMBER:
                return pkey
        return None
    index = pkey_index(status, wanted)
    return None if index is None else status.pkeys[index]


def not_a_member(status: PortStatus, wanted: int | None) -> str:
    table = ", ".join(f"{pkey:#06x}" for pkey in status.pkeys if pkey & ~FULL_MEMBER)
    which = "any partition" if wanted is None else f"partition {wanted:#06x}"
    return f"port {status.name} is not in {which}; its P_Keys are {table or 'none'}"


@dataclass(eq=False, slots=True)
class PathLookup:
    """One caller's look-up. The path is in the cache before anybody can ask for it again."""

    session: Session
    query: PathQuery
    deadline: float
    owner: object
    cache: PathCache
    key: Key

    def start(self, sink: Sink) -> None:
        status, destination = self.session.watcher.status, self.query.destination
        to = destination.gid or destination.lid
        if to and is_usable(status) and (pkey := self._pkey(status)):
            self._ask(status, pkey, to, sink)
        else:
            self.session.driver.require_usable()
            drive_into(sink, self._steps())

    def _steps(self) -> Steps[Path]:
        status = yield from self.session.ready(
            self.deadline, lambda status: bool(self._pkey(status))
        )
        if not (pkey := self._pkey(status)):
            raise NoPath(not_a_member(status, self.query.components.get("pkey")))

        def path_to(to: Gid | int) -> Steps[Path]:
            self._ask(status, pkey, to, future := Future[Path]())
            path: Path = yield future
            return path

        gid, guid, lid, name = self.query.destination
        if gid or lid:
            return (yield from path_to(gid or lid))
        port_guid = guid or (yield from self._port_named(name))
        try:
            return (yield from path_to(Gid.from_guid(port_guid, status.gid.prefix)))
        except NoPath:  # Perhaps it is the GUID of a node, not that of its port.
            if not guid or not (nodes := (yield from self._nodes(node_guid=guid))[0]):
                raise
            return (yield from path_to(Gid.from_guid(_first_port(nodes), status.gid.prefix)))

    def _pkey(self, status: PortStatus) -> int | None:
        components = self.query.components
        wanted = components.get("pkey")
        is_another_port = wanted and components.get("sgid", status.gid) != status.gid
        return wanted if is_another_port else partition(status, wanted)

    def _ask(self, status: PortStatus, pkey: int, to: Gid | int, sink: Sink) -> None:
        message = self.query.message(self.query.components.get("sgid", status.gid), pkey, to)
        self.session.enqueue(message, Waiter(sink, self._decode, self.deadline, self.owner))

    def _decode(self, reply: bytes, _by_rmpp: bool) -> Path:
        query = self.query
        gid, _, lid, _ = query.destination
        try:
            path = decode_path(reply, "override" if "sl" in query.components else "sa")
        except SAError as error:
            if error.status not in (NO_RECORDS, INVALID_GID):
                raise
            hint = _IP_HINT if gid and gid.ip.version == 4 else ""
            raise NoPath(f"the SA knows no path to {query}{hint}", error.status) from None
        if lid and path.dlid != lid:
            raise SAError(f"asked for a path to {query}, the SA gave one to LID {path.dlid}")
        # Its DGID may differ from the one asked for, as it does for an alias or through a router.
        self.cache.put(self.key, path)
        return path

    def _port_named(self, name: str) -> Steps[int]:
        """A node's description is often its host's name and more, as in "node3 mlx5_0"."""
        nodes, is_whole = yield from self._nodes(description=name)
        if not nodes:
            adapters, is_whole = yield from self._nodes(node_type=_CHANNEL_ADAPTER)
            nodes = [n for n in adapters if n.description.lower().split()[:1] == [name.lower()]]
        if not nodes:
            hint = "" if is_whole else _CUT_HINT
            raise NoPath(f"the SA knows no node named {quoted(name)}{hint}", NO_RECORDS)
        if len({node.node_guid for node in nodes}) > 1:
            choices = ", ".join(
                f"{format_guid(node.port_guid)} ({quoted(node.description)})" for node in nodes[:4]
            )
            raise SAError(f"several nodes are named {quoted(name)}; give a GUID, such as {choices}")
        return _first_port(nodes)

    def _nodes(self, **components: object) -> Steps[tuple[list[NodeRecord], bool]]:
        """The records, and whether they are all. Part of a table can still hold what is sought."""
        message = _messages.request(Method.GET_TABLE, NodeRecord, components)
        decode = partial(_messages.table, record=NodeRecord, what="a node query")
        try:
            return (yield self.session.submit(message, decode, self.deadline, self.owner)), True
        except TruncatedTable as cut:
            return cut.records, False


def _first_port(nodes: list[NodeRecord]) -> int:
    return min(nodes, key=lambda node: node.local_port).port_guid
