import subprocess
from contextlib import ExitStack

import pytest

from ibpy.lab.soft import SoftFabric
from tests.bench.command import CQ
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture
def soft(monkeypatch):
    """A fabric of the test's own, which the processes that it starts will use."""
    with SoftFabric.create() as fabric:
        for name, value in fabric.environment().items():
            monkeypatch.setenv(name, value)
        yield fabric


@pytest.fixture
def start(soft, tmp_path):
    """Starts `ibpy bench cq` in an empty folder. Whatever still runs at the end is killed."""
    with ExitStack() as stack:

        def started(*arguments, launcher=(), **options):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = subprocess.Popen(
                [*launcher, *CQ, *arguments], cwd=tmp_path, **pipes, **options
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield started
