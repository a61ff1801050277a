"""The manual's examples run, its links lead somewhere, and the API reference matches the code."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys

import pytest

import ibpy.lab
from tests.manual import PAGES, ROOT, blocks


def examples(page):
    return blocks(page, "python")


def run(page, sources):
    assert sources, f"{page.name} has no example"
    names = {}
    for source in sources:
        exec(compile(source, page.name, "exec"), names)
    return names


@pytest.mark.rdma("direct_connect", "ud")
def test_the_verbs_examples_run(rdma_device):
    run(page := ROOT / "docs/verbs.md", examples(page))


@pytest.mark.rdma("real", "direct_connect")
def test_the_pyverbs_example_runs(rdma_device, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, "/usr/lib/python3/dist-packages"])
    pytest.importorskip("pyverbs.qp")
    page = ROOT / "docs/pyverbs.md"
    assert run(page, examples(page))["ours"].path.sl_source == "route"


@pytest.mark.parametrize("name", ["README.md", "docs/connections.md"])
def test_an_example_prints_what_it_says_as_pasted(name):
    (example,) = examples(ROOT / name)
    plain = {key: value for key, value in os.environ.items() if not key.startswith("IBPY_")}
    printed = subprocess.check_output([sys.executable, "-c", example], env=plain, text=True)
    assert f"This prints `{printed.strip()}`." in (ROOT / name).read_text()


@pytest.mark.parametrize("name", ["primer.md", "transfer.md"])
def test_the_examples_of_two_ends_run(name):
    page = ROOT / "docs" / name
    assert run(page, examples(page))["server"].closed


@pytest.mark.skipif(not shutil.which("ibsim"), reason="ibsim is not installed")
def test_the_paths_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, "-c", "".join(examples(ROOT / "docs/paths.md"))]
    assert ibpy.lab.fabric("ibsim").run(command, timeout=120) == 0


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
