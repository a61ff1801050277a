import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from ibpy.lab.soft import PortSpec, SoftFabric
from tests.lab.soft.support import need, open_ends

DEVICE_SOURCES = sorted(Path(__file__).parents[3].glob("native/soft/**/*.c"))


@pytest.fixture(scope="session")
def sanitized():
    """Builds a program with the device in it, under sanitizers, and returns its command.

    IBPY_SANITIZE=thread chooses ThreadSanitizer. With IBPY_AARCH64_ROOT, as scripts/check-aarch64
    sets it, the program is built for Arm instead, and runs under qemu-user.
    """
    sanitizers = os.environ.get("IBPY_SANITIZE", "address,undefined")
    gcc = need("gcc"), "-std=gnu11", "-Og", "-g", f"-fsanitize={sanitizers}"
    gcc += ("-fno-sanitize-recover=all",)
    # Sanitizers older than the kernel cannot cope with its address randomisation.
    launcher = [setarch, "-R"] if (setarch := shutil.which("setarch")) else []
    if launcher and subprocess.run([*launcher, "true"], capture_output=True).returncode:
        launcher = []
    if root := os.environ.get("IBPY_AARCH64_ROOT"):
        gcc = need("aarch64-linux-gnu-gcc"), "-std=gnu11", "-O2", f"--sysroot={root}"
        launcher = [need("qemu-aarch64"), "-L", root]
    # Not under pytest's own folder, which other users cannot enter.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        device = Path(folder, "device.o")
        subprocess.run([*gcc, "-r", *DEVICE_SOURCES, "-o", device], check=True)

        def build(name, sources, *options):
            program = Path(folder, name)
            subprocess.run(
                [*gcc, *sources, device, *options, "-pthread", "-o", program], check=True
            )
            program.chmod(0o755)
            return [*launcher, program]

        yield build


@pytest.fixture
def fabric():
    """A RoCE fabric of the test's own."""
    with SoftFabric.create() as fabric, fabric.activated():
        yield fabric


@pytest.fixture
def subnet(monkeypatch):
    """Two InfiniBand ports, in which `soft1` is a limited member of partition 0x10."""
    monkeypatch.delenv("SIM_HOST", raising=False)
    ports = [
        PortSpec(guid=0x21, lid=12, sm_lid=1, pkeys=[0xFFFF, 0x8010], mtu=2048),
        PortSpec(guid=0x31, lid=13, sm_lid=1, pkeys=[0xFFFF, 0x0010], mtu=2048),
    ]
    with SoftFabric.create(ports) as fabric, fabric.activated():
        yield fabric


@pytest.fixture
def ud(fabric):
    with open_ends("UD") as ends:
        yield ends


@pytest.fixture
def rc(fabric):
    with open_ends("RC") as ends:
        yield ends
