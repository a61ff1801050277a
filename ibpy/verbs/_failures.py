"""Turns the bare codes of libibverbs into exceptions that explain themselves."""

from __future__ import annotations

import errno
import os
import resource
from collections.abc import Iterable
from itertools import starmap
from typing import TYPE_CHECKING, Any, Protocol
from weakref import WeakValueDictionary

from ibpy._errors import CompletionError, NotSupported, VerbsError
from ibpy._text import format_size
from ibpy.verbs._enums import EventType, Opcode, Status
from ibpy.verbs._shim import ffi

if TYPE_CHECKING:
    from ibpy.verbs._ring import Completion

MEMLOCK_FIX = (
    "raise it with `ulimit -l`, /etc/security/limits.conf, systemd's LimitMEMLOCK= or docker's "
    "--ulimit memlock=-1"
)

_UNSUPPORTED = {errno.EOPNOTSUPP, errno.ENOSYS, errno.EPROTONOSUPPORT}
_OUT_OF_LOCKED_MEMORY = {errno.ENOMEM, errno.EPERM, errno.EAGAIN}

_MEANINGS = {
    Status.LOC_LEN_ERR: "the message is longer than the receive posted for it, or than the MTU",
    Status.LOC_QP_OP_ERR: "the device found the request inconsistent with its QP",
    Status.LOC_PROT_ERR: "the local key does not cover the memory",
    Status.WR_FLUSH_ERR: "its QP was already in the error state, after an earlier failure or a "
    "disconnect; reset() it, or make a new connection",
    Status.MW_BIND_ERR: "the window is still bound, or its region does not allow those rights",
    Status.LOC_ACCESS_ERR: "the peer wrote to memory here that does not allow it",
    Status.REM_INV_REQ_ERR: "the peer refused it: its receive is too short, or its QP does not "
    "allow this operation",
    Status.REM_ACCESS_ERR: "the peer's region is closed, is in another PD than its QP, does not "
    "cover these bytes, or was registered without the Access.REMOTE_* right for this operation",
    Status.REM_OP_ERR: "the peer could not complete it; see the completion at its end",
    Status.RETRY_EXC_ERR: "the peer never answered: it is gone, its QP is not connected to this "
    "one, or the GID, P_Key or MTU differs between the two",
    Status.RNR_RETRY_EXC_ERR: "no receive was posted at the peer; post one first or raise "
    "rnr_retry",
    Status.FATAL_ERR: "the device has failed",
}


def verb_error(verb: str, subject: object, code: int, hint: str = "") -> VerbsError:
    if code == errno.EMFILE:
        hint = "each CQ has a descriptor unless CQs share a channel; raise `ulimit -n`"
    kind = NotSupported if code in _UNSUPPORTED else VerbsError
    return kind(code, f"{verb} failed on {subject}: {os.strerror(code)}{hint and '; ' + hint}")


def error_code(result: int) -> int:
    """Verbs return their code, a few providers negate it, and old ones return -1 and set errno."""
    return (ffi.errno or errno.EIO) if result == -1 else abs(result)


def call(library: Any, verb: str, subject: object, *arguments: object) -> None:
    """Calls a verb that returns 0 or an error code."""
    ffi.errno = 0
    if result := getattr(library, verb)(*arguments):
        raise verb_error(verb, subject, error_code(result))


def make(
    owner: object, library: Any, verb: str, subject: object, *arguments: object, pins: int = 0
) -> Any:
    """Calls a verb that returns a new object, which locks about `pins` bytes of memory.

    It becomes `owner._native` before any Python code runs, so Ctrl-C cannot make it a leak.
    """
    ffi.errno = 0
    vars(owner).update(zip(["_native"], starmap(getattr(library, verb), [arguments]), strict=True))
    if made := vars(owner)["_native"]:
        return made
    code = ffi.errno or errno.EIO
    hint = _memlock_hint(pins) if pins and code in _OUT_OF_LOCKED_MEMORY else ""
    raise verb_error(verb, subject, code, hint)


def _memlock_hint(wanted: int) -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        return f"it needs {format_size(wanted)} of locked memory"
    return (
        f"it needs {format_size(wanted)} of locked memory, and this process's memlock limit is "
        f"{format_size(limit)} in all; {MEMLOCK_FIX}"
    )


class QPObserver(Protocol):
    """A connection, which learns when its QP fails and knows why its requests are flushed."""

    def qp_failed(self, code: Status | EventType, description: str) -> None:
        """Must not block."""

    def explain(self, status: Status) -> str | None:
        """Why a request was flushed or got no answer, if the connection knows better."""


qp_observers: WeakValueDictionary[tuple[int, int], QPObserver] = WeakValueDictionary()
"""By the device's key and the QP's number, since a completion tells no more than that."""


def describe_failure(opcode: Opcode, status: Status) -> str:
    meaning = f": {_MEANINGS[status]}" if status in _MEANINGS else ""
    return f"{opcode} failed with {status}{meaning}"


def check_completions(completions: Iterable[Completion], device_key: int) -> None:
    """Raises for the failure that caused the others, if there is one."""
    taken = list(completions)
    failed = [wc for wc in taken if not wc.ok]
    if not failed:
        return
    cause = next((wc for wc in failed if wc.status != Status.WR_FLUSH_ERR), failed[0])
    meaning = _MEANINGS.get(cause.status, f"the device's own code is {cause.vendor_err:#x}")
    observer = qp_observers.get((device_key, cause.qp_num))
    if observer and cause.status in (Status.WR_FLUSH_ERR, Status.RETRY_EXC_ERR):
        meaning = observer.explain(cause.status) or meaning
    others = f" ({len(failed) - 1} more failed with it)" if len(failed) > 1 else ""
    raise CompletionError(
        f"{cause.opcode} wr_id={cause.wr_id} on QP {cause.qp_num:#x} failed with "
        f"{cause.status}{others}: {meaning}",
        taken,
    )
