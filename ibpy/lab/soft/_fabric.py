"""A fabric of embedded devices: a folder in shared memory that one user owns."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

from ibpy._errors import InvalidArgument
from ibpy._text import in_range, printable, quoted
from ibpy._values import respell
from ibpy.lab._errors import LabError
from ibpy.lab.soft._environment import VARIABLE, environment_for
from ibpy.lab.soft._handle import Handle
from ibpy.lab.soft._native import MAX_PORTS, Settings, check, controls, read_path
from ibpy.lab.soft._port import SoftPort, read_settings
from ibpy.lab.soft._spec import PortSpec, encode_host, numbered_port, store

_PRIVATE = "private-"
_MAPPED_FABRIC = re.compile(r" rw-s .*? (/.*)/fabric$", re.MULTILINE)
_MAX_NUMBERED_PORTS = 254  # as many as 192.0.2.0/24 has addresses


class SoftFabric:
    """The controls of one fabric. Get them from `create` or `attach`.

    Attributes:
        directory: where the fabric lives; the value of IBPY_SOFT_FABRIC that selects it.
        ports: all of its ports, whichever host they belong to.
    """

    def __init__(self, directory: Path, *, owned: bool) -> None:
        self.directory = directory
        self._owned = owned
        self._handle = Handle(directory)
        with self._handle.reading() as handle:
            self._default_host = controls().default_host(handle).decode()
            self._hosts = [
                read_settings(handle, index).host.decode()
                for index in range(controls().port_count(handle))
            ]
        self.ports = tuple(
            SoftPort(self._handle, index, host or f"soft{index}")
            for index, host in enumerate(self._hosts)
        )

    @classmethod
    def create(
        cls, ports: int | Sequence[PortSpec] = 2, *, default_host: str = "", like: str | None = None
    ) -> Self:
        """Makes a private fabric, which `close` removes.

        Args:
            ports: their settings, or just how many RoCE ports like soft0 and soft1.
            default_host: stands in for SIM_HOST in processes that lack it.
            like: an adapter for every port to behave as; see `PortSpec.like`.
        """
        table, host = _port_table(ports, like), encode_host(default_host)
        home = read_path(controls().home)
        # The lock keeps `_remove_orphans` off a fabric that nobody has attached yet.
        with _locked(home, fcntl.LOCK_EX):
            _remove_orphans(home)
            directory = Path(tempfile.mkdtemp(prefix=_PRIVATE, dir=home))
            try:
                array = (Settings * len(table))(*table)
                check(
                    controls().create(bytes(directory), array, len(table), host), "make", directory
                )
                return cls(directory, owned=True)
            except BaseException:
                shutil.rmtree(directory)
                raise

    @classmethod
    def attach(cls, directory: str | os.PathLike[str] | None = None) -> Self:
        """Controls a fabric that exists: by default the one whose devices this process would open.

        Raises:
            LabError: there is no fabric there, or it is another user's.
        """
        found = read_path(controls().locate) if directory is None else Path(directory).resolve()
        return cls(found, owned=False)

    @classmethod
    def of_process(cls, pid: int) -> Self:
        """Controls the fabric of a running program, or of a running `ibpy lab`."""
        try:
            maps = Path(f"/proc/{in_range('pid', pid, 1, 2**31 - 1)}/maps").read_bytes()
        except OSError:
            raise LabError(f"you have no process {pid}") from None
        found = set(_MAPPED_FABRIC.findall(os.fsdecode(maps)))
        if len(found) != 1:
            count = "more than one" if found else "no"
            raise LabError(f"process {pid} is on {count} embedded fabric; name one in {VARIABLE}")
        return cls.attach(found.pop())

    def close(self) -> None:
        """Programs that have a device open keep it, but nobody new can reach them."""
        if self._owned and self._handle.usable:
            shutil.rmtree(self.directory, ignore_errors=True)
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<SoftFabric {self.directory}>"

    @property
    def _is_unused_default(self) -> bool:
        """The default fabric starts afresh once nobody is on it."""
        return self.directory.name == "default" and not any(self.directory.glob("rings-*"))

    def port(self, name: str) -> SoftPort:
        """The port of a simulated host, or of a device as this process would name it."""
        own_host = os.environ.get("SIM_HOST") or self._default_host
        pairs = list(zip(self._hosts, self.ports, strict=True))
        visible = [port for host, port in pairs if host in ("", own_host)]
        known = {f"soft{number}": port for number, port in enumerate(visible)}
        known |= {host: port for host, port in reversed(pairs) if host}
        if port := known.get(respell(name.removesuffix(":1"), known)):
            return port
        choices = printable(", ".join(list(known)[:16]))
        raise InvalidArgument(f"the embedded fabric has no {quoted(name)}; choose from {choices}")

    def environment(self) -> dict[str, str]:
        """The variables that put any RDMA program on this fabric, in place of real devices."""
        return environment_for(self.directory)

    @contextmanager
    def activated(self) -> Iterator[Self]:
        """Within the block, `ibpy.open("soft0")` here and in new processes means this fabric."""
        before = os.environ.get(VARIABLE)
        os.environ[VARIABLE] = str(self.directory)
        try:
            yield self
        finally:
            if before is None:
                os.environ.pop(VARIABLE, None)
            else:
                os.environ[VARIABLE] = before

    @contextmanager
    def capture(self, file: str | os.PathLike[str]) -> Iterator[None]:
        """Writes every packet that is sent within the block to a pcap file.

        A fabric has one capture at a time; a new one ends the one before.
        """
        path = Path(file).resolve()
        if path.exists() and not path.is_file():  # a pipe would block the senders
            raise InvalidArgument(f"{quoted(os.fspath(file), 200)} is not a regular file")
        with path.open("wb") as stream, self._handle.writing() as handle:
            code = controls().start_capture(handle, stream.fileno(), bytes(path))
        if code:
            raise OSError(code, os.strerror(code), os.fspath(file))
        try:
            yield
        finally:
            if self._handle.usable:
                with self._handle.writing() as handle:
                    controls().stop_capture(handle, bytes(path))


def _port_table(ports: int | Sequence[PortSpec], like: str | None) -> list[Settings]:
    if isinstance(ports, int):
        count = in_range("the number of devices", ports, 1, _MAX_NUMBERED_PORTS)
        ports = [numbered_port(index, like) for index in range(count)]
    elif like is not None:
        ports = [replace(spec, like=like) for spec in ports]
    table = [Settings() for _ in range(in_range("the number of ports", len(ports), 1, MAX_PORTS))]
    if len({spec.infiniband for spec in ports}) > 1:
        raise InvalidArgument("a fabric's ports must be all InfiniBand or all RoCE")
    for spec, settings in zip(ports, table, strict=True):
        store(spec, settings)
    return table


@contextmanager
def _locked(directory: Path, how: int) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, how)
        try:
            yield
        finally:  # closing is not enough if another thread has forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def _remove_orphans(home: Path) -> None:
    """Removes the fabrics whose makers were killed. Every user of a fabric holds a lock on it."""
    for directory in home.glob(f"{_PRIVATE}*"):
        with suppress(OSError), _locked(directory, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(directory)
