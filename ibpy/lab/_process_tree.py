"""Ends a command together with everything that it started."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ibpy._runtime import deadline_after, time_left


class _Process(NamedTuple):
    pid: int
    started: int
    """With `pid`, this identifies a process even if its number is reused."""
    parent: int
    group: int


def terminate_tree(leader: int, grace: float, *, reaped: bool) -> None:
    """Ends `leader`, its process group and their descendants: by SIGKILL if SIGTERM will not do.

    Once the leader is reaped, only its group can still be found.
    """
    tree = _members(leader, reaped)
    for number in signal.SIGTERM, signal.SIGKILL:
        for pid, _ in tree:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        deadline = deadline_after(grace)
        while tree and time_left(deadline):
            time.sleep(0.01)
            tree = _members(leader, reaped, tree)


def descendants(pid: int) -> set[int]:
    return _with_descendants({pid}, list(_running())) - {pid}


def _members(
    leader: int, reaped: bool, known: frozenset[tuple[int, int]] = frozenset()
) -> frozenset[tuple[int, int]]:
    """`known` holds earlier members, which may have been orphaned since."""
    running = list(_running())
    members = {
        p.pid
        for p in running
        if p.group == leader or (p.pid == leader and not reaped) or p[:2] in known
    }
    members = _with_descendants(members, running)
    return frozenset((p.pid, p.started) for p in running if p.pid in members)


def _with_descendants(members: set[int], running: list[_Process]) -> set[int]:
    while children := {p.pid for p in running if p.parent in members} - members:
        members = members | children
    return members


def _running() -> Iterator[_Process]:
    if Path("/proc/self").resolve().name != str(os.getpid()):
        return  # /proc belongs to another PID namespace, whose numbers are not ours
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            state, parent, group, *rest = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                yield _Process(int(folder.name), int(rest[16]), int(parent), int(group))
