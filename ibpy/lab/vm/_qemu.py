"""QEMU's command line, the initramfs that goes with it, and whether KVM works."""

from __future__ import annotations

import os
import platform
import re
import shlex
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from ibpy._runtime import deadline_after, time_left
from ibpy.lab._errors import LabError
from ibpy.lab._process import find_program, kill_daemon, spawn_daemon
from ibpy.lab._progress import note
from ibpy.lab.vm._image import Image, cache_folder

KVM_DEVICE = Path("/dev/kvm")
_HERE = Path(__file__).parent
_PROBE_TIMEOUT = 10
_PROBE_PASSED = "the guest runs"
# The host's programs may count on AVX2. With erms, libc picks copies that QEMU runs slowly.
_EMULATED_CPU = "Haswell-noTSX,-erms,check=off"


@dataclass(frozen=True)
class Programs:
    """What the lab needs from the host. `ip` and `rdma` run in the guest."""

    qemu: str
    busybox: str
    ip: str
    rdma: str

    @classmethod
    def find(cls) -> Programs:
        if platform.machine() != "x86_64":
            raise LabError(
                f"the guest runs this machine's own programs and must be x86-64, but this is "
                f"{platform.machine()}; use --on host or --on soft"
            )
        found = cls(
            qemu=find_program("qemu-system-x86_64", "qemu-system-x86"),
            busybox=find_program("busybox", "busybox-static"),
            ip=find_program("ip", "iproute2"),
            rdma=find_program("rdma", "iproute2"),
        )
        if _needs_loader(Path(found.busybox)):
            raise LabError(f"{found.busybox} is linked dynamically; install busybox-static")
        return found


@dataclass(frozen=True, kw_only=True)
class Machine:
    programs: Programs
    image: Image
    kvm: bool
    cpus: int
    memory: int
    shares: Sequence[Path] = ()
    number: int = 0
    wires: Sequence[int] = ()
    """Sockets whose other ends are network cards of the other guest."""

    def start(
        self, console: IO[bytes], port: int | None = None, probe: str = ""
    ) -> subprocess.Popen[bytes]:
        """Boots. `port` is the socket for the agent; a `probe` is printed in its place."""
        # A file without a name, so that not even SIGKILL leaves one behind.
        with tempfile.TemporaryFile() as initramfs:
            initramfs.write(self._initramfs(probe))
            initramfs.flush()
            return spawn_daemon(
                self._command(f"/proc/self/fd/{initramfs.fileno()}", port),
                pass_fds=[initramfs.fileno(), *self.wires, *([] if port is None else [port])],
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )

    def _command(self, initramfs: str, port: int | None) -> list[str]:
        kernel = "console=ttyS0 quiet oops=panic panic=-1 mitigations=off dummy.numdummies=0"
        if self.kvm:
            cpu = ["-accel", "kvm", "-cpu", "host"]
        else:
            cpu = ["-accel", "tcg,thread=multi", "-cpu", _EMULATED_CPU]
            kernel += f" tsc=reliable tsc_early_khz={_tsc_khz()} nokaslr maxcpus=1"
        command = [
            self.programs.qemu, *cpu, "-smp", str(self.cpus), "-m", f"{self.memory >> 20}M",
            "-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio",
            "-kernel", str(self.image.kernel), "-initrd", initramfs, "-append", kernel,
            "-virtfs", _share("host", Path("/")) + ",readonly=on",
        ]  # fmt: skip
        for n, folder in enumerate(self.shares):
            command += ["-virtfs", _share(f"share{n}", folder)]
        for n, wire in enumerate(self.wires):
            card = f"virtio-net-pci,netdev=wire{n},romfile=,mac=52:54:00:00:0{n}:0{self.number + 1}"
            command += ["-netdev", f"socket,id=wire{n},fd={wire}", "-device", card]
        if port is not None:
            command += ["-chardev", f"socket,id=agent,fd={port}", "-device", "virtio-serial-pci"]
            command[-1] += ",max_ports=2"
            command += ["-device", "virtserialport,chardev=agent"]
        return command

    def _initramfs(self, probe: str) -> bytes:
        settings = {
            "modules": " ".join(self.image.modules),
            "python": os.path.realpath(sys.executable),
            "venv": os.path.realpath(sys.prefix),
            "ip": self.programs.ip,
            "rdma": self.programs.rdma,
            "guest": str(self.number),
            "paired": "yes" if self.wires else "",
            "has_siw": "yes" if self.image.has_siw else "",
            "probe": probe,
        }
        script = "".join(f"{name}={shlex.quote(value)}\n" for name, value in settings.items())
        script += f"set -- {shlex.join(map(str, self.shares))}\n"
        files = {
            "init": (_HERE / "data/init").read_bytes(),
            "settings": os.fsencode(script),
            "agent.py": (_HERE / "_agent.py").read_bytes(),
            "bin/busybox": Path(self.programs.busybox).read_bytes(),
            **{name: (self.image.folder / name).read_bytes() for name in self.image.modules},
        }
        entries = [_cpio_entry(name, 0o100755, data) for name, data in files.items()]
        return b"".join([_cpio_entry("bin", 0o40755), *entries, _cpio_entry("TRAILER!!!", 0)])


def kvm_works(machine: Machine) -> bool:
    """Boots a guest to find out, since in some nested machines /dev/kvm opens but does not work.

    The answer is remembered until the host reboots, so a restored cache cannot bring a wrong one.
    """
    if not os.access(KVM_DEVICE, os.R_OK | os.W_OK):
        return False
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    answers = {f"{boot} works": True, f"{boot} fails": False}
    memo = cache_folder() / "kvm"
    with suppress(OSError, ValueError, KeyError):
        return answers[memo.read_text()]
    works = _boots(replace(machine, kvm=True))
    if not works:
        note(f"{KVM_DEVICE} cannot run a guest here, so the CPU is emulated, which is slower")
    with suppress(OSError):
        memo.write_text(f"{boot} {'works' if works else 'fails'}")
    return works


def read_console(console: IO[bytes]) -> str:
    written = os.pread(console.fileno(), os.fstat(console.fileno()).st_size, 0)
    return written.decode(errors="replace").replace("\r", "")


def _boots(machine: Machine) -> bool:
    with tempfile.TemporaryFile() as console:
        qemu = machine.start(console, probe=_PROBE_PASSED)
        try:
            deadline = deadline_after(_PROBE_TIMEOUT)
            while qemu.poll() is None and time_left(deadline):
                if "KVM internal error" in read_console(console):  # after which QEMU hangs
                    break
                time.sleep(0.05)
        finally:
            kill_daemon(qemu)
        return _PROBE_PASSED in read_console(console)


def _tsc_khz() -> int:
    """An emulated guest counts on the host's TSC, whose rate is half of the BogoMIPS.

    Measuring it on a busy host, a guest can get a clock that runs seven times too fast.
    """
    found = re.search(r"bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())
    return round(float(found[1]) * 500) if found else 0


def _share(tag: str, folder: Path) -> str:
    path = str(folder).replace(",", ",,")
    return f"local,mount_tag={tag},path={path},security_model=none,multidevs=remap"


def _cpio_entry(name: str, mode: int, data: bytes = b"") -> bytes:
    """The "newc" format, in which only the mode, the link count and two lengths matter here."""
    fields = 0, mode, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0
    head = f"070701{''.join(f'{field:08x}' for field in fields)}{name}\0".encode()
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)


def _needs_loader(program: Path) -> bool:
    """Whether an ELF program has a PT_INTERP header."""
    elf = program.read_bytes()
    start, size, count = struct.unpack_from("<Q14xHH", elf, 32)
    return any(struct.unpack_from("<I", elf, start + n * size) == (3,) for n in range(count))
