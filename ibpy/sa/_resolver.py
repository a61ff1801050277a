"""The SA behind a plain `qp.connect(endpoint)`, with one lasting client for each port."""

from __future__ import annotations

import logging
import os
import threading
import time

from ibpy import _hooks
from ibpy._errors import Timeout, VerbsError
from ibpy.sa._client import SAClient
from ibpy.verbs import Gid, Path

TIMEOUT = 5.0
BRIEF_TIMEOUT, BRIEF_FOR = 0.25, 30.0
"""After the SA was silent for a whole timeout, so that not every new queue pair waits as long."""

_clients: dict[str, SAClient] = {}
_brief_until: dict[tuple[str, int], float] = {}
_lock = threading.Lock()
_log = logging.getLogger("ibpy.sa")


def shared_client(device: str, port: int) -> SAClient:
    """For callers that come and go, and should still share a cache. Never close it."""
    name = f"{device}:{port}"
    with _lock:
        if name in _clients and _clients[name]._has_failed():  # as when the device was reset
            _clients.pop(name).close()
        if name not in _clients:
            _clients[name] = SAClient(name, timeout=TIMEOUT)
            _clients[name].on_change(_count_change)
        return _clients[name]


def resolve(device: str, port: int, sgid: Gid, dgid: Gid, pkey: int) -> Path | None:
    """None means that no SA answered. Its answer that there is no path is raised."""
    is_brief = time.monotonic() < _brief_until.get((device, port), 0)
    timeout = BRIEF_TIMEOUT if is_brief else TIMEOUT
    try:
        path = shared_client(device, port).path(dgid, sgid=sgid, pkey=pkey, timeout=timeout)
    except (Timeout, VerbsError) as error:
        _log.info("no SA answered for %s:%d: %s", device, port, error)
        if not is_brief:
            _brief_until[device, port] = time.monotonic() + BRIEF_FOR
        return None
    _brief_until.pop((device, port), None)
    return path


def _count_change() -> None:
    _hooks.subnet_changes += 1


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    _clients.clear()


os.register_at_fork(after_in_child=_start_afresh)
