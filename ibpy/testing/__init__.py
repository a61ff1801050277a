"""The pytest plugin, which pytest finds by itself. The names here are for annotations and filters.

pytest loads this package in every project that has ibpy installed. So its modules import the rest
of ibpy, and look for devices, only once a test asks for one.
"""

from ibpy.testing._evidence import LeakWarning
from ibpy.testing._hosts import Host
from ibpy.testing._pairs import End, Pair

__all__ = ["End", "Host", "LeakWarning", "Pair"]

pytest_plugins = ["ibpy.testing._plugin", "ibpy.testing._fixtures"]
