import json
import subprocess
import sys

import pytest

from ibpy.bench import _demo
from ibpy.lab import Lab

WITHOUT_PRIVILEGE = ["setpriv", "--bounding-set=-net_admin,-sys_admin"]


def test_the_demo_needs_no_privilege(privilege):
    command = [*WITHOUT_PRIVILEGE, sys.executable, "-m", "ibpy", "demo", "--on", "soft", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert "soft0 and soft1 (the embedded device)" in result.stderr
    assert "inside a user namespace" in result.stderr
    report = json.loads(result.stdout)
    assert [link["layout"] for link in report["links"]] == ["shared", "split"]
    assert all(link["ping_ms"] > 0 and link["tcp_mbps"] > 0 for link in report["links"])
    assert report["comparison"]["results"]


def test_where_user_namespaces_are_forbidden_it_says_what_to_do(privilege):
    forbid = 'echo 0 > /proc/sys/user/max_user_namespaces && exec "$@"'  # inside this one only
    command = ["unshare", "--map-root-user", "sh", "-c", forbid, "sh", *WITHOUT_PRIVILEGE]
    command += [sys.executable, "-m", "ibpy", "demo", "--on", "soft"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "use sudo" in result.stderr


@pytest.mark.parametrize(
    ("inside", "usable", "chosen"),
    [
        (Lab("vm", ("rxe0", "rxe1", "siw0"), True), [], ("rxe0", "rxe1")),
        (Lab("ibsim", ("soft0",), False), [], ("soft0", "soft0")),
        (None, ["mlx5_0", "mlx5_1"], ("mlx5_0", "mlx5_0")),
        (None, [], None),
    ],
)
def test_the_choice_of_devices(monkeypatch, inside, usable, chosen):
    monkeypatch.setattr(_demo.lab, "current", lambda: inside)
    monkeypatch.setattr(_demo, "survey", lambda: (usable, []))
    assert _demo.choose_devices() == chosen
