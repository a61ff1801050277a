"""What other packages of ibpy may use of `ipoib`, beyond its public names."""

from ibpy.ipoib._host.namespace import gain_tun_privilege
from ibpy.ipoib._pair import Node, await_reachable, host_address, linked_pair, node
from ibpy.ipoib._settings import DEFAULT_PORT, DEFAULT_QUEUE_DEPTH, MODES

__all__ = [
    "DEFAULT_PORT",
    "DEFAULT_QUEUE_DEPTH",
    "MODES",
    "Node",
    "await_reachable",
    "gain_tun_privilege",
    "host_address",
    "linked_pair",
    "node",
]
