"""The options, the marker, and running each test once on each device."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import pytest

from ibpy.testing._evidence import EVIDENCE, LeakWarning
from ibpy.testing._selection import selection
from ibpy.testing._summary import DEVICE_PROPERTY, Summary

_PARAMETER = "rdma_device_name"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rdma", "RDMA devices (ibpy)")
    group.addoption(
        "--rdma-device",
        action="append",
        default=[],
        metavar="NAME",
        help="Run RDMA tests on this device (may be repeated). "
        "Default: each usable device, or else the embedded soft0.",
    )
    group.addoption(
        "--rdma-required",
        action="store_true",
        help="Fail if there is no real device, or if no RDMA test ran.",
    )
    group.addoption(
        "--rdma-table",
        action="store_true",
        help="End with a table of each RDMA test's outcome on each device.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        'rdma(*needs): an RDMA test, skipped on a device that lacks a need such as "ud", '
        '"atomics", "rdma_cm", "sa", "tun" or "real"',
    )
    if not hasattr(config, "workerinput"):  # under xdist, only the controller sees every result
        config.pluginmanager.register(Summary(config))


def _is_asked_for(config: pytest.Config) -> bool:
    return bool(config.getoption("rdma_required") or config.getoption("rdma_device"))


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    if _is_asked_for(session.config):
        chosen = selection(session.config)
        if session.config.getoption("rdma_required") and not chosen.has_real_device:
            reasons = chosen.remarks or [f"{chosen.devices[0]} is the embedded device"]
            message = f"--rdma-required needs a real device; {'; '.join(reasons)}"
            pytest.exit(message, pytest.ExitCode.TESTS_FAILED)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("rdma") and _PARAMETER not in metafunc.fixturenames:
        metafunc.fixturenames.insert(0, _PARAMETER)
    if _PARAMETER in metafunc.fixturenames:
        devices = selection(metafunc.config).devices
        metafunc.parametrize(_PARAMETER, devices, indirect=True, scope="session")


def pytest_itemcollected(item: pytest.Item) -> None:
    """A fixture of ours brings the marker, for `-m rdma`, and the marker brings the device."""
    if not isinstance(item, pytest.Function):
        return
    if item.get_closest_marker("rdma"):
        # First, so that the user's fixtures see the device. In a new list, for the old is shared.
        missing = [name for name in (_PARAMETER, "rdma_device") if name not in item.fixturenames]
        item.fixturenames = missing + item.fixturenames
    elif _PARAMETER in item.fixturenames:
        item.add_marker("rdma")
    else:
        return
    device = _device_of(item) or selection(item.config).devices[0]  # a TestCase has no parameters
    item.user_properties.append((DEVICE_PROPERTY, device))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Faults on rxe go last. A link that was down can leave the device without rdma_cm for good."""

    def disturbs_rxe(item: pytest.Item) -> bool:
        on_rxe = (_device_of(item) or "").startswith("rxe")
        return on_rxe and "faults" in getattr(item, "fixturenames", ())

    items.sort(key=disturbs_rxe)


def pytest_report_collectionfinish(
    config: pytest.Config, items: Sequence[pytest.Item]
) -> list[str]:
    """Ends the header. Any earlier, and a run without RDMA tests would look for devices too."""
    if any(item.get_closest_marker("rdma") for item in items):
        return selection(config).describe()
    return []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if not report.passed and EVIDENCE in item.stash:
        evidence = item.stash[EVIDENCE]
        del item.stash[EVIDENCE]  # the traceback holds the test's objects, which is no leak
        if report.failed and report.when != "teardown":  # by then the device is closed
            report.sections.append(("RDMA state", "\n".join(evidence.describe())))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    yield
    if isinstance(item, pytest.Function) and EVIDENCE in item.stash:
        evidence = item.stash[EVIDENCE]
        del item.stash[EVIDENCE]
        # The fixtures have been torn down, but pytest would hold their values a little longer.
        item.funcargs.update({name: None for name in item.funcargs if name != "request"})
        if leaks := evidence.leaks():
            message = f"{item.name} left open, and still refers to: {', '.join(leaks)}"
            item.warn(LeakWarning(message))


def _device_of(item: pytest.Item) -> str | None:
    return item.callspec.params.get(_PARAMETER) if hasattr(item, "callspec") else None
