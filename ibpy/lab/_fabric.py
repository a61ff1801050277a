"""What every fabric has in common.

A fabric is one module of this package, whose `FABRIC` is a dataclass. Each field made with
`option` is both a keyword of `fabric()` and an option of `ibpy lab run`.
"""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from ibpy._errors import InvalidArgument, system_errors
from ibpy._text import quoted
from ibpy._values import parse_name
from ibpy.lab._errors import LabError
from ibpy.lab._process import Interrupted, Job, Signals, run_here

__all__ = ["Fabric", "LabError", "LocalFabric", "lab_environment", "option"]

FABRICS = ("host", "vm", "soft", "ibsim", "vm-ib")

_T = TypeVar("_T")
_Name = str | os.PathLike[str]
_Stream = int | IO[Any]


class Fabric(ABC):
    """A place with RDMA devices, in which a command can run."""

    def run(
        self,
        command: Sequence[_Name],
        *,
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        cwd: _Name | None = None,
        share: Iterable[_Name] = (),
        stdin: _Stream = 0,
        stdout: _Stream = 1,
        stderr: _Stream = 2,
    ) -> int:
        """Sets the fabric up, runs `command` on it, takes it down and returns the exit status.

        The status is the shell's: 126 if the command cannot be run, 127 if it is not found, and
        128 + N after signal N. SIGINT, SIGTERM and SIGHUP are passed on to the command.

        Args:
            timeout: seconds for the command, not counting the fabric's set-up.
            env: variables to add to this process's own.
            share: folders besides `cwd` in which a guest's writes are kept.
            stdin, stdout, stderr: open files or descriptors.

        Raises:
            LabError: the fabric could not be set up, or (GuestCrash) died.
            Timeout: the command was still running after `timeout`, and has been ended.
        """
        if isinstance(command, str) or not command:
            raise InvalidArgument(f"command must be a list of words, not {quoted(command)}")
        if timeout is not None and not 0 < timeout <= 1e9:
            raise InvalidArgument(f"timeout must be a positive number of seconds, not {timeout}")
        job = Job(
            command=[os.fspath(word) for word in command],
            env=dict(env or {}),
            cwd=_folder(cwd or os.curdir),
            share=[_folder(name) for name in share],
            timeout=timeout,
            stdin=_descriptor("stdin", stdin),
            stdout=_descriptor("stdout", stdout),
            stderr=_descriptor("stderr", stderr),
        )
        try:
            with system_errors("cannot run the lab"), Signals() as signals:
                return self._run(job, signals)
        except Interrupted as interruption:
            return 128 + interruption.signal

    @abstractmethod
    def _run(self, job: Job, signals: Signals) -> int: ...


class LocalFabric(Fabric):
    """A fabric that any process of this machine can use, given the right environment."""

    @abstractmethod
    def up(self) -> AbstractContextManager[Mapping[str, str]]:
        """Keeps the fabric up for a `with` block, which gets the variables a command needs."""

    def _run(self, job: Job, signals: Signals) -> int:
        with self.up() as variables:
            return run_here(job, job.environment(variables), signals)


@dataclass(frozen=True)
class Lab:
    """The lab in which this process runs."""

    name: str
    devices: tuple[str, ...]
    emulated: bool
    """True where the CPU is emulated, so that only ratios of speeds mean anything."""


def current() -> Lab | None:
    """The lab that started this process, or None."""
    if not (name := os.environ.get("IBPY_LAB")):
        return None
    devices = tuple(os.environ.get("IBPY_LAB_DEVICES", "").split())
    return Lab(name, devices, emulated=os.environ.get("IBPY_LAB_EMULATED") == "1")


def fabric(name: str, /, **options: Any) -> Fabric:
    """The fabric of that name. `options` are those of `ibpy lab run`, with underscores."""
    return fabric_class(name)(**options)


def fabric_class(name: str) -> type[Fabric]:
    module = parse_name(name, FABRICS, "the fabric").replace("-", "_")
    found: type[Fabric] = importlib.import_module(f"ibpy.lab.{module}").FABRIC
    return found


def option(default: _T, help: str) -> _T:
    """A field of a fabric that the command line offers too."""
    return field(default=default, metadata={"help": help})


def lab_environment(name: str, devices: Sequence[str]) -> dict[str, str]:
    """The variables that `current` reads. The first device becomes the default."""
    return {"IBPY_LAB": name, "IBPY_LAB_DEVICES": " ".join(devices), "IBPY_DEVICE": devices[0]}


def _folder(name: _Name) -> Path:
    if not Path(name).is_dir():
        raise InvalidArgument(f"{quoted(os.fspath(name), 200)} is not a folder")
    return Path(name).resolve()


def _descriptor(name: str, stream: _Stream) -> int:
    try:
        if isinstance(stream, int):
            os.fstat(stream)
            return stream
        stream.flush()
        return stream.fileno()
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"{name} must be an open file or descriptor: {error}") from None
