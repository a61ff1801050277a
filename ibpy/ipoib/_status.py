"""How one process asks another about its interface.

The socket has an abstract name, so it belongs to the interface's network namespace and goes when
the process does. Such a socket has no file mode: each end checks who the other is.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

from ibpy._errors import system_errors
from ibpy._runtime import on_fork, workers
from ibpy.ipoib._errors import LinkError
from ibpy.ipoib._host.namespace import NamespaceLike, open_namespace
from ibpy.ipoib._settings import parse_name

FORMAT = 1
_TIMEOUT = 20.0
_MAX_SIZE = 64 << 20
_CREDENTIALS = struct.Struct("iII")  # process, user, group


class StatusServer:
    """Listens in the calling thread's network namespace."""

    def __init__(self, name: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.bind(_address(name))
        except OSError:
            self._socket.close()
            raise
        self._socket.listen()
        self._socket.setblocking(False)
        on_fork(self.close)  # or the name would stay taken

    def fileno(self) -> int:
        return self._socket.fileno()

    def answer(self, status: Callable[[], dict[str, Any]]) -> None:
        """Serves every client that is waiting."""
        while True:
            try:
                client, _ = self._socket.accept()
            except OSError:
                return
            if _user(client) in (0, os.geteuid()):
                workers.submit(_send, client, status())  # the reader may stall
            else:
                client.close()

    def close(self) -> None:
        self._socket.close()


def _send(client: socket.socket, status: dict[str, Any]) -> None:
    with client, contextlib.suppress(OSError):
        client.settimeout(_TIMEOUT)
        client.sendall(json.dumps(status).encode())


def read_status(name: str, *, netns: NamespaceLike = None) -> dict[str, Any]:
    """`Interface.status()` of an interface that another process runs.

    Raises:
        LinkError: There is no such interface, or it is another user's and the caller is not root.
    """
    parse_name(name)
    with (
        system_errors(f"cannot ask for the status of {name}"),
        open_namespace(netns) as namespace,
        namespace.call(socket.socket, socket.AF_UNIX) as server,
    ):
        server.settimeout(_TIMEOUT)
        try:
            server.connect(_address(name))
            if os.geteuid() not in (0, _user(server)):
                raise LinkError(f"{name} belongs to another user; ask as that user, or as root")
            with server.makefile("rb") as stream:
                status = json.loads(stream.read(_MAX_SIZE))
        except ConnectionRefusedError:
            where = "here; if it is in a namespace, give --netns" if netns is None else "there"
            raise LinkError(f"ibpy runs no interface {name} {where}") from None
        except (OSError, ValueError):
            raise LinkError(f"the process that runs {name} does not answer") from None
    if not isinstance(status, dict) or status.get("format") != FORMAT:
        raise LinkError(f"another version of ibpy runs {name}; ask with that version")
    return status


def _address(name: str) -> str:
    return f"\0ibpy/ipoib/{name}"


def _user(peer: socket.socket) -> int:
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])
