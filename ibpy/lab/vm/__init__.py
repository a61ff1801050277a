"""Real rxe and siw devices in a QEMU guest that sees the host's files."""

from __future__ import annotations

import os
import socket
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ibpy._errors import InvalidArgument
from ibpy._text import format_size, in_range, quoted
from ibpy._values import parse_size
from ibpy.lab._errors import GuestCrash
from ibpy.lab._fabric import Fabric, lab_environment, option
from ibpy.lab._process import SBIN, Job, Signals
from ibpy.lab._progress import note
from ibpy.lab.soft._environment import without_fabric

if TYPE_CHECKING:
    from ibpy.lab.vm._image import Image
    from ibpy.lab.vm._kernel import Source
    from ibpy.lab.vm._qemu import Machine

_BOOTS = 3
_MIN_MEMORY = 256 << 20
_EMULATOR_BUG = "int3: "  # QEMU 7.2 ran stale code while the kernel was patching itself


@dataclass(frozen=True, kw_only=True)
class VM(Fabric):
    """Runs the command as root. Only its writes to the current and the shared folders last."""

    guests: int = option(1, "2 runs COMMAND in two guests that are wired together.")
    cpus: int = option(2, "CPUs for each guest.")
    memory: str = option("4G", "Memory for each guest.")
    accel: Literal["auto", "kvm", "tcg"] = option("auto", "auto takes KVM if a trial boot works.")
    kernel: Path | None = option(None, "Boot this vmlinuz instead of a packaged one.")  # noqa: RUF009
    modules: Path | None = option(None, "Its modules, if not in /lib/modules/RELEASE.")  # noqa: RUF009
    rerun: bool = option(False, 'Run COMMAND again after the emulator\'s "int3" crash.')

    def __post_init__(self) -> None:
        in_range("guests", self.guests, 1, 2)
        in_range("cpus", self.cpus, 1, 255)
        if parse_size(self.memory, "memory") < _MIN_MEMORY:
            raise InvalidArgument(
                f"memory must be at least {format_size(_MIN_MEMORY)}, not {quoted(self.memory)}"
            )
        if self.accel not in ("auto", "kvm", "tcg"):
            raise InvalidArgument(f"accel must be auto, kvm or tcg, not {quoted(self.accel)}")
        if self.modules and not self.kernel:
            raise InvalidArgument("modules belong to a kernel; give --kernel as well")

    def _run(self, job: Job, signals: Signals) -> int:
        from ibpy.lab.vm._bytecode import compile_missing
        from ibpy.lab.vm._guest import Run

        machine = self._machine(job)
        environments = [self._environment(job, machine, n) for n in range(self.guests)]
        compile_missing()
        boots = 0
        while True:
            boots += 1
            attempt = Run(job, signals, self._set_up_command())
            try:
                with ExitStack() as stack:
                    return attempt.run(self._wired(machine, stack), environments)
            except GuestCrash as crash:
                if _EMULATOR_BUG not in crash.console or boots == _BOOTS:
                    raise
                if attempt.started and not self.rerun:
                    hint = "That is a rare bug of QEMU's emulation; --rerun starts again after it."
                    raise GuestCrash(f"{crash}\n{hint}", crash.console) from None
                note('the guest met the emulator\'s "int3" bug; booting again')

    def _machine(self, job: Job) -> Machine:
        from ibpy.lab.vm import _kernel, _qemu

        shares = _shares(job)
        programs = _qemu.Programs.find()
        source = _kernel.choose(
            self.kernel and Path(self.kernel), self.modules and Path(self.modules)
        )
        machine = _qemu.Machine(
            programs=programs,
            image=self._image(source),
            kvm=self.accel == "kvm",
            cpus=self.cpus,
            memory=parse_size(self.memory),
        )
        kvm = _qemu.kvm_works(machine) if self.accel == "auto" else machine.kvm
        return replace(machine, kvm=kvm, shares=shares)

    def _image(self, source: Source) -> Image:
        from ibpy.lab.vm._image import prepare

        return prepare(source)

    def _set_up_command(self) -> list[str]:
        return []

    def _wired(self, machine: Machine, stack: ExitStack) -> list[Machine]:
        if self.guests == 1:
            return [machine]
        # rxe and siw get a wire each, so that an address names one device.
        wires = [[stack.enter_context(end).fileno() for end in socket.socketpair()] for _ in "rs"]
        return [replace(machine, number=n, wires=[ends[n] for ends in wires]) for n in (0, 1)]

    def _environment(self, job: Job, machine: Machine, number: int) -> dict[str, str]:
        devices = ["rxe0", "rxe1"] if self.guests == 1 else ["rxe0"]
        variables = lab_environment("vm", devices + ["siw0"] * machine.image.has_siw)
        variables["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{SBIN}"
        variables["IBPY_LAB_EMULATED"] = str(int(not machine.kvm))
        variables["PYTHONDONTWRITEBYTECODE"] = ""  # or each process compiles everything again
        if self.guests == 2:
            variables["IBPY_LAB_GUEST"] = str(number)
            variables["IBPY_LAB_ADDRESS"] = f"192.0.2.{1 + number}"
            variables["IBPY_LAB_PEER"] = f"192.0.2.{2 - number}"
        return without_fabric(job.environment(variables))  # a soft lab would hide rxe


def _shares(job: Job) -> list[Path]:
    """The folders to mount for writing. Only a virtual environment is mounted inside another."""
    if refused := [folder for folder in job.share if _belongs_to_guest(folder)]:
        raise InvalidArgument(f"the guest has a {refused[0]} of its own; share another folder")
    folders = {folder for folder in (job.cwd, *job.share) if not _belongs_to_guest(folder)}
    shares = sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
    venv = Path(sys.prefix).resolve()
    return shares if folders.isdisjoint(venv.parents) else [*shares, venv]


def _belongs_to_guest(folder: Path) -> bool:
    return str(folder) in ("/", "/dev", "/run") or folder.parts[1] in ("proc", "sys")


FABRIC = VM
