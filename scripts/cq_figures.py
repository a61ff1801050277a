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
from ibpy.bench._report.tables import claim_verdict, interval, loads, number
from ibpy.bench._results.sampling import is_complete
from ibpy.bench._results.summary import Document

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "cq-strategies.md"
RUNS = {
    "matrix": "--on soft",
    "soft, one way": "--on soft --claims-only",
    "soft, both ways": "--on soft --claims-only --workload bidirectional",
    "rxe, both ways": "--on vm --claims-only --workload bidirectional",
}
LAYOUT_PAIRS = ("split", "shared"), ("split-lazy", "shared"), ("split-lazy", "split")


def measure(name: str, folder: Path) -> Document:
    """A run that is already in the folder is finished, or just read."""
    path = folder / f"{name}.json"
    if not path.exists() or not is_complete(bench.load(path)):
        command = [sys.executable, "-m", "ibpy", "bench", "cq", *RUNS[name].split()]
        command += [f"--output={path}", *["--resume"] * path.exists()]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return bench.document(bench.load(path))


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
    return "\n".join(lines)


def with_interval(found: Document) -> str:
    return f"{number(found['ratio'])} ({interval(found['interval'])})"


def entry(found: Document, word: str) -> str:
    is_clear = word not in ("not settled", "no difference", "not measured")
    if not found["interval"]:
        return word
    return f"{f'**{word}**' if is_clear else word}, {with_interval(found)}"


def cost_table(run: Document) -> str:
    costs = {(c["a"], c["b"]): c for c in run["comparisons"] if c["measure"] == "cpu_per_packet"}
    words = {"a is better": "cheaper", "b is better": "dearer"}

    def cost(a: str, b: str) -> str:
        found = costs.get((f"{a}/batched", f"{b}/batched"))
        return entry(found, words.get(found["verdict"], found["verdict"])) if found else ""

    rows = (
        [
            f"`{strategy}`",
            *(cost(f"{a}/{strategy}", f"{b}/{strategy}") for a, b in LAYOUT_PAIRS),
            cost(f"split-lazy/{strategy}", "split-lazy/napi"),
        ]
        for strategy in run["plan"]["strategies"]
    )
    pairs = (f"{a} over {b}" for a, b in LAYOUT_PAIRS)
    return markdown(["CPU per packet", *pairs, "over `napi`, split-lazy"], rows)


def claims_table(runs: dict[str, Document]) -> str:
    columns = [[entry(c, claim_verdict(run, c)) for c in run["claims"]] for run in runs.values()]
    claims = (f"{c['id']}. {c['claim']}" for c in next(iter(runs.values()))["claims"])
    return markdown(["Claim", *runs], zip(claims, *columns, strict=True))


def figures(runs: dict[str, Document]) -> str:
    claims = dict(runs)
    node = (matrix := claims.pop("matrix"))["nodes"][0]
    rates = ", ".join(f"{loads(run)[0].rate_mbps:g}" for run in runs.values())
    commands = "\n".join(f"    ibpy bench cq {options}" for options in RUNS.values())
    untrusted = [name for name, run in runs.items() if not run["trusted"]]
    return f"""\
The cost of a one-way stream on the soft device, as a verdict, a ratio and its interval:

{cost_table(matrix)}

![Throughput, latency under load and CPU cost of every combination](images/cq-matrix.svg)

The claims, where a ratio above 1 favours the claim:

{claims_table(claims)}

Each node had {len(node["cpus"])} CPU ({node["processor"]}), with Python {node["python"]}.
The loads were {rates} Mbit/s, and the runs were these. Untrusted: {"; ".join(untrusted) or "none"}.

{commands}
"""


@click.command(help=__doc__)
@click.option("--keep", type=click.Path(path_type=Path), help="Keep the runs here, and reuse them.")
def main(keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        runs = {name: measure(name, folder) for name in RUNS}
    drawn = {plot.name.rpartition("-")[2]: plot.svg for plot in plots.all_plots(runs["matrix"])}
    (DOCS / "images/cq-matrix.svg").write_text(drawn["cells"])
    between_marks = re.compile(r"(?<=<!-- figures -->\n).*(?=<!-- /figures -->)", re.DOTALL)
    PAGE.write_text(between_marks.sub(lambda _: figures(runs), PAGE.read_text()))


if __name__ == "__main__":
    main()
