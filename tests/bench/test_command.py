"""`ibpy bench cq`, as a user runs it."""

import json
import os
import shutil
import signal

import pytest

from ibpy import bench
from tests.bench.command import BRIEFLY, ONE_CELL, finished

RESULT_FIELDS = {
    *("workload", "layout", "strategy", "sender", "throughput_mbps", "packets", "lost"),
    *("out_of_order", "interrupts", "context_switches", "cq_polls", "latency_us"),
}


def test_json_in_a_lab_of_its_own(start, tmp_path):
    options = ["--on=soft", "--json", "--output=a run.json", "--repeats=2", "--rate=1.5G"]
    found = finished(start(*options, "--strategy=tasklet", *ONE_CELL, *BRIEFLY))
    assert (found["format"], found["fabric"], found["soft_device"]) == (1, "soft", True)
    assert [node["device"] for node in found["nodes"]] == ["soft0:1", "soft1:1"]
    assert found["plan"]["settings"]["rate_mbps"] == 1500
    assert all(result.keys() >= RESULT_FIELDS for result in found["results"])
    assert set(found["results"][0]["latency_us"]) == {"samples", "min", "p50", "p99", "p999", "max"}
    assert [claim["id"] for claim in found["claims"] if claim["verdict"] != "not measured"] == [
        "3b"
    ]
    assert json.loads((tmp_path / "a run.json").read_text()) == found


@pytest.mark.parametrize(
    ("number", "options"),
    [(signal.SIGINT, []), (signal.SIGTERM, ["--on=soft"]), (signal.SIGKILL, ["--output=run.json"])],
)
def test_an_interrupted_run_keeps_its_trials_and_resumes(start, tmp_path, number, options):
    process = start(*options, *ONE_CELL, "--workload=verbs", "--repeats=5", "--seconds=0.15")
    assert process.stderr.readline().startswith("trial 1 of 10")
    process.send_signal(number)
    errors = process.communicate(timeout=60)[1]
    (path,) = tmp_path.iterdir()
    assert number == signal.SIGKILL or f"--resume --output {path.name}" in errors
    kept = bench.load(path).trials
    assert 1 <= len(kept) < 10

    options = [*options, f"--output={path}"]
    assert "add --resume" in finished(start(*options), status=1)
    assert "begun with repeats 5" in finished(start(*options, "--resume", "--repeats=9"), status=2)
    assert finished(start(*options, "--resume", "--json"))["complete"]
    assert bench.load(path).trials[: len(kept)] == kept


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="needs root and setpriv")
@pytest.mark.parametrize("user_namespaces", [True, False])
def test_without_privilege(start, user_namespaces):
    limit = f"echo {9 * user_namespaces} > /proc/sys/user/max_user_namespaces"
    drop = 'exec setpriv --bounding-set=-sys_admin,-net_admin "$@"'
    launcher = ["unshare", "--map-root-user", "sh", "-c", f"{limit} && {drop}", "sh"]
    found = finished(start("--json", "--repeats=1", *ONE_CELL, *BRIEFLY, launcher=launcher))
    assert found["results"][0]["workload"] == ("udp" if user_namespaces else "verbs")
    assert any("Ran the verbs workload" in text for text in found["caveats"]) != user_namespaces


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seconds 0", "seconds must be from"),
        ("--repeats 0", "repeats must be from 1 to 1000"),
        ("--strategy nappy", "strategy must be one of interrupt, "),
        ("--strategy no.such:Class", "cannot load the strategy"),
        ("--size 1M", "size must be from 16 to 4096"),
        ("--cpus 8000", "cannot pin to CPUs [8000]"),
        ("--serve 127.0.0.1 --peer 127.0.0.1", "only one of"),
        ("--peer 127.0.0.1 --on vm", "inside one `ibpy lab run"),
        ("--claims-only --strategy busy", "no claim can be judged"),
        ("--resume", "needs the --output file"),
        ("--output missing/run.json", "there is no folder"),
        ("--output /dev/null", "not a regular file"),
        ("--output run.json --report ./run.json", "named twice"),
    ],
)
def test_wrong_usage_is_refused_in_one_line(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output, errors = cli("bench", "cq", *arguments.split())
    assert (status, output, errors.count("\n"), list(tmp_path.iterdir())) == (2, "", 1, [])
    assert message in errors


@pytest.mark.parametrize(
    ("content", "cause"),
    [('{"name": "thesis"}', "not a result"), ('{"format": 99}', "newer"), ('{"form', "cut short")],
)
def test_a_file_that_does_not_load_is_not_overwritten(content, cause, cli, tmp_path):
    file = tmp_path / "mine.json"
    file.write_text(content)
    status, _, errors = cli("bench", "cq", "--on=soft", f"--output={file}")
    assert (status, cause in errors, file.read_text()) == (1, True, content)
