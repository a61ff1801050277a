"""Network namespaces, entered by one thread at a time so that the RDMA device stays outside."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import socket
import struct
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, ParamSpec, Self, TypeAlias, TypeVar

from ibpy._errors import ClosedError, InvalidArgument, system_errors
from ibpy._runtime import start_thread
from ibpy._text import quoted
from ibpy.ipoib._errors import LinkError

P = ParamSpec("P")
T = TypeVar("T")

_CLONE_NEWUSER = 0x10000000
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_NAMED = Path("/run/netns")

_libc = ctypes.CDLL(None, use_errno=True)


class Namespace:
    """A network namespace: a new, nameless one with its loopback up, or one that exists.

    A new one disappears when it is closed and its last process has ended, even after SIGKILL.

    Args:
        name: The name that `ip netns` shows, or a path such as `/proc/1234/ns/net`.

    Raises:
        LinkError: There is no such namespace, or the process lacks the privilege.
    """

    def __init__(self, name: str | os.PathLike[str] | None = None) -> None:
        self._name = "a new network namespace" if name is None else f"namespace {os.fspath(name)}"
        with system_errors(f"cannot open {self._name}"):
            self._fd = _on_new_thread(_create) if name is None else _open(os.fspath(name))

    @property
    def path(self) -> str:
        """What other processes can open while this object is, as in `nsenter --net=PATH`."""
        return f"/proc/{os.getpid()}/fd/{self.fileno()}"

    def fileno(self) -> int:
        if self._fd < 0:
            raise ClosedError("the namespace is closed")
        return self._fd

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls a function on a thread inside. A socket made there stays there."""

        def inside() -> T:
            self._enter()
            return function(*args, **kwargs)

        return _on_new_thread(inside)

    def popen(self, command: Sequence[str], **options: Any) -> subprocess.Popen[Any]:
        """Starts a program inside, as `subprocess.Popen` does."""
        with system_errors(f"cannot start a program in {self._name}"):
            return self.call(subprocess.Popen, command, **options)

    def run(self, command: Sequence[str], **options: Any) -> subprocess.CompletedProcess[Any]:
        """Runs a program inside, as `subprocess.run` does."""
        with system_errors(f"cannot run a program in {self._name}"):
            return self.call(subprocess.run, command, **options)

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Namespace: {self._name}>"

    def _enter(self) -> None:
        if _libc.setns(self.fileno(), _CLONE_NEWNET) == 0:
            return
        if ctypes.get_errno() == errno.EINVAL:
            raise LinkError(f"{self._name} is not a network namespace; see `ip netns list`")
        raise LinkError(f"cannot enter {self._name}: {_last_error()}; run as root")


class _Current(Namespace):
    """Whichever namespace the calling thread is in. Entering that needs no privilege."""

    def __init__(self) -> None:
        self._name, self._fd = "the current namespace", -1

    def _enter(self) -> None:
        pass


class _Duplicate(Namespace):
    """A namespace that stays usable when the object that it came from is closed."""

    def __init__(self, other: Namespace) -> None:
        self._name, self._fd = other._name, os.dup(other.fileno())


NamespaceLike: TypeAlias = Namespace | str | os.PathLike[str] | None


def open_namespace(netns: NamespaceLike) -> Namespace:
    """A handle of the caller's own, to be closed. None stands for the current namespace."""
    if netns is None:
        return _Current()
    return _Duplicate(netns) if isinstance(netns, Namespace) else Namespace(netns)


def gain_tun_privilege() -> bool:
    """Makes `Namespace()` possible, and says whether that took a user namespace.

    Call it before the process starts a thread.
    """
    try:
        Namespace().close()
    except LinkError:
        _enter_user_namespace()
        return True
    return False


def _enter_user_namespace() -> None:
    uid, gid = os.geteuid(), os.getegid()
    try:
        _await_single_thread()
        if _libc.unshare(_CLONE_NEWUSER):
            raise OSError(ctypes.get_errno(), _last_error())
        # As root inside, so that the programs we start keep the privilege.
        for name, text in (
            ("setgroups", "deny"),
            ("gid_map", f"0 {gid} 1"),
            ("uid_map", f"0 {uid} 1"),
        ):
            Path("/proc/self", name).write_text(text)
        Namespace().close()
    except (OSError, LinkError) as error:
        cause = error.strerror if isinstance(error, OSError) else "they get no privileges"
        raise LinkError(
            f"network interfaces need root or a user namespace, and those are forbidden ({cause});"
            " use sudo, or allow them (sysctl user.max_user_namespaces, or on Ubuntu"
            " kernel.apparmor_restrict_unprivileged_userns=0), or use --on vm"
        ) from None


def _await_single_thread() -> None:
    """A joined thread lingers in the kernel for a moment, and unshare would refuse."""
    for _ in range(200):
        if len(list(Path("/proc/self/task").iterdir())) == 1:
            return
        time.sleep(0.005)


def _open(name: str) -> int:
    if not name or "\0" in name:
        raise InvalidArgument(f"{quoted(name)} cannot be the name of a network namespace")
    try:
        return os.open(name if "/" in name else _NAMED / name, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        fix = "" if "/" in name else f"; make it with `ip netns add {name}`"
        raise LinkError(f"there is no network namespace {quoted(name)}{fix}") from None
    except OSError as error:
        raise LinkError(f"cannot open network namespace {quoted(name)}: {error.strerror}") from None


def _create() -> int:
    if _libc.unshare(_CLONE_NEWNET):
        raise LinkError(
            f"cannot make a network namespace: {_last_error()}; run as root, or under `unshare -Ur`"
        )
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _last_error() -> str:
    return os.strerror(ctypes.get_errno())


def _on_new_thread(function: Callable[[], T]) -> T:
    """A thread that has changed namespace may lack the right to change back, so it is discarded."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    start_thread("netns", run).join()
    return outcome.result()
