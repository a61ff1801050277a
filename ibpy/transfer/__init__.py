"""Messages of any size, and arrays that peers read and write, between two hosts.

It builds on `ibpy.cm`, and takes care of receives, flow control, keys and registration.
"""

from ibpy.transfer._errors import NoSuchName, PeerGone
from ibpy.transfer._options import Options
from ibpy.transfer._peer import Peer, connect, connect_async
from ibpy.transfer._server import Server, listen

__all__ = [
    "NoSuchName",
    "Options",
    "Peer",
    "PeerGone",
    "Server",
    "connect",
    "connect_async",
    "listen",
]
