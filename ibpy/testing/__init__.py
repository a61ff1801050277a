"""The pytest plugin, which pytest finds by itself. The names here are for annotating tests.

pytest loads this package in every project that has ibpy installed. So its modules import the rest
of ibpy, and look for devices, only once a test asks for one.
"""

pytest_plugins = ["ibpy.testing._plugin", "ibpy.testing._fixtures"]

from ibpy.testing._pairs import End, Pair  # noqa: E402

__all__ = ["End", "Pair"]
