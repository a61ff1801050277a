"""What other packages of ibpy may use of `sa`, beyond its public names."""

from ibpy.sa._path_query import PathQuery
from ibpy.sa._resolver import shared_client

__all__ = ["PathQuery", "shared_client"]
