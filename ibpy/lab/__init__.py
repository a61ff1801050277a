"""Fabrics to run a command on: this machine, a guest, the embedded device or a simulated subnet.

`ibpy.lab.fabric("vm").run(["ibv_devices"])` is the Python form of `ibpy lab run`.
"""

from ibpy.lab._errors import GuestCrash, LabError
from ibpy.lab._fabric import FABRICS, Fabric, Lab, LocalFabric, current, fabric

__all__ = [
    "FABRICS",
    "Fabric",
    "GuestCrash",
    "Lab",
    "LabError",
    "LocalFabric",
    "current",
    "fabric",
]
