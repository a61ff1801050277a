import errno
import logging
import os
import subprocess

import pytest

import ibpy
from ibpy.lab.faults import Faults
from ibpy.lab.soft import SoftFabric
from ibpy.verbs._devices import selection
from ibpy.verbs._library import Library
from tests.processes import run_script


def test_importing_loads_no_library_and_changes_no_logging():
    result = run_script(
        "import sys, ibpy; assert 'ibpy.verbs' not in sys.modules\n"
        "import logging; ibpy.Device; assert not logging.root.handlers\n"
        "print([line for line in open('/proc/self/maps') if 'libibverbs' in line])"
    )
    assert (result.stdout, result.stderr) == ("[]\n", "")


def test_a_missing_library_or_symbol_names_what_to_install():
    with pytest.raises(ibpy.NotSupported, match="libabsent.so.1.*install the-package"):
        Library("libabsent.so.1", "ibpy_verbs", package="the-package")
    with pytest.raises(ibpy.NotSupported, match="libm.so.6 has no ibv_alloc_pd"):
        Library("libm.so.6", "ibpy_verbs", package="").ibv_alloc_pd()


def test_without_libibverbs_the_embedded_device_still_opens(tmp_path):
    (tmp_path / "libibverbs.so.1").write_bytes(b"not a library")
    result = run_script(
        "import ibpy; print(ibpy.open('soft0')); ibpy.open('rxe0')",
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
    )
    assert result.stdout == "soft0\n"
    assert "install libibverbs1" in result.stderr.splitlines()[-1]


def test_the_embedded_device_is_never_picked_silently(monkeypatch):
    monkeypatch.delenv("IBPY_DEVICE", raising=False)
    monkeypatch.setattr(
        selection, "devices", lambda: [ibpy.DeviceInfo("soft0", 1, ibpy.Transport.IB)]
    )
    with pytest.raises(ibpy.NoDevice, match="no RDMA device found.*IBPY_DEVICE=soft0.*--on vm"):
        ibpy.open()
    monkeypatch.setenv("IBPY_DEVICE", " soft1:1\n")
    with ibpy.open() as device:
        assert (device.name, device.port.number) == ("soft1", 1)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("soft7", ibpy.NoDevice, "no RDMA device 'soft7'; choose from .*soft0, soft1"),
        ("soft0:2", ibpy.NoDevice, "no port 2; choose from 1"),
        ("soft0:x", ibpy.InvalidArgument, "port number"),
        ("\x1b[2J", ibpy.NoDevice, r"\\x1b"),
        (0, TypeError, "string"),
    ],
)
def test_a_wrong_name_says_what_there_is(name, kind, message):
    with pytest.raises(kind, match=message):
        ibpy.open(name)


def test_a_failed_device_raises_in_whoever_waits():
    with SoftFabric.create() as fabric, fabric.activated(), ibpy.open("soft0") as device:
        cq = device.create_cq(1)
        with Faults("soft0", fabric) as faults:
            faults.fail_device()
            for wait in cq.wait, lambda timeout: cq.wait(1, timeout, spin=True), cq.channel.get:
                with pytest.raises(ibpy.VerbsError, match="soft0 has failed") as raised:
                    wait(timeout=30)
                assert raised.value.errno == errno.EIO


@pytest.mark.guest
def test_a_device_whose_port_is_down_is_passed_over_by_name(monkeypatch, caplog):
    monkeypatch.delenv("IBPY_DEVICE")
    subprocess.run(["ip", "link", "add", "aaa", "type", "dummy"], check=True)
    try:
        subprocess.run(["rdma", "link", "add", "aaa0", "type", "rxe", "netdev", "aaa"], check=True)
        with caplog.at_level(logging.WARNING), ibpy.open() as device:
            assert device.name == "rxe0"
        assert "passing over aaa0: aaa0 port 1 is DOWN" in caplog.text
    finally:
        subprocess.run(["rdma", "link", "delete", "aaa0"], check=False)
        subprocess.run(["ip", "link", "delete", "aaa"], check=True)


@pytest.mark.guest
def test_the_embedded_device_works_beside_real_ones():
    with ibpy.open("soft0") as soft, ibpy.open("rxe0") as real:
        assert soft.guid != real.guid
        assert [info.name for info in ibpy.devices()] == ["rxe0", "rxe1", "siw0"]
