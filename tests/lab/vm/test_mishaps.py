"""Crashes, hangs, signals and KVM, which a real QEMU does not produce on demand."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ibpy.lab
from ibpy._errors import Timeout
from ibpy.lab.vm import _guest, _qemu
from tests.lab.commands import (
    LAB_RUN,
    is_running,
    lab_run,
    signal_another_thread,
    write_program,
)
from tests.waiting import eventually


class MockQemu:
    def __init__(self, kernel, log, monkeypatch):
        self._kernel, self._log, self._monkeypatch = kernel, log, monkeypatch
        self.options = [
            *("--on", "vm", "--accel", "tcg"),
            *("--kernel", kernel.image, "--modules", kernel.modules),
        ]

    def will(self, script):
        self._monkeypatch.setenv("SCRIPT", script)

    def run(self, timeout=None, accel="tcg", **options):
        files = {"kernel": self._kernel.image, "modules": self._kernel.modules}
        with Path(os.devnull).open() as stdin:
            vm = ibpy.lab.fabric("vm", accel=accel, **files, **options)
            return vm.run(["job"], timeout=timeout, stdin=stdin)

    @property
    def accelerators(self):
        return self._log.read_text().split()[1::2]

    def all_ended(self):
        return not any(map(is_running, self._log.read_text().split()[::2]))


@pytest.fixture
def qemu(programs, toy_kernel, cache, mocks, tmp_path, monkeypatch):
    source = Path(__file__).with_name("mock_qemu.py")
    write_program(
        mocks / "qemu-system-x86_64", f'#!/bin/sh\nexec "{sys.executable}" "{source}" "$@"'
    )
    (tmp_path / "boots").touch()
    monkeypatch.setenv("BOOTS", str(tmp_path / "boots"))
    mock = MockQemu(toy_kernel, tmp_path / "boots", monkeypatch)
    yield mock
    eventually(mock.all_ended)


def test_the_emulators_bug_in_a_boot_is_retried(qemu):
    qemu.will("int3-in-boot int3-in-boot pass")
    assert qemu.run() == 0


def test_retries_are_bounded(qemu):
    qemu.will("int3-in-boot int3-in-boot int3-in-boot pass")
    with pytest.raises(ibpy.lab.GuestCrash, match="died while booting"):
        qemu.run()


def test_a_command_that_has_started_runs_again_only_if_allowed(qemu):
    qemu.will("int3 int3 pass")
    with pytest.raises(ibpy.lab.GuestCrash, match="--rerun"):
        qemu.run()
    assert qemu.run(rerun=True) == 0


@pytest.mark.parametrize(
    "cause",
    [
        "BUG: kernel NULL pointer dereference",
        "kernel BUG at mm/slub.c:1!",
        "Oops: invalid opcode",
        "general protection fault, probably for non-canonical address",
        "Kernel panic - not syncing: sysrq triggered crash",
    ],
)
def test_any_other_crash_is_shown_from_its_first_line_and_not_retried(qemu, monkeypatch, cause):
    monkeypatch.setenv("CAUSE", cause)
    qemu.will("oops-in-boot pass")
    with pytest.raises(ibpy.lab.GuestCrash, match=f"console:\n{cause}") as crash:
        qemu.run(rerun=True)
    assert crash.value.console.count("noise") == 100


def test_a_boot_that_hangs_is_ended(qemu, monkeypatch):
    monkeypatch.setattr(_guest, "_BOOT_TIMEOUT", 0.5)
    qemu.will("hang-in-boot")
    with pytest.raises(ibpy.lab.GuestCrash, match="did not boot"):
        qemu.run()


def test_the_time_limit_holds_when_the_guest_ignores_it(qemu, monkeypatch):
    monkeypatch.setattr(_guest, "_STOP_TIMEOUT", 0.1)
    qemu.will("deaf")
    with pytest.raises(Timeout, match="job was ended at its time limit of 0.1 s"):
        qemu.run(timeout=0.1)


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [("obedient", 124, b"time limit"), ("not-found", 127, b"ibpy: job: command not found\n")],
)
def test_statuses_of_the_command_line(qemu, script, status, message):
    qemu.will(script)
    result = lab_run(*qemu.options, "--timeout", "2", "--", "job")
    assert result.returncode == status
    assert message in result.stderr


@pytest.mark.parametrize(
    ("script", "signals", "status"),
    [
        ("hang-in-boot", [signal.SIGINT], 130),
        ("obedient", [signal.SIGTERM], 143),
        ("deaf", [signal.SIGINT, signal.SIGTERM], 130),
        ("deaf", [signal.SIGKILL], -9),
    ],
)
def test_no_signal_leaves_a_qemu_or_a_file(qemu, script, signals, status, tmp_path):
    qemu.will(script)
    (tmp_path / "tmp").mkdir()
    with subprocess.Popen(
        [*LAB_RUN, *qemu.options, "--", "job"],
        env=os.environ | {"TMPDIR": str(tmp_path / "tmp")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    ) as lab:
        eventually(lambda: qemu.accelerators)
        if script != "hang-in-boot":
            lab.stdout.readline()
        for number in signals:
            lab.send_signal(number)
    assert lab.returncode == status
    assert not list((tmp_path / "tmp").iterdir())


def test_a_signal_that_reaches_another_thread_is_passed_on_too(qemu):
    qemu.will("obedient")
    command = [*LAB_RUN, *qemu.options, "--timeout", "200", "--", "job"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as lab:
        try:
            lab.stdout.readline()
            signal_another_thread(lab.pid, signal.SIGHUP)
            assert lab.wait(20) == 128 + signal.SIGHUP
        finally:
            lab.kill()


def test_a_closed_output_ends_the_command(qemu):
    qemu.will("obedient")
    command = [*LAB_RUN, *qemu.options, "--", "job"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as lab:
        lab.stdout.close()
    assert lab.returncode == 128 + signal.SIGPIPE


@pytest.mark.parametrize(("probe", "chosen"), [("kvm-works", "kvm"), ("kvm-hangs", "tcg")])
def test_kvm_is_tried_once_for_each_boot_of_the_host(qemu, probe, chosen, cache, monkeypatch):
    monkeypatch.setattr(_qemu, "KVM_DEVICE", Path(os.devnull))
    qemu.will(f"{probe} pass pass {probe} pass")
    for _ in range(2):
        assert qemu.run(accel="auto") == 0
    (cache / "kvm").write_text("another-machine works")
    assert qemu.run(accel="auto") == 0
    assert qemu.accelerators == ["kvm", chosen, chosen, "kvm", chosen]


def test_without_access_to_kvm_there_is_no_trial(qemu, tmp_path, monkeypatch):
    monkeypatch.setattr(_qemu, "KVM_DEVICE", tmp_path / "absent")
    qemu.will("pass")
    assert qemu.run(accel="auto") == 0
    assert qemu.accelerators == ["tcg"]


def test_a_dynamic_busybox_is_refused(qemu, mocks):
    (mocks / "busybox").symlink_to("/bin/sh")
    with pytest.raises(ibpy.lab.LabError, match="install busybox-static"):
        qemu.run()


def test_a_failure_of_the_system_is_an_error_of_ours_too(programs, tmp_path):
    with pytest.raises(FileNotFoundError, match="no-such-kernel") as caught:
        ibpy.lab.fabric("vm", kernel=tmp_path / "no-such-kernel").run(["true"])
    assert isinstance(caught.value, ibpy.Error)


def test_a_guest_does_not_inherit_the_embedded_fabric(qemu, monkeypatch):
    given = []
    monkeypatch.setattr(_guest.Run, "run", lambda _, __, environments: given.extend(environments))
    with ibpy.lab.fabric("soft").up() as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        qemu.run()
    assert "libibpy-soft" in variables["LD_PRELOAD"]
    assert not any("ibpy-soft" in value for value in given[0].values())
