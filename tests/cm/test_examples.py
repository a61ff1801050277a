"""The examples, run as a newcomer would run them on two terminals."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab.soft.support import running

from .support import PATIENCE, address_of, soak_if_emulated

pytestmark = pytest.mark.rdma("rc")

ROOT = Path(__file__).parents[2]


def two_terminals(device, script, serve, call, *words):
    command = sys.executable, ROOT / "examples" / script
    with running(*command, serve, f"{address_of(device)}:0", stderr=subprocess.STDOUT) as server:
        address = server.stdout.readline().split()[-1]
        said = subprocess.check_output([*command, call, address, *words], text=True)
        if serve == "serve":
            server.terminate()
        return said, server.communicate(timeout=PATIENCE)[0]


@soak_if_emulated
def test_echo(rdma_device):
    said, served = two_terminals(rdma_device, "echo.py", "serve", "say", "hello", "wörld")
    assert said == "hello\nwörld\n"
    assert "connected through" in served
    assert served.count("\n") == 1


@soak_if_emulated
def test_numpy_write(rdma_device):
    said, served = two_terminals(rdma_device, "numpy_write.py", "receive", "send")
    assert said == "sent (512, 512), sum 34359607296\n"
    assert served == said.replace("sent", "received")


@soak_if_emulated
def test_rpc(rdma_device):
    assert two_terminals(rdma_device, "rpc.py", "serve", "call") == ("320 calls answered\n", "")


@soak_if_emulated
def test_kv_cache(rdma_device):
    said, served = two_terminals(rdma_device, "kv_cache.py", "serve", "use")
    assert (said, served) == ("stored and fetched 100 pages of float16\n", "")
