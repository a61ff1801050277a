"""Where the guest's kernel comes from: the distribution's packages, or the user's own files."""

from __future__ import annotations

import os
import platform
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ibpy.lab._errors import LabError
from ibpy.lab._process import find_program, run_tool
from ibpy.lab._progress import step

_HEADER_PARTS = "linux-(headers|kbuild)"


@dataclass(frozen=True)
class Kernel:
    image: Path
    modules: Path
    """The folder that holds modules.dep."""


class Source(Protocol):
    @property
    def identity(self) -> str:
        """Changes when a kernel kept from this source should no longer be used."""

    def fetch(self, scratch: Path) -> Kernel: ...

    def headers(self, scratch: Path, release: str) -> Path:
        """The folder against which modules are built."""


def choose(image: Path | None, modules: Path | None) -> Source:
    if image:
        return OwnKernel.at(image, modules)
    try:
        system = platform.freedesktop_os_release()
    except OSError:
        system = {}
    family = [system.get("ID", ""), *system.get("ID_LIKE", "").split()]
    identity = f"{family[0]} {system.get('VERSION_ID', '')}"
    if "ubuntu" in family:  # first, since Ubuntu calls itself like Debian
        return Ubuntu(identity)
    if "debian" in family:
        return Debian(identity)
    raise LabError(
        f"ibpy fetches a kernel on Debian and Ubuntu, but this is {system.get('NAME', 'neither')}; "
        "name one that has rdma_rxe and 9p with --kernel /boot/vmlinuz-RELEASE"
    )


@dataclass(frozen=True)
class OwnKernel:
    kernel: Kernel

    @classmethod
    def at(cls, image: Path, modules: Path | None) -> OwnKernel:
        release = release_of(image)
        modules = modules or Path("/lib/modules", release)
        if not (modules / "modules.dep").is_file():
            raise LabError(
                f"{modules} has no modules.dep; point --modules at the folder that "
                f"`make modules_install` or your package filled for {release}"
            )
        return cls(Kernel(image.resolve(), modules.resolve()))

    @property
    def identity(self) -> str:
        files = self.kernel.image, *sorted(self.kernel.modules.rglob("*.ko*"))
        return repr([(str(file), file.stat().st_mtime_ns, file.stat().st_size) for file in files])

    def fetch(self, scratch: Path) -> Kernel:
        return self.kernel

    def headers(self, scratch: Path, release: str) -> Path:
        folder = self.kernel.modules / "build"
        if not (folder / "Makefile").is_file():
            raise LabError(f"{folder} does not lead to the kernel's headers; install those")
        return folder


@dataclass(frozen=True)
class _Packaged:
    identity: str

    def headers(self, scratch: Path, release: str) -> Path:
        package = f"linux-headers-{release}"
        parts = [name for name in _dependencies(package) if re.match(_HEADER_PARTS, name)]
        src = _unpack(scratch, package, *parts) / "usr/src"
        # The unpacked headers name their common half by its installed path.
        makefile = src / package / "Makefile"
        makefile.write_text(makefile.read_text().replace("/usr/src/", f"{src}/"))
        return src / package


class Ubuntu(_Packaged):
    """The generic kernel. rxe and siw are in its modules or extra modules package."""

    def fetch(self, scratch: Path) -> Kernel:
        meta = "linux-image-generic"
        image = _dependency(meta, r"linux-image-\d")
        release = image.removeprefix("linux-image-")
        extra = [name for name in _dependencies(meta) if name.startswith("linux-modules-extra-")]
        return _indexed(_unpack(scratch, image, f"linux-modules-{release}", *extra), release)


class Debian(_Packaged):
    """The standard kernel, since the cloud one lacks rxe. Debian builds no siw, so we do."""

    def fetch(self, scratch: Path) -> Kernel:
        # Debian 12 offers 6.12 beside its default of 6.1, whose rxe is much weaker.
        flavour = "6.12-amd64" if _dependencies("linux-image-6.12-amd64") else "amd64"
        image = _dependency(f"linux-image-{flavour}", r"linux-image-\d")
        release = image.removeprefix("linux-image-")
        root = _unpack(scratch, image)
        modules = _modules(root, release)
        if not any(modules.rglob("siw.ko*")):
            headers = self.headers(scratch, release)
            built = build_module(headers, _siw_source(scratch, release), "CONFIG_RDMA_SIW=m")
            built.rename(modules / "kernel" / built.name)
        return _indexed(root, release)


def release_of(image: Path) -> str:
    """Reads the release from the header that the x86 boot protocol puts in a bzImage."""
    with image.open("rb") as file:
        header = file.read(0x10000)
    if len(header) >= 0x210 and header[0x202:0x206] == b"HdrS":
        (offset,) = struct.unpack_from("<H", header, 0x20E)
        if match := re.match(rb"[\w.+~-]+", header[0x200 + offset :]):
            return match[0].decode()
    raise LabError(f"{image} is not an x86 kernel image; --kernel takes a vmlinuz or a bzImage")


def build_module(headers: Path, folder: Path, *settings: str) -> Path:
    """Compiles the module that is named after `folder`, in that folder."""
    make, jobs = find_program("make", "make"), f"-j{len(os.sched_getaffinity(0))}"
    settings += "CONFIG_DEBUG_INFO_BTF_MODULES=", "KCFLAGS=-g0"
    with step(f"compiling {folder.name}"):
        run_tool(make, jobs, "-C", headers, f"M={folder}", *settings, "modules")
    return folder / f"{folder.name}.ko"


def _siw_source(scratch: Path, release: str) -> Path:
    tar = find_program("tar", "tar")
    find_program("xz", "xz-utils")
    package = "linux-source-" + ".".join(re.findall(r"\d+", release)[:2])
    archive = _unpack(scratch, package) / f"usr/src/{package}.tar.xz"
    with step("extracting the source of siw"):
        pattern = "*/drivers/infiniband/sw/siw"
        run_tool(tar, "-xf", archive, "--strip-components=4", "--wildcards", pattern, cwd=scratch)
    return scratch / "siw"


def _dependencies(package: str) -> list[str]:
    try:
        listing = run_tool(find_program("apt-cache", "apt"), "depends", package)
    except LabError:
        return []
    return re.findall(r"^\s*\|?Depends: (\S+)$", listing.decode(), re.MULTILINE)


def _dependency(package: str, pattern: str) -> str:
    for name in _dependencies(package):
        if re.match(pattern, name):
            return name
    raise LabError(f"apt does not know {package}; run `sudo apt-get update`, or use --kernel")


def _unpack(scratch: Path, *packages: str) -> Path:
    """Downloads packages into one tree. Nothing is installed, so this needs no root."""
    root = scratch / "root"
    for package in packages:
        with step(f"fetching {package}"):
            try:
                run_tool(find_program("apt-get", "apt"), "-qq", "download", package, cwd=scratch)
            except LabError as error:
                raise LabError(f"{error}; run `sudo apt-get update` and try again") from None
            (archive,) = scratch.glob("*.deb")
            run_tool(find_program("dpkg-deb", "dpkg"), "-x", archive, root)
            archive.unlink()
    return root


def _modules(root: Path, release: str) -> Path:
    for folder in root / "lib/modules" / release, root / "usr/lib/modules" / release:
        if (folder / "kernel").is_dir():
            return folder
    raise LabError(f"the packages of kernel {release} hold no modules; use --kernel")


def _indexed(root: Path, release: str) -> Kernel:
    modules = _modules(root, release)
    with step("indexing the modules"):
        run_tool(find_program("depmod", "kmod"), "-b", modules.parents[2], release)
    return Kernel(root / f"boot/vmlinuz-{release}", modules)
