import dataclasses
import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import ibpy
from ibpy.lab._doctor import host, site
from ibpy.lab.faults import Faults
from ibpy.lab.soft import PortSpec, SoftFabric
from ibpy.mad import _ports
from tests.lab.ibsim.support import lab_run, needs_ibsim

DOCTOR = sys.executable, "-m", "ibpy", "doctor", "--json"


def by_check(output):
    return {finding["check"]: finding for finding in json.loads(output)["findings"]}


@contextmanager
def embedded(*ports):
    with SoftFabric.create(ports) as fabric, fabric.activated():
        yield


@pytest.fixture
def doctor(cli):
    """Gives the status and the findings by check. Whatever is not ok must come with a fix."""

    def run(*arguments):
        status, output, _ = cli("doctor", "--json", *arguments)
        report = json.loads(output)
        assert report["ok"] == (status == 0)
        assert all(f["fix"] for f in report["findings"] if f["level"] != "ok")
        return status, by_check(output)

    return run


@pytest.mark.guest
def test_each_device_in_the_guest_carries_a_transfer(doctor):
    status, findings = doctor()
    assert (status, [f for f in findings.values() if f["level"] != "ok"]) == (0, [])
    assert {"rxe0 loopback", "rxe1 loopback", "siw0 loopback", "memlock", "TUN"} <= findings.keys()


def test_no_device_is_a_problem_though_the_embedded_one_works(doctor, cli, monkeypatch):
    monkeypatch.setattr(ibpy, "devices", list)
    monkeypatch.delenv("IBPY_DEVICE", raising=False)
    status, findings = doctor()
    assert (status, findings["devices"]["level"], findings["soft0 loopback"]["level"]) == (
        1,
        "problem",
        "ok",
    )
    assert "Fix: name the embedded device" in cli("doctor")[1]


@pytest.mark.parametrize(
    ("fault", "check", "level", "detail"),
    [
        (Faults.port_down, "soft0 port", "problem", "is DOWN"),
        (Faults.fail_registration, "soft0 loopback", "problem", "ibv_reg_mr"),
        (
            lambda f: f.fail_completion("REM_OP_ERR", queue="recv"),
            "soft0 loopback",
            "problem",
            "REM_OP_ERR",
        ),
        (lambda f: f.change_gid("169.254.0.1"), "soft0 GID", "warning", "cannot be routed"),
    ],
)
def test_a_faulty_device_is_found(doctor, fault, check, level, detail):
    with SoftFabric.create() as fabric, fabric.activated(), Faults("soft0", fabric) as faults:
        fault(faults)
        status, findings = doctor("--device", "soft0")
    assert (status, findings[check]["level"]) == (level == "problem", level)
    assert detail in findings[check]["detail"]


def test_a_cramped_machine_gets_warnings(doctor, monkeypatch, tmp_path):
    (tmp_path / "mlx5_0").mkdir()
    monkeypatch.setattr(host, "_KERNEL_DEVICES", tmp_path)
    monkeypatch.setattr(host, "_TUN", tmp_path / "tun")
    monkeypatch.setattr(host, "has_capability", lambda _: False)
    monkeypatch.setattr(ibpy, "devices", list)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    _, findings = doctor("--device", "soft0")
    assert "64 KiB" in findings["memlock"]["detail"]
    assert "modprobe tun" in findings["TUN"]["fix"]
    assert "ibverbs-providers" in findings["mlx5_0"]["fix"]


@pytest.mark.parametrize(("sm_lid", "cause"), [(0, "knows of no"), (1, "LID 1 did not answer")])
def test_an_active_port_without_a_subnet_manager_is_a_warning(doctor, sm_lid, cause):
    with embedded(PortSpec(guid=1, lid=2, sm_lid=sm_lid)):
        status, findings = doctor("--device", "soft0")
    finding = findings["soft0 subnet manager"]
    assert (status, finding["level"], findings["soft0 loopback"]["level"]) == (0, "warning", "ok")
    assert cause in finding["detail"]
    assert "opensm" in finding["fix"]


def test_a_port_that_no_subnet_manager_has_set_up_is_a_problem(doctor, monkeypatch):
    query = ibpy.Port.query  # an embedded port is never in INIT
    monkeypatch.setattr(
        ibpy.Port, "query", lambda port: dataclasses.replace(query(port), state=ibpy.PortState.INIT)
    )
    with embedded(PortSpec(guid=1)):
        status, findings = doctor("--device", "soft0")
    assert (status, "stays INIT" in findings["soft0 subnet manager"]["detail"]) == (1, True)


@needs_ibsim
def test_opensm_is_found(tmp_path):
    findings = by_check(lab_run("--", *DOCTOR, cwd=tmp_path).stdout)
    assert findings["soft0 subnet manager"]["detail"] == "the one at LID 11 answers"
    assert findings["umad ibsim0:1"]["level"] == "ok"


@pytest.mark.guest
def test_a_umad_device_that_is_closed_to_the_user_is_a_warning(monkeypatch):
    """rxe has a real umad device, which the doctor passes over unless it looks like InfiniBand."""
    port = dataclasses.replace(_ports.find("rxe0"), is_infiniband=True)
    monkeypatch.setattr(_ports, "list_ports", lambda: [port])
    assert [finding.level for finding in host._umad()] == ["ok"]
    os.seteuid(65534)
    try:
        (finding,) = host._umad()
    finally:
        os.seteuid(0)
    assert (finding.level, "permission denied" in finding.detail) == ("warning", True)
    assert 'KERNEL=="umad*"' in finding.fix


@pytest.mark.parametrize(
    ("infiniband", "check", "fix"),
    [
        (False, "RoCE MTUs", "mtu 4200` for soft1"),
        (True, "InfiniBand MTUs", "that soft1 is cabled"),
    ],
)
def test_unequal_mtus_are_a_warning(doctor, infiniband, check, fix):
    ports = (
        PortSpec(guid=n, lid=n * infiniband, infiniband=infiniband, mtu=mtu)
        for n, mtu in enumerate([4096, 1024, 4096], 1)
    )
    with embedded(*ports):
        unequal = doctor("--device", "soft0", "--device", "soft1")[1][check]
        equal = doctor("--device", "soft0", "--device", "soft2")[1][check]
    assert (unequal["level"], equal["level"]) == ("warning", "ok")
    assert "soft0 has 4096, soft1 has 1024" in unequal["detail"]
    assert fix in unequal["fix"]


def test_an_empty_gid_table_is_a_problem(doctor):
    with embedded(PortSpec(guid=1, infiniband=False, gids=["::"])):
        status, findings = doctor("--device", "soft0")
    assert (status, findings["soft0 GID"]["detail"]) == (1, "its GID table is empty")


@pytest.mark.guest
def test_gids_that_belong_to_another_namespace_are_a_problem():
    command = "unshare", "--net", *DOCTOR, "--device", "rxe0"
    finding = by_check(subprocess.run(command, stdout=subprocess.PIPE).stdout)["rxe0 GID"]
    assert (finding["level"], "in a container" in finding["fix"]) == ("problem", True)


@pytest.mark.guest
def test_the_sites_tos_is_read_from_configfs_or_else_from_a_route(monkeypatch):
    def tos():
        with ibpy.open("rxe0") as device:
            return site.type_of_service("ToS", device.port)

    mount = "mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config"
    subprocess.run(mount, shell=True, check=True)
    folder = Path("/sys/kernel/config/rdma_cm/rxe0")
    file = folder / "ports/1/default_roce_tos"
    assert f"write its ToS to {file}" in tos().detail
    folder.mkdir()
    try:
        file.write_text("106")
        assert tos().detail == "default_roce_tos gives 106 (DSCP 26, ECN 2)"
        folder.rmdir()
        assert tos().detail == "rdma_cm's route gives 106 (DSCP 26, ECN 2)"
        monkeypatch.setattr(site, "_tos_of_a_route", no_rdma_cm)
        assert (tos().level, "IBPY_TRAFFIC_CLASS" in tos().fix) == ("warning", True)
    finally:
        folder.mkdir(exist_ok=True)
        file.write_text("0")
        folder.rmdir()


def no_rdma_cm(_):
    raise ibpy.NotSupported("there is no rdma_cm")


def test_defaults_from_the_environment_are_shown(doctor, monkeypatch):
    monkeypatch.setenv("IBPY_SL", "3")
    monkeypatch.delenv("IBPY_PKEY", raising=False)
    _, findings = doctor("--device", "soft0")
    assert findings["IBPY_SL"]["detail"].startswith("3,")
    assert "IBPY_PKEY" not in findings


@pytest.mark.parametrize(("like", "detail"), [("efa", "a datagram"), ("mlx5-roce", "read back")])
def test_a_sound_adapter_gets_no_warning_even_without_rc(doctor, like, detail):
    with SoftFabric.create(like=like) as fabric, fabric.activated():
        _, findings = doctor("--device", "soft0")
    assert {f["level"] for check, f in findings.items() if check.startswith("soft0")} == {"ok"}
    assert detail in findings["soft0 loopback"]["detail"]


@pytest.mark.parametrize("name", ["IBPY_TRAFFIC_CLASS", "IBPY_SL", "IBPY_GID_INDEX", "IBPY_PKEY"])
def test_a_bad_default_is_a_problem_that_names_its_variable(doctor, monkeypatch, name):
    monkeypatch.setenv(name, "lossless")
    status, findings = doctor("--device", "soft0")
    assert status == 1
    assert any(name in f["detail"] for f in findings.values() if f["level"] == "problem")


def test_a_default_that_overrides_the_sites_tos_is_pointed_out(doctor, monkeypatch, tmp_path):
    (tmp_path / "soft0/ports/1").mkdir(parents=True)
    (tmp_path / "soft0/ports/1/default_roce_tos").write_text("106\n")
    monkeypatch.setattr(site.site, "CONFIGFS", tmp_path)
    monkeypatch.setattr(site, "is_embedded", lambda _: False)
    monkeypatch.setenv("IBPY_TRAFFIC_CLASS", "32")
    detail = doctor("--device", "soft0")[1]["soft0 ToS"]["detail"]
    assert detail.startswith("default_roce_tos gives 106 (DSCP 26, ECN 2), but ibpy takes 32")
