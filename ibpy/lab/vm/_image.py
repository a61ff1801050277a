"""The kernel and modules that a guest boots, and the cache that keeps them.

An entry is made under another name and renamed when whole, and is checked against its manifest
on every use. It holds no absolute path, so the cache can be saved and restored elsewhere.
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ibpy.lab._errors import LabError
from ibpy.lab._process import find_program, run_tool
from ibpy.lab._progress import note
from ibpy.lab.vm._kernel import Kernel, Source, build_module, release_of

_FORMAT = 1
_NEEDED = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "veth", "rdma_rxe")
_WANTED = (
    "crc32_generic", "crc32c_generic", "virtio_net", "tun", "dummy", "sch_netem", "8021q",
    "ib_uverbs", "ib_umad", "rdma_ucm", "siw", "ib_ipoib",
)  # fmt: skip
_DECOMPRESSORS = {".xz": ("xz", "xz-utils"), ".zst": ("zstd", "zstd"), ".gz": ("gzip", "gzip")}


@dataclass(frozen=True)
class Image:
    folder: Path
    modules: list[str]
    """Files in `folder`, in the order in which they load."""
    has_siw: bool

    @property
    def kernel(self) -> Path:
        return self.folder / "vmlinuz"


_Fill = Callable[[Path, Path], Image]  # given a scratch folder, and the folder for the image


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("IBPY_CACHE") or Path(base, "ibpy")).absolute()


def prepare(source: Source) -> Image:
    """Returns the image from the cache, making it first if it is absent or damaged."""
    recipe = source.identity, _NEEDED, _WANTED
    return _cached("kernel", recipe, lambda scratch, to: _extract(source.fetch(scratch), to))


def with_module(image: Image, source: Source, code: Path) -> Image:
    """`image` with one more module, which is built from the folder `code` and named after it."""

    def add(scratch: Path, folder: Path) -> Image:
        headers = source.headers(scratch, release_of(image.kernel))
        module = build_module(headers, shutil.copytree(code, scratch / code.name))
        shutil.copytree(image.folder, folder, dirs_exist_ok=True)
        shutil.copy(module, folder)
        return replace(image, folder=folder, modules=[*image.modules, module.name])

    recipe = _checksums(image), [file.read_bytes() for file in sorted(code.iterdir())]
    return _cached(f"{code.name} module", recipe, add)


def _cached(what: str, recipe: object, fill: _Fill) -> Image:
    folder = cache_folder() / f"vm-{zlib.crc32(repr((_FORMAT, recipe)).encode()):08x}"
    if image := _load(folder):
        return image
    with _locked(folder.parent):
        if not _load(folder):
            note(f"preparing the guest's {what}, once, in {folder}")
            _make(fill, folder)
    if image := _load(folder):
        return image
    raise LabError(f"{folder} does not read back as it was written; set IBPY_CACHE to another disk")


def _load(folder: Path) -> Image | None:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        image = Image(folder, manifest["modules"], manifest["has_siw"])
        return image if manifest["checksums"] == _checksums(image) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _checksums(image: Image) -> list[int]:
    files = image.kernel, *(image.folder / name for name in image.modules)
    return [zlib.crc32(file.read_bytes()) for file in files]


@contextmanager
def _locked(cache: Path) -> Iterator[None]:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        lock = (cache / "lock").open("w")
    except OSError as error:
        raise LabError(
            f"cannot write to {cache} ({error.strerror}); set IBPY_CACHE to another folder"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note("waiting for another ibpy, which is preparing the guest's kernel")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _make(fill: _Fill, folder: Path) -> None:
    staging = folder.with_name("staging")
    shutil.rmtree(staging, ignore_errors=True)  # left by a run that was killed
    staging.mkdir()
    try:
        # The kernel's makefiles cannot work in a path with spaces.
        parent = "/var/tmp" if " " in str(staging) else staging
        with tempfile.TemporaryDirectory(prefix="ibpy-", dir=parent) as scratch:
            image = fill(Path(scratch), staging)
        manifest = {
            "modules": image.modules,
            "has_siw": image.has_siw,
            "checksums": _checksums(image),
        }
        (staging / "manifest.json").write_text(json.dumps(manifest))
        shutil.rmtree(folder, ignore_errors=True)
        staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _extract(kernel: Kernel, folder: Path) -> Image:
    """Copies the kernel, and the modules that the lab loads, uncompressed."""
    files: dict[str, list[str]] = {}  # for each module: its dependencies, deepest first, and itself
    for line in (kernel.modules / "modules.dep").read_text().splitlines():
        file, _, dependencies = line.partition(":")
        files[_module_name(file)] = [*reversed(dependencies.split()), file]
    if (built_in := kernel.modules / "modules.builtin").exists():
        files |= {_module_name(file): [] for file in built_in.read_text().split()}
    if missing := [name for name in _NEEDED if name not in files]:
        raise LabError(f"the kernel lacks {', '.join(missing)}; name another with --kernel")

    order = dict.fromkeys(file for name in _WANTED + _NEEDED for file in files.get(name, ()))
    image = Image(folder, [f"{_module_name(file)}.ko" for file in order], has_siw="siw" in files)
    shutil.copyfile(kernel.image, image.kernel)
    for file, name in zip(order, image.modules, strict=True):
        (folder / name).write_bytes(_uncompressed(kernel.modules / file))
    return image


def _module_name(file: str) -> str:
    return Path(file).name.partition(".")[0].replace("-", "_")


def _uncompressed(file: Path) -> bytes:
    if file.suffix not in _DECOMPRESSORS:
        return file.read_bytes()
    return run_tool(find_program(*_DECOMPRESSORS[file.suffix]), "-dc", file)
