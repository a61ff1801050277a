"""`ibpy bench report`, and the forms that a result takes."""

import csv
import json
import re

import pytest

from ibpy import bench
from tests.bench.made_up import made_up_run


@pytest.fixture
def report(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)

    def reported(runs, *options, status=0):
        for name, run in runs.items():
            bench.save(run, name)
        code, output, errors = cli("bench", "report", *runs, *options)
        assert code == status
        return errors if status else output

    return reported


def test_the_table_has_each_cell_each_verdict_and_the_caveats(report):
    text = report({"a.json": made_up_run(lambda cell: 1 + (cell.strategy == "softirq"), noise=0)})
    assert re.search(
        r"^split-lazy +softirq +each +2000 +2000 to 2000 +20.0 +0.15 +5.00", text, re.M
    )
    assert re.search(r"^2 +Softirqs do better than a tasklet +holds +2.00", text, re.M)
    assert re.search(
        r"^udp, 1472 bytes +throughput +shared/softirq/each +2000 Mbit/s +5", text, re.M
    )
    assert "user-space analogues" in text


def test_an_untrusted_run_says_so_first_and_recommends_nothing(report, tmp_path):
    run = made_up_run(strategies=("napi",))
    run.busy = [0.9]
    text = report({"a.json": run}, "--report=page.html")
    assert text.startswith("UNTRUSTED: The machine was too busy: other work took 90%")
    assert "Recommended" not in text + (page := (tmp_path / "page.html").read_text())
    assert page.index("Untrusted: ") < page.index("<table")


def test_json_redraws_one_run_and_compares_several(report):
    before, after = made_up_run(), made_up_run(lambda cell: 0.5, strategies=("busy",), seed=1)
    assert json.loads(report({"a.json": before}, "--json")) == json.loads(
        json.dumps(bench.document(before))
    )
    both = json.loads(report({"a.json": before, "b.json": after}, "--json"))
    assert {cell["throughput"]["verdict"] for cell in both["comparisons"][0]["cells"]} == {"lower"}
    assert "b.json over a.json" in report({"a.json": before, "b.json": after})


def test_the_page_is_self_contained_and_text_stays_text(report, tmp_path):
    hostile = "=<script>$x$\x1b[2J"
    run = made_up_run(node={"host": hostile, "fabric": hostile}, repeats=2)
    text = report({"<b>.json": run}, "--report=page.html", "--csv=cells.csv")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 4
    assert "&lt;script&gt;" in page
    assert not re.search(r"<script|<b>|<link|\ssrc=|href=\"[^#]|url\([^#]|\x1b", page)
    assert "\x1b" not in text
    with (tmp_path / "cells.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 36
    assert rows[0]["fabric"].startswith("'=")
    assert float(rows[0]["throughput_mbps"]) == bench.document(run)["results"][0]["throughput_mbps"]


def test_a_run_with_little_in_it_can_still_be_drawn(report, tmp_path):
    run = made_up_run(lambda cell: 0, workloads=("udp", "tcp"), repeats=1)
    del run.trials[1:]
    assert "71 trials are missing" in report({"a.json": run}, "--report=page.html")
    assert "<svg" in (tmp_path / "page.html").read_text()


def test_a_report_never_overwrites_its_input(report):
    assert "named twice" in report({"a.json": made_up_run()}, "--csv=a.json", status=2)
    assert bench.load("a.json").trials


def test_a_comparison_names_the_settings_that_differ(report, tmp_path):
    slow = made_up_run(settings=bench.Settings(rate_mbps=10), workloads=("udp", "ping-pong"))
    text = report({"a.json": made_up_run(), "b.json": slow}, "--csv=cells.csv")
    assert "b.json over a.json (their settings differ: rate_mbps 10 against 0)" in text
    assert "1472 bytes at 10 Mbit/s" in text
    assert text.count("The rate does not apply to ping-pong") == 1
    with (tmp_path / "cells.csv").open(newline="") as file:
        assert {float(row["rate_mbps"]) for row in csv.DictReader(file)} == {0, 10}


def test_an_output_keeps_its_mode_and_never_replaces_a_saved_run(report, tmp_path):
    runs, private = {"a.json": made_up_run()}, tmp_path / "private.csv"
    private.touch(0o600)
    report(runs, "--csv=private.csv")
    assert (private.stat().st_mode & 0o777, private.read_text()[:8]) == (0o600, "started,")
    bench.save(made_up_run(), "other.json")
    assert "holds a saved run" in report(runs, "--csv=other.json", status=2)


def test_a_comparison_is_not_mistaken_for_an_edited_run(report, tmp_path):
    both = report({"a.json": made_up_run(), "b.json": made_up_run()}, "--json")
    (tmp_path / "both.json").write_text(both)
    with pytest.raises(bench.BenchError, match="it is a comparison"):
        bench.load("both.json")
