"""Who keeps whom alive, and who closes whom.

A child holds its parents, so a parent is never destroyed under it. A parent knows its children
weakly, and closes them when it is closed. The ring destroys a closed object when its last hold
goes (native/ring/resource.c), which gives the order that libibverbs demands whether teardown
starts from `close`, from a dropped reference or from a cycle that the collector breaks.
"""

from __future__ import annotations

import errno
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

from ibpy._errors import ClosedError
from ibpy._runtime import at_exit
from ibpy._text import quoted
from ibpy.verbs import _ring
from ibpy.verbs._failures import error_code, verb_error
from ibpy.verbs._shim import ffi

at_exit(_ring.stop_destroying)


def address_of(native: Any) -> int:
    return int(ffi.cast("uintptr_t", native))


def expect(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be an ibpy.{kind.__name__}, not {quoted(value)}")


class Resource(_ring.Resource):
    """Something that is closed by `close`, by `with`, by closing its parent, or by dropping it."""

    _label = "an unfinished object"
    _native: Any = None
    _key: int
    _children: dict[int, weakref.ref[Resource]] = {}  # noqa: RUF012 (each gets its own)
    _parents: dict[Resource, _ring.Hold] = {}  # noqa: RUF012

    def close(self) -> None:
        """Ends its use, and that of everything made from it. Closing again does nothing."""
        with (last_hold := self._shut()) or nullcontext():
            if last_hold:
                self._wake()
            # An earlier close may have been cut short by Ctrl-C, so this does not depend on it.
            for child in reversed(self._living_children()):
                child.close()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __str__(self) -> str:
        return self._label

    def __repr__(self) -> str:
        return f"<{self}{', closed' if self.closed else ''}>"

    def _require_open(self) -> None:
        self._hold().release()

    def _living_children(self) -> list[Resource]:
        children = (reference() for reference in self._children.copy().values())
        return [child for child in children if child is not None]

    def _child_at(self, address: int) -> Resource | None:
        reference = self._children.get(address)
        return reference() if reference else None

    @contextmanager
    def _creating(self, *parents: Resource) -> Iterator[None]:
        """Holds `parents` while the block calls `make`, if it has to, and then `_adopt`."""
        if "_parents" in vars(self):
            raise TypeError(f"{self} cannot be initialised twice")
        self._children = {}
        self._parents = {}
        try:
            for parent in parents:
                self._parents[parent] = parent._hold()
            yield
            for parent in parents:
                self._join(parent)
        except BaseException:
            if self._native and "_key" not in vars(self):  # Ctrl-C came between make and _adopt
                self._adopt(self._label)
            if self.closed:
                self._leave_parents()
            self.close()
            raise

    def _adopt(self, label: str, pd: Resource | None = None) -> None:
        self._label = label
        self._key = address_of(self._native) if self._native else id(self)
        self._open(self._key, pd)

    def _join(self, parent: Resource) -> None:
        if parent not in self._parents:
            self._parents[parent] = parent._hold()
        parent._children[self._key] = weakref.ref(self)
        if parent.closed:  # by another thread, too early to see this child
            raise ClosedError(f"{parent} is closed")

    def _leave_parents(self) -> None:
        while self._parents:
            self._parents.popitem()[1].release()

    def _destroy(self) -> None:
        """Called by the ring. If it raises, the object and all that it holds stay for ever."""
        for parent in self._parents:
            if parent._child_at(self._key) in (self, None):  # now, before the address is reused
                parent._children.pop(self._key, None)
        self._free()
        self._leave_parents()

    def _destroy_native(self, library: Any, verb: str) -> None:
        """Runs the verb once, however often Ctrl-C makes the ring call `_destroy` again."""
        destroy = getattr(library, verb)
        native, self._native = self._native, None
        result = destroy(native) if native else 0
        # EIO says that the device is gone, and the object with it.
        if result and (code := error_code(result)) != errno.EIO:
            raise verb_error(verb, self, code)

    def _free(self) -> None:
        """Releases the native object. Nothing uses it any more."""

    def _wake(self) -> None:
        """Makes whoever waits on this object look at it again."""
