"""What other packages of ibpy may use of `lab`, beyond its public names."""

from ibpy.lab._doctor import examine
from ibpy.lab._fabric import fabric_class
from ibpy.lab._links import PREFIX, why_no_links
from ibpy.lab._loopback import connected, own_queues
from ibpy.lab._process import kill_daemon, spawn_daemon, stop_signals

__all__ = [
    "PREFIX",
    "connected",
    "examine",
    "fabric_class",
    "kill_daemon",
    "own_queues",
    "spawn_daemon",
    "stop_signals",
    "why_no_links",
]
