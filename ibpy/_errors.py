"""The exceptions that every layer shares. Each message names the cause and, if known, the fix."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from ibpy.verbs._ring import Completion


class Error(Exception):
    """The base of every exception that ibpy defines."""


class InvalidArgument(Error, ValueError):
    """A value is malformed or out of range. Nothing was changed."""


class VerbsError(Error, OSError):
    """The device, its library or the kernel refused. `errno` holds the code it gave."""


class NoDevice(VerbsError):
    """No usable RDMA device has that name, or there is none at all."""


class NotSupported(VerbsError):
    """The device or the installed rdma-core lacks a feature. `Device.supports` asks beforehand."""


class StateError(VerbsError):
    """The port or the queue pair is in a state in which the call cannot succeed."""


class TransitionError(StateError):
    """A queue pair could not move to another state. It is still in the old one."""


class ProtectionError(Error):
    """A request names memory that its queue pair may not use. Nothing was posted."""


class QueueFull(Error):
    """A work queue, or a completion queue that it feeds, has no room. Nothing was posted."""


class ClosedError(Error):
    """The object was closed, or belongs to the process that this one was forked from."""


class Timeout(Error, TimeoutError):
    """The time allowed ran out."""


class CompletionError(Error):
    """A work request failed. `completions` holds all that were taken, the good ones too."""

    def __init__(self, message: str, completions: Sequence[Completion] = ()) -> None:
        super().__init__(message)
        self.completions = list(completions)

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        """Only the message crosses to another process."""
        return type(self), self.args


class system_errors:
    """Makes an `Error` of the system's own error in a block, which keeps its class and errno.

    That is any `OSError`, or the `RuntimeError` of a thread that cannot start.
    """

    def __init__(self, failure: str) -> None:
        self._failure = failure

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Error):
            return
        if isinstance(error, OSError):
            fix = "; raise `ulimit -n`" if error.errno == errno.EMFILE else ""
            message = f"{self._failure}: {error.strerror or error}{fix}"
            if error.errno is None:
                raise _system_error(type(error), message) from error
            file = () if error.filename is None else (error.filename,)
            raise _system_error(type(error), error.errno, message, *file) from error
        if type(error) is RuntimeError and "new thread" in str(error):
            raise _system_error(RuntimeError, f"{self._failure}; raise `ulimit -u`") from error


def _system_error(kind: type, *arguments: object) -> Exception:
    return _also_an_error(kind)(*arguments)


@cache
def _also_an_error(kind: type) -> type[Exception]:
    if kind is OSError:
        return VerbsError

    def reduce(error: Exception) -> tuple[object, ...]:
        return _system_error, (kind, *super(type(error), error).__reduce__()[1])

    base = VerbsError if issubclass(kind, OSError) else Error
    return type(kind.__name__, (base, kind), {"__module__": "ibpy", "__reduce__": reduce})
