"""The plugin as another project meets it: pytest in a process and a folder of its own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from ibpy.lab.host import survey
from ibpy.testing._selection import Selection

DEBIANS_PACKAGES = Path("/usr/lib/python3/dist-packages")
PING = """
def test_ping(rc_pair):
    a, b = rc_pair
    inbox = b.pd.register(bytearray(4))
    b.qp.post_recv(inbox)
    a.qp.post_send(b"ping")
    b.recv_cq.wait(timeout=30)
    assert inbox.view == b"ping"
"""


@pytest.fixture
def no_real_device():
    if survey()[0]:
        pytest.skip("this machine has a real device")


def test_without_a_real_device_the_header_names_the_embedded_one(run, no_real_device):
    result = run(PING, "-v", "-W", "error")
    result.stdout.fnmatch_lines(
        ["rdma: tests run on soft0 (embedded)", "rdma: no real device: *", "*test_ping[[]soft0[]]*"]
    )
    result.assert_outcomes(passed=1)


def test_an_unrelated_run_loads_nothing_and_says_nothing(run):
    result = run("""
        import sys
        def test_it():
            loaded = {name.split(".")[1] for name in sys.modules if name.startswith("ibpy.")}
            assert loaded <= {"testing", "_errors"}
            assert "cffi" not in sys.modules
    """)
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*rdma*")


def test_each_named_device_gets_each_test_and_the_marker_selects_them(run):
    source = PING + "def test_unrelated(): assert False"
    result = run(source, "--rdma-device=soft0,soft1:1", "--rdma-device=soft0", "-m", "rdma")
    result.assert_outcomes(passed=2, deselected=1)


def test_a_wrong_name_is_wrong_usage(run):
    result = run(PING, "--rdma-device", "mlx9_9")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["ERROR: cannot run RDMA tests on mlx9_9: *"])


def test_a_wrong_name_in_the_environment_is_wrong_usage_too(run, monkeypatch):
    monkeypatch.setenv("IBPY_DEVICE", "mlx9_9")
    result = run(PING)
    assert result.ret != pytest.ExitCode.OK
    assert "cannot run RDMA tests on mlx9_9" in f"{result.stdout}{result.stderr}"


def test_required_fails_without_a_real_device_and_says_how_to_get_one(run, no_real_device):
    result = run(PING, "--rdma-required")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stderr.fnmatch_lines(["*--rdma-required needs a real device; *ibpy lab run*"])


@pytest.mark.parametrize(
    ("body", "status"), [("pass", 0), ("pytest.skip('no')", 1)], ids=["one ran", "all skipped"]
)
def test_required_fails_if_every_rdma_test_skipped(run, pytester, body, status):
    pytester.makeconftest("""
        from ibpy.testing._selection import Selection
        Selection.has_real_device = True
    """)
    source = f"import pytest\ndef test_plain(): pass\ndef test_rdma(rdma_device): {body}"
    result = run(source, "--rdma-required", "--rdma-device=soft0", "-n1")
    assert result.ret == status
    assert ("no RDMA test ran" in str(result.stdout)) == bool(status)


def test_unmet_needs_are_counted_and_tabled_under_xdist(run):
    source = """
        import pytest
        @pytest.mark.rdma("UD", "atomics")
        @pytest.mark.parametrize("size", [1, 2])
        def test_met(rdma_device, size): pass
        @pytest.mark.rdma("rdma_cm")
        def test_marker_alone(): assert False
        def test_sa(sa_client): assert False
        @pytest.mark.xfail(reason="a quirk")
        def test_quirk(rdma_device): assert False
        @pytest.mark.rdma("udp")
        def test_typo(rdma_device): pass
    """
    result = run(source, "--rdma-device=soft0", "--rdma-table", "-n2")
    result.assert_outcomes(passed=2, skipped=2, xfailed=1, errors=1)
    result.stdout.fnmatch_lines(["*'udp' is not one of *ud, *"])
    result.stdout.re_match_lines(
        [
            r"soft0 +test",
            r"skipped \[1\] +test_it.py::test_marker_alone$",
            r"holds +test_it.py::test_met\[1\]$",
            r"holds +test_it.py::test_met\[2\]$",
            r"deviates \[2\] +test_it.py::test_quirk$",
            r"skipped \[3\] +test_it.py::test_sa$",
            r"FAILS +test_it.py::test_typo$",
            r"\[1\] .*rdma_cm does not know soft0",
            r"\[2\] a quirk",
            r"rdma: tests run on soft0 \(embedded\)",
            r"soft0: 4 ran, 2 skipped",
        ]
    )


def test_a_failure_shows_states_and_counters(run):
    source = PING + "    a.qp.modify(__import__('ibpy').QPState.ERR)\n    assert False"
    result = run(source, "--rdma-device=soft0")
    result.assert_outcomes(failed=1, warnings=0)
    result.stdout.fnmatch_lines(
        [
            "*- RDMA state -*",
            "*soft0*: ACTIVE",
            "RC QP *: ERR, peer QP 0x*",
            "RC QP *: RTS, peer QP 0x*",
            "counters: tx_packets +*",
        ]
    )


def test_only_an_object_that_outlives_its_test_is_a_leak(run):
    source = """
        import pytest
        kept = []
        @pytest.fixture
        def pd(rdma_device): return rdma_device.alloc_pd()
        def test_leaks(rdma_device): kept.append(rdma_device.create_cq(8))
        def test_closes(rdma_device):
            with rdma_device.alloc_pd() as pd: kept.append(pd)
        def test_drops(pd, ud_pair):
            cycle = [pd.alloc(8)]
            cycle.append(cycle)
            ud_pair.a.qp.post_recv(ud_pair.a.pd.alloc(64))
    """
    result = run(source, "--rdma-device=soft0", "-W", "error::ibpy.testing.LeakWarning")
    result.assert_outcomes(passed=3, errors=1)
    result.stdout.fnmatch_lines(["*LeakWarning: test_leaks[[]soft0[]] left open*CQ*"])


def test_the_sa_client_asks_a_real_subnet_manager(run):
    source = """
        def test_path(sa_client, rc_pair):
            assert sa_client.path("fe80::2:c903:0:51").sl == 5
    """
    run(source, on="ibsim").assert_outcomes(passed=1)


def test_pyverbs_gets_the_same_device(run, pytester):
    (pytester.path / "pyverbs").symlink_to(DEBIANS_PACKAGES / "pyverbs")
    if subprocess.run([sys.executable, "-c", "import pyverbs.device"]).returncode:
        pytest.skip("this Python cannot import the system's pyverbs")
    source = """
        def test_it(pyverbs_context, rdma_device):
            assert pyverbs_context.query_device().max_qp_wr == rdma_device.limits.max_qp_wr
    """
    run(source, on="soft").assert_outcomes(passed=1)
    run(source, "--rdma-device=soft0").assert_outcomes(skipped=1)


def test_without_libibverbs_tests_still_run_and_the_package_is_named(run, pytester, monkeypatch):
    (pytester.path / "libibverbs.so.1").write_text("not a library")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(pytester.path))
    result = run(PING)
    result.stdout.fnmatch_lines(["rdma: no real device: *install libibverbs1*"])
    result.assert_outcomes(passed=1)


def test_faults_on_rxe_go_last(pytester, monkeypatch):
    devices = Selection(["rxe0", "soft0"])
    monkeypatch.setattr("ibpy.testing._plugin.selection", lambda _: devices)
    pytester.makepyfile("def test_a(faults): ...\ndef test_b(rc_pair): ...")
    listing = pytester.runpytest_inprocess("--collect-only", "-q").outlines
    assert [line for line in listing if "::" in line][-1].endswith("test_a[rxe0]")


def test_the_examples_of_the_manual_pass(run, pytester, pytestconfig):
    programs = pytestconfig.rootpath / "examples/c"
    subprocess.run(["flock", ".", "make"], cwd=programs, check=True)
    for name in "server", "client":
        (pytester.path / name).symlink_to(programs / name)
    pages = (pytestconfig.rootpath / "docs" / name for name in ("testing.md", "labs.md"))
    blocks = re.findall(r"```python\n(.*?)```", "".join(map(Path.read_text, pages)), re.DOTALL)
    example = pytestconfig.rootpath / "examples/test_hello.py"
    result = run("\n".join(blocks), "--rdma-device=soft0", "test_it.py", example)
    result.assert_outcomes(passed=4, skipped=1)


def test_the_marker_alone_runs_a_test_on_each_device(run):
    source = """
        import ibpy, pytest
        @pytest.fixture
        def own():
            with ibpy.open() as device: yield device
        @pytest.fixture(scope="module")
        def too_early(): raise RuntimeError
        @pytest.mark.rdma("ud")
        def test_it(own, request): assert own.name in request.node.name
        @pytest.mark.rdma("real")
        def test_unmet(too_early): pass
        @pytest.mark.parametrize("way", [pytest.param("rdma", marks=pytest.mark.rdma), "tcp"])
        def test_ways(way, request):
            assert ("rdma_device" in request.fixturenames) == (way == "rdma")
    """
    result = run(source, "--rdma-device=soft0", "--rdma-device=soft1")
    result.assert_outcomes(passed=4, skipped=2)


def test_a_test_case_and_a_late_request_are_counted_and_may_keep_the_pair(run):
    source = """
        import pytest, unittest
        class TestIt(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def pair(self, rc_pair): self.a, self.b = rc_pair
            def test_it(self): self.a.qp.post_send(bytes(1000))
        def test_late(request): request.getfixturevalue("ud_pair")
    """
    result = run(source, "--rdma-device=soft0", "-W", "error::ibpy.testing.LeakWarning")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["soft0: 2 ran*"])
