import os
import sys

import pytest


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest as another project would: in a process and a folder of its own."""
    for name in [name for name in os.environ if name.startswith("IBPY_")]:
        monkeypatch.delenv(name)

    def run(source, *options, on=None):
        pytester.makepyfile(test_it=source)
        lab = [sys.executable, "-m", "ibpy", "lab", "run", "--on", on, "--"] if on else []
        quick = "-p", "no:hypothesispytest", "-p", "no:cacheprovider"
        return pytester.run(*lab, sys.executable, "-m", "pytest", *quick, *options)

    return run
