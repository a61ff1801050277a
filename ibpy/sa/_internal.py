"""What other packages of ibpy may use of `sa`, beyond its public names."""

from ibpy.sa._path_query import PathOptions, PathQuery

__all__ = [
    "PathOptions",
    "PathQuery",
]
