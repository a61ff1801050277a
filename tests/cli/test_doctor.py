import json
import resource

import pytest

import ibpy
from ibpy.lab import _doctor
from ibpy.lab.faults import Faults
from ibpy.lab.soft import SoftFabric
from ibpy.mad import MemoryNetwork


@pytest.fixture
def doctor(cli):
    """Gives the status and the findings by check. Whatever is not ok must come with a fix."""

    def run(*arguments):
        status, output, _ = cli("doctor", "--json", *arguments)
        report = json.loads(output)
        assert report["ok"] == (status == 0)
        assert all(f["fix"] for f in report["findings"] if f["level"] != "ok")
        return status, {finding["check"]: finding for finding in report["findings"]}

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
    monkeypatch.setattr(_doctor, "_KERNEL_DEVICES", tmp_path)
    monkeypatch.setattr(_doctor, "_TUN", tmp_path / "tun")
    monkeypatch.setattr(_doctor, "has_capability", lambda _: False)
    monkeypatch.setattr(ibpy, "devices", list)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    _, findings = doctor("--device", "soft0")
    assert "64 KiB" in findings["memlock"]["detail"]
    assert "modprobe tun" in findings["TUN"]["fix"]
    assert "ibverbs-providers" in findings["mlx5_0"]["fix"]


def test_a_silent_subnet_administrator_is_a_warning(monkeypatch):
    monkeypatch.setattr(_doctor, "_SA_TIMEOUT", 0.05)
    network = MemoryNetwork()
    network.sm_lid = 1
    with network.attach(2) as port:
        finding = _doctor._subnet_administrator(port)
    assert (finding.level, "did not answer" in finding.detail) == ("warning", True)
