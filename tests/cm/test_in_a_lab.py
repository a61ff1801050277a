"""The embedded device has rdma_cm only in a lab, so the tests that need it run again in one."""

import re
import subprocess
import sys

import pytest

from tests.lab.commands import LAB_RUN
from tests.lab.soft.support import without_rdma_cm

FILES = "tests/cm", "tests/paths", "tests/sa/test_routes.py", "tests/transfer"
LONG = "thousands or leaks_nothing"


@without_rdma_cm
@pytest.mark.parametrize(
    "chosen", [f"not ({LONG})", pytest.param(LONG, marks=pytest.mark.soak)], ids=["short", "long"]
)
def test_the_rdmacm_provider_on_the_embedded_device(pytestconfig, chosen):
    options = "-q", "-pno:cacheprovider", "-m", "rdma and not guest and not soak"
    selection = "-k", f"not socket and ({chosen})", *FILES
    command = *LAB_RUN, "--on", "soft", "--", sys.executable, "-m", "pytest", *options, *selection
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"soft0: [1-9]\d* ran, 0 skipped", result.stdout)
