"""What the binding itself costs: on a null device beside its peers and C, and at import."""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rows import Row, alone, paired

HERE = Path(__file__).parent
ROUNDS = 11
DEBIAN_PYTHON = "/usr/bin/python3"


def output_of(*command: str | Path, **variables: str | Path) -> str:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def build(folder: Path) -> None:
    """Makes preload.so, the C loop, and a libibverbs.so.1 in which every other verb traps."""
    real = output_of("cc", "-print-file-name=libibverbs.so").strip()
    verbs = set(re.findall(r" T (_?ibv_\w+)", output_of("nm", "-D", "--defined-only", real)))
    traps = folder / "traps.c"
    traps.write_text(
        "".join(
            f"__attribute__((weak)) void {verb}(void) {{ __builtin_trap(); }}\n" for verb in verbs
        )
    )
    shared, library = (
        ("cc", "-O2", "-shared", "-fPIC", HERE / "null_device.c"),
        folder / "libibverbs.so.1",
    )
    output_of(*shared, "-o", folder / "preload.so")
    output_of(*shared, traps, "-Wl,-soname,libibverbs.so.1", "-o", library)
    output_of("cc", "-O2", HERE / "null_loop.c", library, "-o", folder / "loop")


def take_turns(folder: Path) -> dict[str, dict[str, float]]:
    cases = HERE / "binding_cases.py"
    printed = {
        "ibpy": output_of(sys.executable, cases, "ibpy", LD_LIBRARY_PATH=folder),
        "ibverbs": output_of(sys.executable, cases, "ibverbs", LD_LIBRARY_PATH=folder),
        "pyverbs": output_of(DEBIAN_PYTHON, cases, "pyverbs", LD_PRELOAD=folder / "preload.so"),
        "C": output_of(folder / "loop", LD_LIBRARY_PATH=folder),
    }
    return {binding: json.loads(text) for binding, text in printed.items()}


def costs() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        rounds = [take_turns(Path(folder)) for _ in range(ROUNDS)]
    for measure, case, peer, most in (
        ("Post and poll, prebuilt request", "prebuilt", "ibverbs", 1 / 5),
        ("Post and poll, prebuilt request", "prebuilt", "pyverbs", None),
        ("Post and poll, fresh slice", "fresh", "ibverbs", 1 / 8),
        ("Post and poll, fresh slice", "fresh", "pyverbs", None),
        ("Write and poll, fresh slices", "write", "ibverbs", None),
        ("Batch of 64, per message", "batch", "ibverbs", 1 / 10),
        ("Batch of 64, per message", "batch", "C", 2),
        ("Empty poll", "empty", "pyverbs", 1 / 1.5),
    ):
        pairs = [(figures["ibpy"][case], figures[peer][case]) for figures in rounds]
        yield paired(measure, "ns", peer, pairs, at_most=most)


def import_times() -> Iterator[Row]:
    for statement, most in ("import ibpy", 30), ("from ibpy import open", 15):
        program = f"from time import perf_counter as t; a = t(); {statement}; print(t() - a)"
        runs = [
            output_of(sys.executable, "-c", program, PYTHONDONTWRITEBYTECODE="") for _ in range(9)
        ]
        yield alone(statement, "ms", statistics.median(map(float, runs)) * 1000, at_most=most)
