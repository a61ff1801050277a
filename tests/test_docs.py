"""The manual's examples run, its links lead somewhere, and the API reference matches the code."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

import ibpy.lab

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run(page, blocks):
    assert blocks, f"{page.name} has no example"
    names = {}
    for block in blocks:
        exec(compile(block, page.name, "exec"), names)
    return names


@pytest.mark.rdma("direct_connect", "ud")
@pytest.mark.parametrize("name", ["README.md", "docs/verbs.md"])
def test_the_verbs_examples_run(rdma_device, name):
    run(ROOT / name, examples(ROOT / name)[: 1 if name == "README.md" else None])


@pytest.mark.rdma("real", "direct_connect")
def test_the_pyverbs_example_runs(rdma_device, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, "/usr/lib/python3/dist-packages"])
    pytest.importorskip("pyverbs.qp")
    page = ROOT / "docs/pyverbs.md"
    assert run(page, examples(page))["ours"].path.sl_source == "route"


def test_the_connections_example_prints_what_it_says(capsys):
    page = ROOT / "docs/connections.md"
    run(page, examples(page))
    assert f"This prints `{capsys.readouterr().out.strip()}`." in page.read_text()


def test_the_transfer_example_runs():
    page = ROOT / "docs/transfer.md"
    assert run(page, examples(page))["server"].closed


@pytest.mark.rdma("direct_connect")
def test_the_strategy_example_takes_no_events(rdma_device, capsys):
    page = ROOT / "docs/cq-strategies.md"
    run(page, examples(page))
    assert "interrupts=0" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["soft-device.md", "adapters.md"])
def test_the_embedded_devices_examples_run(name):
    page = ROOT / "docs" / name
    assert run(page, examples(page))["device"].closed


def test_the_link_example_runs_without_root():
    (example,) = examples(ROOT / "docs/ipoib.md")
    command = ["unshare", "--map-root-user", sys.executable, "-c", example]
    assert ibpy.lab.fabric("soft").run(command, timeout=120) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_public_surface_is_that_of_the_api_reference():
    """Programs rely on every line of that page: add to it on purpose, and remove nothing."""
    spec = importlib.util.spec_from_file_location(
        "api_reference", ROOT / "scripts/api_reference.py"
    )
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    assert script.render() == script.PAGE.read_text(), "run scripts/api_reference.py"
