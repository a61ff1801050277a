"""A simulated InfiniBand subnet: a real OpenSM on ibsim, with embedded ports for the data."""

from ibpy.lab.ibsim._fabric import IBSim

FABRIC = IBSim

__all__ = ["IBSim"]
