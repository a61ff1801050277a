"""An engine when its process forks or exits."""

import subprocess
import sys

import pytest

from ibpy.completion import STRATEGIES
from ibpy.lab.soft import SoftFabric

FORKS_AND_NEVER_CLOSES = """
import os, sys, ibpy
from tests.completion.rig import End, exchange

device = ibpy.open("soft0")
a, b = (End(device, strategy=sys.argv[1]) for _ in "ab")
for end, peer in (a, b), (b, a):
    end.qp.connect(peer.qp.endpoint)
    end.engine.start()
exchange(a, b, 10)
if not (child := os.fork()):
    a.engine.close()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
exchange(a, b, 20)
a.send(10**9)
b.await_received(100)
"""


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_child_cannot_stop_it_and_exit_under_load_is_quiet(strategy):
    with SoftFabric.create() as fabric, fabric.activated():
        command = [sys.executable, "-W", "ignore", "-c", FORKS_AND_NEVER_CLOSES, strategy]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")
