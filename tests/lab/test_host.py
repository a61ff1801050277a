"""`--on host`. Links are really made only in the guest, whose kernel has the modules."""

import os
import re
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest

import ibpy
from ibpy.lab import LabError, _links, fabric, host
from ibpy.lab._loopback import connected, own_queues
from tests.lab.commands import RPING_PATIENTLY
from tests.waiting import eventually

RELEASE = re.escape(os.uname().release)


def machine():
    return socket.if_nameindex(), {path.name for path in Path("/sys/class/infiniband").iterdir()}


@pytest.mark.guest
def test_devices_that_work_are_used_as_they_are():
    before = machine()
    with fabric("host").up() as variables:
        assert variables["IBPY_LAB_DEVICES"] == "rxe0 rxe1 siw0"
        assert machine() == before


@pytest.mark.guest
def test_without_devices_rxe_links_are_made_and_go_when_nobody_holds_them(monkeypatch, capsys):
    monkeypatch.setattr(ibpy, "devices", list)
    monkeypatch.setattr(_links, "_REMOVE_TIMEOUT", 0.1)
    before = machine()
    with ExitStack() as outlasting, fabric("host").up() as variables:
        names = variables["IBPY_LAB_DEVICES"].split()
        assert names == ["rxe2", "rxe3"]
        ends = (own_queues(outlasting.enter_context(ibpy.open(name))) for name in names)
        a, b = outlasting.enter_context(connected(*ends))
        inbox = b.pd.alloc(4)
        b.post_recv(inbox)
        a.post_send(b"ping")
        b.recv_cq.wait(1, 30)
        assert inbox.view == b"ping"
    assert "will go when the last program has closed them" in capsys.readouterr().err
    eventually(lambda: machine() == before, 120)


@pytest.mark.guest
def test_without_rxe_a_siw_link_is_made_and_removed(monkeypatch):
    monkeypatch.setattr(ibpy, "devices", list)
    monkeypatch.setattr(_links, "kinds", lambda: ["siw"])
    before = machine()
    script = """[ $IBPY_LAB_DEVICES = siw1 ] || exit
        rping -s -P -a 198.18.0.1 -p 7000 -C 1 -V &
        until ss -lnt | grep -q 198.18.0.1:7000; do sleep 0.1; done
        rping_patiently -c -a 198.18.0.1 -p 7000 -C 1 -V && kill $!"""
    assert fabric("host").run(["sh", "-c", RPING_PATIENTLY + script], timeout=120) == 0
    eventually(lambda: machine() == before, 120)


@pytest.mark.guest
def test_a_link_that_does_not_work_is_removed(monkeypatch):
    monkeypatch.setattr(host, "why_unusable", lambda name: "it is on fire")
    before = machine()
    with pytest.raises(LabError, match="made siw1, but cannot use it: it is on fire"):
        fabric("host", make="siw").run(["true"])
    eventually(lambda: machine() == before, 120)


@pytest.mark.parametrize(
    ("loaded", "capabilities", "message"),
    [
        ([], "1ffffffffff", f"no rdma_rxe or siw module; .*modules-extra-{RELEASE}"),
        (["siw"], "1ffffffefff", "needs root; use `sudo ibpy lab run --on host`"),
    ],
)
def test_a_missing_module_is_told_from_a_missing_privilege(
    loaded, capabilities, message, tmp_path, monkeypatch
):
    for module in loaded:
        (tmp_path / "module" / module).mkdir(parents=True)
    (tmp_path / "status").write_text(f"CapPrm:\t1ffffffffff\nCapEff:\t{capabilities}\n")
    monkeypatch.setattr(_links, "_SYS", tmp_path)
    monkeypatch.setattr(_links, "_STATUS", tmp_path / "status")
    monkeypatch.setattr(_links, "_modprobe", lambda *_: False)
    monkeypatch.setattr(ibpy, "devices", list)
    with pytest.raises(LabError, match=f"no usable RDMA device .*{message}"):
        fabric("host").run(["true"])
