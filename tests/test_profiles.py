"""The conformance suite, connections, transfers and the IP link on each adapter profile.

They run in a lab, where the embedded device has rdma_cm. On InfiniBand, IP also needs an SA.
"""

import re
import shutil
import subprocess
import sys

import pytest

import ibpy
from ibpy.lab._internal import ADAPTERS
from ibpy.lab.soft import SoftFabric
from tests.lab.commands import LAB_RUN
from tests.lab.soft.support import without_rdma_cm

pytestmark = without_rdma_cm

INFINIBAND = [name for name, adapter in ADAPTERS.items() if adapter.infiniband]
WITH_RC = [name for name, adapter in ADAPTERS.items() if "no_rc" not in adapter.traits]
ETHERNET_WITH_RC = [name for name in WITH_RC if name not in INFINIBAND]
CONNECTS = "tests/cm/test_connections.py::test_both_ends_get_a_ready_queue_pair"
PINGS = "tests/ipoib/test_link.py::test_ping_and_ping_6"
OWN_PAIR = "20_mb or any_way"

needs_opensm = pytest.mark.skipif(not shutil.which("ibsim"), reason="ibsim is not installed")


@pytest.fixture
def tests_run(pytestconfig, tmp_path):
    """Runs pytest, which must pass, and returns the devices and profiles on which a test ran."""

    def run(*arguments, lab=("--on", "soft")):
        options = "-q", f"-ocache_dir={tmp_path}", "-m", "rdma and not guest and not soak"
        command = sys.executable, "-m", "pytest", *options, f"--rdma-captures={tmp_path}"
        command = *((*LAB_RUN, *lab, "--") if lab else ()), *command, *arguments
        result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        if "/dev/net/tun is missing" in result.stdout or "need 'ip_link'" in result.stdout:
            pytest.skip("no IP link can be made here")
        return set(re.findall(r"^(\S+): [1-9]\d* ran", result.stdout, re.MULTILINE))

    return run


def test_the_conformance_suite_on_every_profile(tests_run):
    assert tests_run("ibpy/_conformance", "--rdma-like=all") == set(ADAPTERS)


def test_every_profile_with_rc_connects(tests_run):
    assert tests_run(CONNECTS, "--rdma-like=all") == set(WITH_RC)


def test_every_profile_with_rc_transfers(tests_run):
    chosen = "rows_and_a_notice or speaks_first"
    assert tests_run("tests/transfer", "-k", chosen, "--rdma-like=all") == set(WITH_RC)


def test_every_ethernet_profile_with_rc_carries_ip(tests_run):
    assert tests_run(PINGS, f"--rdma-like={','.join(ETHERNET_WITH_RC)}") == set(ETHERNET_WITH_RC)


@pytest.mark.soak
@pytest.mark.parametrize("adapter", WITH_RC)
def test_connections(tests_run, adapter):
    like = f"--rdma-like={adapter}"
    assert tests_run("tests/cm", like, "-k", "not socket") == {adapter}
    if "iwarp" not in ADAPTERS[adapter].traits:
        assert tests_run("tests/cm", like, lab=None) == {adapter}


@pytest.mark.soak
@pytest.mark.parametrize("adapter", WITH_RC)
def test_transfers(tests_run, adapter):
    assert tests_run("tests/transfer", f"--rdma-like={adapter}") == {adapter}


@pytest.mark.soak
@pytest.mark.parametrize("adapter", ETHERNET_WITH_RC)
def test_the_ip_link_on_ethernet(tests_run, adapter):
    assert tests_run("tests/ipoib", f"--rdma-like={adapter}") == {adapter}


@needs_opensm
def test_an_infiniband_profile_carries_ip(tests_run):
    assert tests_run(PINGS, lab=("--on", "ibsim", "--like", "hfi1")) == {"soft0"}


@needs_opensm
@pytest.mark.soak
@pytest.mark.parametrize("adapter", INFINIBAND)
@pytest.mark.parametrize("chosen", [OWN_PAIR, f"not ({OWN_PAIR})"], ids=["own", "shared"])
def test_the_ip_link_on_infiniband(tests_run, adapter, chosen):
    """A partition has room for one pair of the tests' addresses, so the shared pair runs alone."""
    lab = "--on", "ibsim", "--like", adapter
    assert tests_run("tests/ipoib/test_link.py", "-k", chosen, lab=lab) == {"soft0"}


def test_the_manual_lists_what_each_profile_lacks(pytestconfig):
    page = (pytestconfig.rootpath / "docs/limits.md").read_text()
    for adapter in ADAPTERS:
        row = re.search(rf"^\| `{adapter}` \|.*", page, re.MULTILINE)[0].split("|")
        with SoftFabric.create(like=adapter) as fabric, fabric.activated(), ibpy.open("soft0") as d:
            lacked = {f.name.lower() for f in ibpy.Feature if not d.supports(f)}
            assert [int(n.replace(",", "")) for n in row[3].split(";")[:2]] == [
                d.limits.max_qp_wr,
                d.limits.max_sge,
            ]
        assert set(re.findall(r"`(\w+)`", row[4])) == lacked - {"on_demand_paging", "implicit_odp"}


def test_a_users_test_of_rc_is_skipped_on_efa_and_one_that_assumes_it_fails(pytester):
    pytester.makepyfile("""
        import ibpy

        def test_asks(rc_pair):
            assert rc_pair.a.qp.state == ibpy.QPState.RTS

        def test_assumes(rdma_device):
            with rdma_device.alloc_pd() as pd, rdma_device.create_cq(2) as cq:
                pd.create_qp(ibpy.QPType.RC, send_cq=cq, recv_cq=cq)
    """)
    result = pytester.runpytest_subprocess("--rdma-like", "efa", "--rdma-like", "MLX5_ROCE")
    result.assert_outcomes(passed=2, skipped=1, failed=1)
    result.stdout.fnmatch_lines(["*efa (a model), mlx5-roce (a model)*", "*test_assumes?efa?*"])
    refused = pytester.runpytest_subprocess("--rdma-like", "mlx9")
    refused.stderr.fnmatch_lines(["*no adapter profile 'mlx9'; choose from mlx5-roce*all"])
