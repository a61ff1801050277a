"""`ibpy bench cq`, as a user runs it."""

import csv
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
    assert (found["format"], found["fabric"], found["soft_device"]) == (2, "soft", True)
    assert [node["device"] for node in found["nodes"]] == ["soft0:1", "soft1:1"]
    assert found["plan"]["settings"]["rate_mbps"] == 1500
    assert all(result.keys() >= RESULT_FIELDS for result in found["results"])
    assert set(found["results"][0]["latency_us"]) == {"samples", "min", "p50", "p99", "p999", "max"}
    assert {claim["verdict"] for claim in found["claims"]} == {"not measured"}  # the rate caps 3b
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
    assert "begun with repeats 5" in finished(start(*options, "--resume", "--repeats=4"), status=2)
    assert finished(start(*options, "--resume", "--json"))["complete"]
    assert bench.load(path).trials[: len(kept)] == kept


def test_a_comparison_with_a_strategy_of_ones_own_in_a_lab(start, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    slowed = "shared/tests.bench.strategies:Slowed/each"
    options = "--on=soft --json --workload=verbs --rate=20M --repeats=8 --seconds=50ms --pings=0"
    found = finished(start(*options.split(), "--compare", "Shared/NAPI/each", slowed))
    verdicts = {row["measure"]: row["verdict"] for row in found["comparisons"]}
    assert verdicts.keys() == {"cpu_per_packet", "loaded_latency_p99"}  # the rate caps throughput
    assert {(row["a"], row["b"]) for row in found["comparisons"]} == {("shared/napi/each", slowed)}
    assert found["results"][1]["loaded_latency_us"]["p50"] > 1000  # it sleeps for 5 ms at a time
    for result in found["results"]:
        assert 0 <= result["gil_share"] < 1
        assert 0 < result["device_share"] <= 1


def test_a_sweep_gives_curves_and_a_row_for_each_trial(start, tmp_path):
    options = "--size=64 --size=1K --rate=5M --rate=20M --repeats=1 --figures=plots"
    found = finished(start(*options.split(), "--trials-csv=t.csv", "--json", *ONE_CELL, *BRIEFLY))
    loads = [(64, 5), (64, 20), (1024, 5), (1024, 20)]
    assert [(result["size"], result["rate_mbps"]) for result in found["results"]] == loads
    with (tmp_path / "t.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert sorted((int(row["size"]), float(row["rate_mbps"])) for row in rows) == loads
    assert all(int(r["payload_bytes"]) == int(r["packets"]) * int(r["size"]) > 0 for r in rows)
    names = {path.stem for path in (tmp_path / "plots").iterdir()}
    assert names >= {"udp-64B-by-rate", "udp-20M-by-size", "udp-1024B-5M-latency"}


def test_a_finished_run_gains_repeats_and_is_kept_when_it_is_replaced(start, tmp_path):
    path, options = tmp_path / "run.json", ["--output=run.json", "--workload=verbs", "--rate=5M"]
    finished(start(*options, "--json", "--repeats=1", *ONE_CELL, *BRIEFLY))
    (first,) = bench.load(path).trials
    finished(start("--output=run.json", "--json", "--resume", "--repeats=3"))
    old = bench.load(path)
    assert (old.trials[0], len(old.trials)) == (first, 6)

    assert "soft9" in finished(start(*options, "--device=soft9"), status=1)
    assert list(tmp_path.iterdir()) == [path]
    errors = start(*options, "--repeats=1", *ONE_CELL, *BRIEFLY).communicate()[1]
    assert "is kept as run.backup1.json" in errors
    assert bench.load(tmp_path / "run.backup1.json") == old != bench.load(path)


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
        ("--compare shared/napi split/napi/each", "must be layout/strategy/sender, such as"),
        ("--compare shared/napi/each split/napi/each --layout shared", "leave out --layout"),
        ("--margin 0%", "margin must be from"),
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
