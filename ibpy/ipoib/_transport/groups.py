"""Which multicast groups to join, retry and leave. No I/O and no clock.

We are a member of the groups that the host listens to. To any other group that it sends to we
make a send-only join, which is given up when it fails or falls idle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from ibpy.ipoib._wire.addresses import LinkAddress

MAX_MEMBERSHIPS = 1024
MAX_SEND_ONLY = 1024
IDLE_SECONDS = 60.0


def backoff(failures: int) -> float:
    """Seconds to wait before joining again: 2, 4, 8, 16, 16 and so on, as Linux does."""
    return float(2 ** min(failures, 4))


@dataclass(frozen=True, slots=True)
class Join:
    """Join, and then call `joined` or `refused`."""

    group: LinkAddress
    send_only: bool


@dataclass(frozen=True, slots=True)
class Leave:
    group: LinkAddress


Action: TypeAlias = Join | Leave


@dataclass(slots=True)
class Group:
    send_only: bool
    joined: bool = False
    joining: Join | None = None
    deadline: float = 0.0
    failures: int = 0
    traffic: int = 0


class GroupTable:
    def __init__(self) -> None:
        self.entries: dict[LinkAddress, Group] = {}
        self._send_only = 0

    def set_memberships(self, groups: Iterable[LinkAddress]) -> list[Action]:
        """Groups after the first `MAX_MEMBERSHIPS` are ignored."""
        wanted = dict.fromkeys(list(dict.fromkeys(groups))[:MAX_MEMBERSHIPS])
        actions: list[Action] = [
            self._leave(group)
            for group, entry in list(self.entries.items())
            if entry.send_only == (group in wanted)
        ]
        actions += [self._add(group, False) for group in wanted if group not in self.entries]
        return actions

    def want(self, group: LinkAddress) -> list[Action]:
        """There is a packet for `group`."""
        if group in self.entries or self._send_only >= MAX_SEND_ONLY:
            return []
        return [self._add(group, True)]

    def awaits(self, join: Join) -> bool:
        """Whether the outcome of this very join still matters."""
        entry = self.entries.get(join.group)
        return entry is not None and entry.joining is join

    def joined(self, group: LinkAddress, *, now: float) -> None:
        entry = self.entries[group]
        entry.joined, entry.joining, entry.failures = True, None, 0
        entry.deadline = now + IDLE_SECONDS

    def refused(self, group: LinkAddress, *, now: float) -> None:
        entry = self.entries[group]
        entry.joining = None
        entry.failures += 1
        entry.deadline = now + backoff(entry.failures)

    def expire(self, traffic: Callable[[LinkAddress], int], *, now: float) -> list[Action]:
        actions: list[Action] = []
        for group, entry in list(self.entries.items()):
            if entry.joining or entry.deadline > now:
                continue
            if entry.send_only:
                before, entry.traffic = entry.traffic, traffic(group)
                entry.deadline = now + IDLE_SECONDS
                if entry.traffic == before:
                    actions.append(self._leave(group))
            elif not entry.joined:
                entry.joining = Join(group, send_only=False)
                actions.append(entry.joining)
        return actions

    def _add(self, group: LinkAddress, send_only: bool) -> Join:
        join = Join(group, send_only)
        self.entries[group] = Group(send_only, joining=join)
        self._send_only += send_only
        return join

    def _leave(self, group: LinkAddress) -> Leave:
        self._send_only -= self.entries.pop(group).send_only
        return Leave(group)
