import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import ibpy.lab

pytest_plugins = ["pytester"]

SHARED = Path(__file__).absolute().parents[2] / "shared"
LAB = ibpy.lab.current()

settings.register_profile(
    "ibpy",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=15 if LAB and LAB.emulated else 100,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("ibpy")


def pytest_configure():
    # A shell starts a background job with SIGINT ignored, and several tests press Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Likewise SIGHUP under nohup. Children do not inherit a handler, as they do SIG_IGN.
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("guest") and not (LAB and LAB.name == "vm"):
        pytest.skip("runs in the guest: make test-guest")
    if item.get_closest_marker("soak") and "soak" not in item.config.option.markexpr:
        pytest.skip("too long for CI: make soak")


@pytest.fixture(scope="session")
def shared_file():
    """Finds a file that is kept beside the checkout, or skips the test."""

    def find(name):
        if not (SHARED / name).exists():
            pytest.skip(f"{name} is not part of the repository, and is not in {SHARED}")
        return SHARED / name

    return find
