"""The SA behind a plain `qp.connect(endpoint)`, with one lasting client for each port."""

from __future__ import annotations

import logging
import os
import threading

from ibpy._errors import Timeout, VerbsError
from ibpy.sa._client import SAClient
from ibpy.verbs._identifiers import Gid
from ibpy.verbs._path import Path

TIMEOUT = 5.0

_clients: dict[str, SAClient] = {}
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
        return _clients[name]


def resolve(device: str, port: int, sgid: Gid, dgid: Gid, pkey: int) -> Path | None:
    """None means that no SA answered. Its answer that there is no path is raised."""
    try:
        return shared_client(device, port).path(dgid, sgid=sgid, pkey=pkey)
    except (Timeout, VerbsError) as error:
        _log.info("no SA answered for %s:%d: %s", device, port, error)
        return None


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    _clients.clear()


os.register_at_fork(after_in_child=_start_afresh)
