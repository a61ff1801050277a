import json

import pytest

import ibpy.verbs


def listing(monkeypatch, *names):
    found = [ibpy.DeviceInfo(name, 1, ibpy.Transport.IB) for name in names]
    monkeypatch.setattr(ibpy.verbs, "devices", lambda: found)


def test_no_device_is_one_line_with_the_fix(cli, monkeypatch):
    listing(monkeypatch)
    status, output, errors = cli("devices")
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert "ibpy lab run --on" in errors
    assert json.loads(cli("devices", "--json")[1]) == []


def test_a_device_that_cannot_be_used_is_listed_with_the_reason(cli, monkeypatch):
    listing(monkeypatch, "soft0", "gone\x1b0")
    status, output, _ = cli("devices")
    assert status == 0
    assert output.splitlines()[1].split()[:5] == ["soft0", "1", "ACTIVE", "RoCE", "4096"]
    assert "gone\\x1b0 is not usable: there is no RDMA device" in output


@pytest.mark.guest
def test_the_guests_devices(cli):
    rxe0, rxe1, siw0 = json.loads(cli("devices", "--json")[1])
    assert [device["problem"] for device in (rxe0, rxe1, siw0)] == [None] * 3
    (port,) = rxe1["ports"]
    assert (port["gid"], port["mtu"], port["pkeys"]) == ("::ffff:192.0.2.2", 4096, [0xFFFF])
    assert (siw0["transport"], siw0["ports"][0]["gids"][0]["interface"]) == ("IWARP", "dummy0")
