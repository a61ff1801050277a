import os
import struct

import pytest

from ibpy.lab import LabError
from ibpy.lab.vm import _image, _kernel, _qemu


@pytest.fixture(scope="session")
def programs():
    try:
        return _qemu.Programs.find()
    except LabError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def real_image(programs):
    try:
        source = _kernel.choose(None, None)
    except LabError as error:
        pytest.skip(str(error))
    return _image.prepare(source)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IBPY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def mocks(tmp_path, monkeypatch):
    """A folder for programs that stand in for the system's."""
    monkeypatch.setenv("PATH", f"{tmp_path / 'mocks'}:{os.environ['PATH']}")
    return tmp_path / "mocks"


@pytest.fixture
def toy_kernel(tmp_path):
    """The files of a kernel that cannot boot, with all but rxe and its dependencies built in."""
    header = bytearray(0x400)
    header[0x202:0x206] = b"HdrS"
    struct.pack_into("<H", header, 0x20E, 0x100)
    header[0x300:0x318] = b"9.9.0-toy (nobody) #1\0\0\0"
    kernel = _kernel.Kernel(tmp_path / "vmlinuz", tmp_path / "modules")
    kernel.image.write_bytes(header)
    kernel.modules.mkdir()
    for name in "rdma_rxe", "ib_uverbs", "ib_core":
        (kernel.modules / f"{name}.ko").write_text(name)
    (kernel.modules / "modules.dep").write_text(
        "rdma_rxe.ko: ib_uverbs.ko ib_core.ko\nib_uverbs.ko: ib_core.ko\nib_core.ko:\n"
    )
    built_in = "virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "veth"
    (kernel.modules / "modules.builtin").write_text("".join(f"kernel/{n}.ko\n" for n in built_in))
    return kernel
