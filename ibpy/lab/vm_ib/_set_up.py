"""A program that brings the subnet and ib0 up inside the guest, and keeps them up.

It takes the ibsim lab's options as JSON. It answers, also in JSON, with the variables that the
command needs or with why it could not.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from subprocess import Popen
from typing import Any

from ibpy._errors import Error
from ibpy._runtime import deadline_after, time_left
from ibpy.lab._errors import LabError
from ibpy.lab._fabric import lab_environment
from ibpy.lab._iproute import batch
from ibpy.lab._process import spawn_daemon
from ibpy.lab.ibsim import IBSim
from ibpy.lab.soft import SoftFabric

_TIMEOUT = 120
_CARRIER = Path("/sys/class/net/ib0/carrier")


def _bring_up(stack: ExitStack, options: dict[str, Any]) -> dict[str, str]:
    variables = dict(stack.enter_context(IBSim(**options).up()))
    with SoftFabric.attach(variables["IBPY_SOFT_FABRIC"]) as fabric:
        host = fabric.ports[:2][-1].settings().host
    bridge = spawn_daemon(
        [sys.executable, "-m", "ibpy.lab.vm_ib._bridge"],
        cwd=variables["IBPY_IBSIM_DIR"],
        env=os.environ | variables | {"SIM_HOST": host},
        stdout=sys.stderr,
    )
    _wait(bridge, _CARRIER.exists, "Linux made no ib0")
    batch("ip", "link set ib0 up")
    _wait(
        bridge,
        lambda: int(_CARRIER.read_text()),
        f"ib0 got no carrier; the first partition of {host} needs the flag `ipoib`",
    )
    return variables | lab_environment("vm-ib", ["soft0"])


def _wait(bridge: Popen[bytes], is_done: Callable[[], object], failure: str) -> None:
    deadline = deadline_after(_TIMEOUT)
    while not is_done():
        if bridge.poll() is not None:
            sys.exit("the bridge has stopped")  # The host then shows the console.
        if not time_left(deadline):
            raise LabError(failure)
        time.sleep(0.05)


def main() -> None:
    with ExitStack() as stack:
        answer: dict[str, object]
        try:
            answer = {"variables": _bring_up(stack, json.loads(sys.argv[1]))}
        except Error as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)
        signal.pause()


if __name__ == "__main__":
    main()
