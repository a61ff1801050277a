"""`make bench`: ibpy beside its peers, from one run. It exits with 1 if a target is missed.

make bench ARGS='binding soft'
make bench ARGS=--write
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import binding
import page
import pytest_plugin
import scaling
from rows import Row, show

import ibpy.lab

HERE = Path(__file__).parent


def rows_from(fabric: str, script: str) -> Iterator[Row]:
    """Runs one of the scripts here inside a lab."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, str(HERE / script), "--json"]
        if status := ibpy.lab.fabric(fabric).run(command, stdout=output):
            sys.exit(f"{script} failed on {fabric} with status {status}")
        output.seek(0)
        yield from (Row(**row) for row in json.load(output))


SECTIONS: dict[str, list[Callable[[], Iterable[Row]]]] = {
    "binding": [binding.costs, binding.import_times, scaling.costs],
    "soft": [
        partial(rows_from, "soft", script)
        for script in ("soft_device.py", "rate.py", "waiting.py", "link.py")
    ],
    "transfer": [partial(rows_from, "soft", "transfers.py")],
    "pytest": [pytest_plugin.costs],
    "rxe": [partial(rows_from, "vm", script) for script in ("rate.py", "link.py")],
    "sa": [partial(rows_from, "ibsim", "paths.py")],
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--write", action="store_true", help=f"put the figures in {page.PAGE.name}")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"no section {unknown.pop()!r}; choose from {', '.join(SECTIONS)}")
    rows: list[Row] = []
    for section in options.sections or SECTIONS:
        print(f"measuring {section}...", file=sys.stderr)
        measured = [row for measure in SECTIONS[section] for row in measure()]
        if options.write:
            page.write(section, measured)
        rows += (replace(row, measure=f"{section}: {row.measure}") for row in measured)
    show(rows, as_json=options.json)
    return any(row.holds is False for row in rows)


if __name__ == "__main__":
    sys.exit(main())
