"""Choosing a kernel, and the cache."""

import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ibpy.lab import LabError
from ibpy.lab.vm import _image, _kernel
from tests.lab.commands import write_program


class CountingSource:
    identity = "counting"

    def __init__(self, kernel):
        self.kernel, self.fetches = kernel, 0

    def fetch(self, scratch):
        self.fetches += 1
        return self.kernel


def entries(cache):
    return sorted(path.name[:3] for path in cache.iterdir() if path.is_dir())


def test_modules_load_after_their_dependencies(toy_kernel, cache):
    image = _image.prepare(_kernel.choose(toy_kernel.image, toy_kernel.modules))
    assert image.modules == ["ib_core.ko", "ib_uverbs.ko", "rdma_rxe.ko"]
    assert not image.has_siw


def test_runs_side_by_side_prepare_once(toy_kernel, cache):
    source = CountingSource(toy_kernel)
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(_image.prepare, [source] * 4))
    assert source.fetches == 1
    assert images == images[:1] * 4


def test_a_cache_can_be_restored_elsewhere(toy_kernel, cache, tmp_path, monkeypatch):
    source = CountingSource(toy_kernel)
    _image.prepare(source)
    monkeypatch.setenv("IBPY_CACHE", str(cache.rename(tmp_path / "new place")))
    assert _image.prepare(source).kernel.read_bytes() == toy_kernel.image.read_bytes()
    assert source.fetches == 1


@pytest.mark.parametrize("name", ["vmlinuz", "rdma_rxe.ko", "manifest.json"])
@pytest.mark.parametrize("damage", [None, b"", b"[]"])
def test_a_damaged_entry_is_made_again(toy_kernel, cache, name, damage):
    source = CountingSource(toy_kernel)
    file = _image.prepare(source).folder / name
    whole = file.read_bytes()
    file.unlink() if damage is None else file.write_bytes(damage)
    _image.prepare(source)
    assert (source.fetches, file.read_bytes()) == (2, whole)


def test_a_preparation_that_is_killed_leaves_nothing_in_use(toy_kernel, cache):
    script = """if True:
        import os, sys, pathlib
        from ibpy.lab.vm import _image, _kernel
        _image._uncompressed = lambda file: os.kill(os.getpid(), 9)
        _image.prepare(_kernel.choose(*map(pathlib.Path, sys.argv[1:])))"""
    files = toy_kernel.image, toy_kernel.modules
    assert subprocess.call([sys.executable, "-c", script, *files]) == -9
    assert entries(cache) == ["sta"]
    image = _image.prepare(_kernel.choose(*files))
    assert (image.folder / "rdma_rxe.ko").read_text() == "rdma_rxe"
    assert entries(cache) == ["vm-"]


def test_a_rebuilt_kernel_is_not_taken_from_the_cache(toy_kernel, cache):
    files = toy_kernel.image, toy_kernel.modules
    _image.prepare(_kernel.choose(*files))
    (toy_kernel.modules / "rdma_rxe.ko").write_text("patched")
    image = _image.prepare(_kernel.choose(*files))
    assert (image.folder / "rdma_rxe.ko").read_text() == "patched"


def test_a_kernel_that_lacks_a_module_is_refused(toy_kernel, cache):
    (toy_kernel.modules / "modules.dep").write_text("")
    with pytest.raises(LabError, match="the kernel lacks rdma_rxe"):
        _image.prepare(_kernel.choose(toy_kernel.image, toy_kernel.modules))
    assert entries(cache) == []


def test_a_kernel_names_its_own_modules(toy_kernel):
    with pytest.raises(LabError, match="/lib/modules/9.9.0-toy has no modules.dep"):
        _kernel.choose(toy_kernel.image, None)


def test_a_file_that_is_no_kernel_is_refused(toy_kernel):
    with pytest.raises(LabError, match="not an x86 kernel image"):
        _kernel.choose(toy_kernel.modules / "modules.dep", None)


def test_a_cache_that_cannot_be_written_names_the_way_out(toy_kernel, monkeypatch):
    monkeypatch.setenv("IBPY_CACHE", str(toy_kernel.image / "below a file"))
    with pytest.raises(LabError, match="set IBPY_CACHE"):
        _image.prepare(CountingSource(toy_kernel))


@pytest.mark.parametrize(
    ("system", "source"),
    [
        ({"ID": "debian"}, _kernel.Debian),
        ({"ID": "ubuntu", "ID_LIKE": "debian"}, _kernel.Ubuntu),
        ({"ID": "linuxmint", "ID_LIKE": "ubuntu debian"}, _kernel.Ubuntu),
    ],
)
def test_the_system_chooses_the_packages(system, source, monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: system)
    assert type(_kernel.choose(None, None)) is source


def test_another_system_is_told_to_bring_a_kernel(monkeypatch):
    monkeypatch.setattr(platform, "freedesktop_os_release", lambda: {"NAME": "Fedora Linux"})
    with pytest.raises(LabError, match="this is Fedora Linux; .* --kernel"):
        _kernel.choose(None, None)


@pytest.mark.parametrize("source", [_kernel.Debian, _kernel.Ubuntu])
def test_empty_package_lists_name_the_fix(source, mocks, cache):
    write_program(mocks / "apt-cache", "#!/bin/sh\necho 'E: No packages found' >&2; exit 100")
    with pytest.raises(LabError, match="run `sudo apt-get update`"):
        _image.prepare(source("any"))


@pytest.mark.parametrize(("lib", "has_extra"), [("lib", True), ("usr/lib", False)])
def test_ubuntus_packages(real_image, mocks, cache, tmp_path, lib, has_extra):
    """Debian's files, repacked as Ubuntu splits and compresses its own. Only apt is a mock."""
    release = "6.8.0-51-generic"
    image, base, extra = (f"linux-{p}-{release}" for p in ("image", "modules", "modules-extra"))
    trees = tmp_path / "trees"
    (trees / image / "boot").mkdir(parents=True)
    shutil.copy(real_image.kernel, trees / image / f"boot/vmlinuz-{release}")
    for name in real_image.modules:
        package = extra if has_extra and name in ("rdma_rxe.ko", "siw.ko") else base
        folder = trees / package / lib / "modules" / release / "kernel"
        folder.mkdir(parents=True, exist_ok=True)
        packed = folder / f"{name}.zst"
        subprocess.run(["zstd", "-q1", real_image.folder / name, "-o", packed], check=True)
    built_in = [name for name in _image._NEEDED if f"{name}.ko" not in real_image.modules]
    (trees / base / lib / "modules" / release / "modules.builtin").write_text(
        "".join(f"kernel/{name}.ko\n" for name in built_in)
    )
    for tree in trees.iterdir():
        (tree / "DEBIAN").mkdir(mode=0o755)
        (tree / "DEBIAN/control").write_text(
            f"Package: {tree.name}\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\n"
        )
    depends = [image, *[extra] * has_extra, "linux-firmware", "intel-microcode"]
    listing = "linux-image-generic\n" + "".join(f"  Depends: {name}\n" for name in depends)
    write_program(mocks / "apt-cache", f"#!/bin/sh\nprintf '{listing}'")
    write_program(mocks / "apt-get", f'#!/bin/sh\ndpkg-deb -Znone -b "{trees}/$3" "$3.deb"')

    made = _image.prepare(_kernel.Ubuntu("ubuntu 24.04"))

    assert made.has_siw
    assert sorted(made.modules) == sorted(real_image.modules)
    assert made.modules.index("ib_core.ko") < made.modules.index("rdma_rxe.ko")
    for name in "vmlinuz", *made.modules:
        assert (made.folder / name).read_bytes() == (real_image.folder / name).read_bytes()
