"""Words for `ibpy bench cq`, and waiting for it."""

import json
import sys

import pytest

CQ = [sys.executable, "-m", "ibpy", "bench", "cq"]
ONE_CELL = ["--layout=shared", "--strategy=napi", "--sender=each"]
BRIEFLY = ["--seconds=0.02", "--warmup=0", "--pings=5"]


def finished(process, status=0):
    """Its JSON document, or what it said on standard error if it printed none."""
    output, errors = process.communicate(timeout=120)
    assert process.returncode == status, errors
    return json.loads(output, parse_constant=pytest.fail) if output else errors
