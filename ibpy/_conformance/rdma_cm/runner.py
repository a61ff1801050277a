"""Finds, builds and runs cases that are written in C against librdmacm.

A case names one thing that it needs:
    any             nothing more than rdma_cm
    infiniband_cm   InfiniBand's CM protocol, which RoCE has and iWARP has not
    roce, infiniband    that link layer
    two_devices     a device for each end
    lab_wire        a wire on which nobody else is, and no default route
    removable       devices that the test may remove
    opensm          the ibsim lab
    soak            more than a minute
"""

import hashlib
import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = sorted(HERE.glob("*.c"))
LIBRARIES = "-lrdmacm", "-libverbs", "-pthread"


def cases_in(sources):
    """What each case needs, by its name."""
    found = (re.findall(r"^CASE\((\w+),\s+(\w+)\)", file.read_text(), re.M) for file in sources)
    return {name: need for cases in found for name, need in cases}


def can_build():
    probe = "echo '#include <rdma/rdma_cma.h>' | cc -E -"
    return not subprocess.run(probe, shell=True, capture_output=True).returncode


def build(folder):
    """The program is kept, because an emulated guest takes long to compile."""
    text = b"".join(file.read_bytes() for file in sorted(HERE.glob("*.[ch]")))
    program = folder / f"cases-{hashlib.sha256(text).hexdigest()[:16]}"
    if not program.exists():
        folder.mkdir(parents=True, exist_ok=True)
        draft = program.with_suffix(f".{os.getpid()}")
        subprocess.run(["cc", "-std=gnu11", *SOURCES, *LIBRARIES, "-o", draft], check=True)
        draft.rename(program)
    return program


def run(command, env=None, **faults):
    """Runs a case, and does what it asks for. `faults` are its names `client` and `server`."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, env=env, stdin=pipe, stdout=pipe, stderr=pipe, text=True
    ) as case:
        try:
            for action in case.stdout:
                eval(action, faults)
                print(file=case.stdin, flush=True)
            errors = case.stderr.read()
            assert case.wait() == 0, errors
        finally:
            case.kill()
