"""Connects two hosts by address and port, as with sockets, and gives each a ready queue pair.

rdma_cm does the work where it exists, and a handshake over TCP where it does not.
"""

from ibpy.cm._client import connect, connect_async
from ibpy.cm._connection import Connection
from ibpy.cm._errors import (
    AuthenticationError,
    ConnectError,
    HandshakeError,
    Refused,
    Reject,
    Rejected,
    Unreachable,
)
from ibpy.cm._listener import Listener, listen
from ibpy.cm._settings import QueueOptions

__all__ = [
    "AuthenticationError",
    "ConnectError",
    "Connection",
    "HandshakeError",
    "Listener",
    "QueueOptions",
    "Refused",
    "Reject",
    "Rejected",
    "Unreachable",
    "connect",
    "connect_async",
    "listen",
]
