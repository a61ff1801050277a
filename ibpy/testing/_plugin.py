"""The options, the marker, and running each test once on each device."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import pytest

from ibpy.testing._evidence import EVIDENCE, LeakWarning
from ibpy.testing._selection import peer_of, selection
from ibpy.testing._summary import DEVICE_PROPERTY, Summary, add_note
from ibpy.testing._testbed import TESTBED, Testbed

_PARAMETER = "rdma_device_name"
_STILL_OPEN = "it cannot be made again while a process has it open"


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
        "--rdma-like",
        action="append",
        default=[],
        metavar="ADAPTER",
        help="Run RDMA tests on the embedded device, made to behave as this adapter "
        '(may be repeated): mlx5-roce, efa and so on, or "all".',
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
    group.addoption(
        "--rdma-captures",
        default="rdma-captures",
        metavar="DIR",
        help="Where a failed RDMA test leaves its pcap. Default: %(default)s.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        'rdma(*needs): an RDMA test, skipped on a device that lacks a need such as "ud", '
        '"atomics", "rdma_cm", "sa", "tun" or "real"',
    )
    config.stash[TESTBED] = testbed = Testbed(config)
    config.add_cleanup(testbed.close)
    if not hasattr(config, "workerinput"):  # under xdist, only the controller sees every result
        config.pluginmanager.register(Summary(config))


def _is_asked_for(config: pytest.Config) -> bool:
    return any(map(config.getoption, ("rdma_required", "rdma_device", "rdma_like")))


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
    """Faults on rxe go last, in case one costs it its rdma_cm and `_renew_rxe` cannot help."""

    def rank(item: pytest.Item) -> int:
        return 0 if not _uses_on_rxe(item, "faults") else 1 if _uses(item, "rdma_hosts") else 2

    items.sort(key=rank)


def pytest_report_collectionfinish(
    config: pytest.Config, items: Sequence[pytest.Item]
) -> list[str]:
    """Ends the header. Any earlier, and a run without RDMA tests would look for devices too."""
    if any(item.get_closest_marker("rdma") for item in items):
        return selection(config).describe()
    return []


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """The outermost, so that waiting for another worker counts against no test's time limit."""
    testbed = item.config.stash[TESTBED]
    testbed.lock.acquire(exclusive=_uses(item, "faults") or _uses_on_rxe(item, "rdma_hosts"))
    try:
        return (yield)
    finally:
        testbed.end()
        testbed.lock.release()


def pytest_runtest_setup(item: pytest.Item) -> None:
    if device := dict(item.user_properties).get(DEVICE_PROPERTY):
        item.config.stash[TESTBED].begin(str(device))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    if (testbed := item.config.stash[TESTBED]).device:
        testbed.heal_afterwards()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    testbed, lines = item.config.stash[TESTBED], []
    if not report.passed and EVIDENCE in item.stash:
        evidence = item.stash[EVIDENCE]
        del item.stash[EVIDENCE]  # the traceback holds the test's objects, which is no leak
        if report.failed and report.when != "teardown":  # by then the device is closed
            lines = list(evidence.describe())
    if report.failed and testbed.device:
        from ibpy.testing._postmortem import describe

        folder = item.config.invocation_params.dir / item.config.getoption("rdma_captures")
        lines += describe(testbed, item.nodeid, folder)
        report.sections.append(("RDMA state", "\n".join(lines)))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    try:
        yield
        _warn_of_leaks(item)
    finally:
        _renew_rxe(item)


def _warn_of_leaks(item: pytest.Item) -> None:
    if isinstance(item, pytest.Function) and EVIDENCE in item.stash:
        evidence = item.stash[EVIDENCE]
        del item.stash[EVIDENCE]
        # The fixtures have been torn down, but pytest would hold their values a little longer.
        item.funcargs.update({name: None for name in item.funcargs if name != "request"})
        if leaks := evidence.leaks():
            message = f"{item.name} left open, and still refers to: {', '.join(leaks)}"
            item.warn(LeakWarning(message))


def _renew_rxe(item: pytest.Item) -> None:
    """On some kernels, an rxe whose link was down has lost rdma_cm until it is made again."""
    testbed = item.config.stash[TESTBED]
    if not (testbed.lock.exclusive and (testbed.device or "").startswith("rxe")):
        return
    from ibpy.lab._internal import renew_rxe

    name = str(testbed.device).partition(":")[0]
    for device in filter(None, [name, peer_of(name)]):
        if renew_rxe(device):
            testbed.without_rdma_cm.discard(device)
        elif device not in testbed.without_rdma_cm:
            testbed.without_rdma_cm.add(device)
            add_note(item, f"{device} has no rdma_cm since port_down(): {_STILL_OPEN}")


def _device_of(item: pytest.Item) -> str | None:
    return item.callspec.params.get(_PARAMETER) if hasattr(item, "callspec") else None


def _uses(item: pytest.Item, fixture: str) -> bool:
    return fixture in getattr(item, "fixturenames", ())


def _uses_on_rxe(item: pytest.Item, fixture: str) -> bool:
    return _uses(item, fixture) and (_device_of(item) or "").startswith("rxe")
