"""Measures the figures of docs/cq-strategies.md again, and rewrites its tables and plots.

Run it on a quiet machine: .venv/bin/python scripts/cq_figures.py [--keep FOLDER]
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from ibpy import bench
from ibpy.bench._report import plots
from ibpy.bench._report.tables import combination, interval, number
from ibpy.bench._results.summary import Document

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "cq-strategies.md"
WORKLOADS = {"udp": "one way", "bidirectional": "both ways"}
CLAIMS = "--claims-only --workload udp --workload bidirectional --pings 0"
RUNS = {
    "soft": f"--on soft {CLAIMS} --repeats 8 --seconds 0.3",
    "rxe": f"--on vm {CLAIMS} --repeats 6 --seconds 0.3",
    "matrix": "--on soft --seconds 0.25 --cross-check",
}


def measure(name: str, folder: Path) -> Document:
    """A run that is already in the folder is finished, or just read."""
    path = folder / f"{name}.json"
    if not path.exists() or bench.load(path).remaining():
        command = [sys.executable, "-m", "ibpy", "bench", "cq", *RUNS[name].split()]
        command += [f"--output={path}", *["--resume"] * path.exists()]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return bench.document(bench.load(path))


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
    return "\n".join(lines)


def with_interval(found: Document) -> str:
    return f"{number(found['ratio'])} ({interval(found['interval'])})"


def verdict(claim: Document) -> str:
    word = claim["verdict"]
    return f"{word if ' ' in word else f'**{word}**'}, {with_interval(claim)}"


def claims_table(panels: dict[str, tuple[Document, str]]) -> str:
    columns = [[c for c in run["claims"] if c["workload"] == load] for run, load in panels.values()]
    rows = (
        [f"{claims[0]['id']}. {claims[0]['claim']}", *map(verdict, claims)]
        for claims in zip(*columns, strict=True)
    )
    return markdown(["Claim", *panels], rows)


def best_table(run: Document) -> str:
    rows = (
        [
            best["goal"],
            f"`{combination(best)}`",
            f"{number(best['value'])} {best['unit']}",
            f"{len(best['not_clearly_worse'])} of {len(run['results']) - 1}",
        ]
        for best in run["recommendations"]
    )
    return markdown(["Best for", "Combination", "Median", "Others not clearly worse"], rows)


def figures(runs: dict[str, Document], panels: dict[str, tuple[Document, str]]) -> str:
    matrix, node = runs["matrix"], runs["matrix"]["nodes"][0]
    commands = "\n".join(f"    ibpy bench cq {options}" for options in RUNS.values())
    controls = ", ".join(with_interval(run["control"]) for run in runs.values())
    iperf3 = with_interval(matrix["cross_check"][0])
    loads = ", ".join(f"{run['nodes'][0]['load_average']:g}" for run in (runs["soft"], matrix))
    return f"""\
{claims_table(panels)}

![Each claim's ratio and interval, on the soft device and on rxe](images/cq-claims.svg)

The whole matrix on the soft device, with a one-way UDP stream:

![Throughput, round trip and CPU cost of every combination](images/cq-matrix.svg)

{best_table(matrix)}

Measured on {len(node["cpus"])} CPUs ({node["processor"]}), shared by both nodes and their load
generators, with Python {node["python"]}, by:

{commands}

The host's load average was {loads} when the two soft runs began. In the three runs, a combination
against itself gave {controls}.
Throughput with ibpy's generator over that with iperf3 was {iperf3}.
"""


@click.command(help=__doc__)
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the runs here, and reuse them.")
def main(keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        runs = {name: measure(name, folder) for name in RUNS}
    panels = {
        f"{device}, {label}": (runs[device], workload)
        for device in ("soft", "rxe")
        for workload, label in WORKLOADS.items()
    }
    (images := DOCS / "images").mkdir(exist_ok=True)
    (images / "cq-claims.svg").write_text(plots.claims_svg(panels) or "")
    (images / "cq-matrix.svg").write_text(plots.cells_svg(runs["matrix"], "udp"))
    between_marks = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- /figures -->)", re.DOTALL)
    PAGE.write_text(between_marks.sub(lambda _: figures(runs, panels), PAGE.read_text()))


if __name__ == "__main__":
    main()
