"""rdma-core's own tests. None may fail, and only what rxe lacks too may be skipped."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.lab.soft.support import need

FOLDER = Path("/usr/share/doc/rdma-core/tests")
FOR_ONE_VENDOR = re.compile("mlx5|efa|cuda")
MODULES = sorted(
    file.name.partition(".")[0]
    for file in FOLDER.glob("test_*.py*")
    if not FOR_ONE_VENDOR.search(file.name)
)
NOT_ON_RXE = re.compile(
    "xrc|DMTest|DeviceMemory|DmaBuf|FlowTest|OdpTest|ParentDomain|raw_qp|RSSTraffic|SharedPD|TMTest"
)


def outcomes(fabric, modules):
    if not MODULES:
        pytest.skip(f"python3-pyverbs has left no tests in {FOLDER}")
    runner = Path(__file__).with_name("rdma_core_runner.py")
    env = os.environ | fabric.environment() | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    command = need("/usr/bin/python3"), runner, FOLDER, "soft0", *modules
    output = subprocess.check_output(command, env=env, text=True, timeout=280)
    return json.loads(output.splitlines()[-1])


def test_the_verbs(fabric):
    found = outcomes(fabric, [name for name in MODULES if name != "test_rdmacm"])
    assert found["failed"] == {}
    assert {
        test: why for test, why in found["skipped"].items() if not NOT_ON_RXE.search(test)
    } == {}
    assert found["ran"] - len(found["skipped"]) >= 85


def test_rdma_cm(fabric):
    """On rxe these are skipped, because it names no interface in sysfs."""
    found = outcomes(fabric, ["test_rdmacm"])
    assert (found["failed"], found["skipped"]) == ({}, {})
    assert found["ran"] >= 10
