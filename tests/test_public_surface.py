"""Programs written against a release keep working: the public surface only grows."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def broken(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    from public_surface import broken

    return lambda old, new: bool(list(broken([old], {new})))


def test_all_that_was_released_is_still_there():
    command = [sys.executable, SCRIPTS / "public_surface.py"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "new",
    [
        "def f(a, b=1, d=0, *, c=2)",
        "def f(a, b=1, *, d=0, c=2)",
        "def f(a=0, b=1, *, c=2)",
        "def f(a, b=1, c=2, **more)",
    ],
)
def test_a_signature_may_grow(broken, new):
    assert not broken("def f(a, b=1, *, c=2)", new)


@pytest.mark.parametrize(
    "new",
    [
        "def g(a, b=1, *, c=2)",
        "async def f(a, b=1, *, c=2)",
        "def f(a, d=0, b=1, *, c=2)",
        "def f(a, *, b=1, c=2)",
        "def f(a, /, b=1, *, c=2)",
        "def f(a, b=3, *, c=2)",
        "def f(a, b=1, *, c)",
        "def f(a, b=1, *, c=2, d)",
        "def f(a, b=1)",
    ],
)
def test_a_change_that_breaks_a_call_is_found(broken, new):
    assert broken("def f(a, b=1, *, c=2)", new)


def test_a_changed_value_is_found(broken):
    assert broken("ibpy.MTU.A = 1", "ibpy.MTU.A = 2")
