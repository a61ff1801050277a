"""The embedded device's fabric: making one, changing its ports, counting and capturing."""

from ibpy.lab.soft._fabric import SoftFabric
from ibpy.lab.soft._lab import Soft
from ibpy.lab.soft._port import SoftPort
from ibpy.lab.soft._spec import PortSpec

FABRIC = Soft

__all__ = ["PortSpec", "SoftFabric", "SoftPort"]
