"""Unfinished runs: saving them, resuming them, and never overwriting one."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from ibpy._errors import InvalidArgument
from ibpy.bench._errors import BenchError
from ibpy.bench._plan import Plan, plan_for_this_machine
from ibpy.bench._results.claims import narrowed_to_claims
from ibpy.bench._results.run import Run
from ibpy.bench._results.store import load, require_writable, save


def choose_plan(
    choices: Mapping[str, object], output: Path | None, *, resume: bool, claims_only: bool
) -> Plan | Run:
    """The unfinished run in `output`, or a new plan whose result may replace that file.

    `choices` are fields of a Plan or its Settings.
    """
    if resume:
        if not output:
            raise InvalidArgument("--resume needs the --output file of the run to finish")
        return _run_to_resume(output, choices)
    if output:
        _require_replaceable(output)
    plan = plan_for_this_machine(**choices)
    return narrowed_to_claims(plan) if claims_only else plan


def _run_to_resume(path: Path, choices: Mapping[str, object]) -> Run:
    require_writable(path)
    run = load(path)
    planned = asdict(run.plan) | asdict(run.plan.settings)
    for name, value in choices.items():
        if value != planned[name]:
            raise InvalidArgument(f"{path} was begun with {name} {planned[name]}; leave that as is")
    return run


def _require_replaceable(path: Path) -> None:
    """Only a finished run, or an empty file, may make way for a new one."""
    require_writable(path)
    if not path.exists() or not path.stat().st_size:
        return
    try:
        run = load(path)
    except BenchError as error:
        raise BenchError(f"{error}; remove the file, or name another") from None
    if run.remaining():
        raise BenchError(f"{path} holds an unfinished run; add --resume, or remove the file")


@contextmanager
def result_file(output: Path | None, say: Callable[[str], object]) -> Iterator[Path]:
    """Where a run is kept as it grows. One that is cut short is kept even without `output`."""
    with tempfile.TemporaryDirectory(prefix="ibpy-bench-") as folder:
        path = output or Path(folder, "run.json")
        try:
            yield path
        except BaseException:
            if run := _unfinished(path):
                kept = output or _save_elsewhere(run)
                say(f"{len(run.trials)} trials are kept; to go on, add --resume --output {kept}")
            raise


def _unfinished(path: Path) -> Run | None:
    try:
        run = load(path)
    except (BenchError, OSError):
        return None
    return run if run.remaining() else None


def _save_elsewhere(run: Run) -> Path:
    name = time.strftime("ibpy-bench-%Y%m%d-%H%M%S.json")
    try:
        save(run, path := Path(name))
    except InvalidArgument:  # the working directory is not ours to write in
        save(run, path := Path(tempfile.mkdtemp(), name))
    return path
