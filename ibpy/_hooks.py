"""Where a lower layer finds a service of a higher one without importing it."""

TYPE_CHECKING = False  # importing typing would triple the cost of `import ibpy`
if TYPE_CHECKING:
    from collections.abc import Callable

    from ibpy.verbs._identifiers import Gid
    from ibpy.verbs._path import Path

# (device name, port number, source GID, destination GID, P_Key) -> the SA's path.
# None means that no SA answered; an answer of "no path" is raised.
path_resolver: "Callable[[str, int, Gid, Gid, int], Path | None] | None" = None

subnet_changes = 0
"""Counts the port and SM events after which a path from `path_resolver` may be out of date."""
