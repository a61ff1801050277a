"""The file of a run: saving it, resuming it, and never losing the one that it replaces."""

import filecmp
import itertools
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ibpy._errors import InvalidArgument, system_errors
from ibpy.bench._errors import BenchError
from ibpy.bench._plan import Plan, plan_for_this_machine, spread_sweeps
from ibpy.bench._results.claims import narrowed_to_claims
from ibpy.bench._results.run import Run
from ibpy.bench._results.sampling import is_complete
from ibpy.bench._results.store import load, require_writable, save

_MAY_GROW = "repeats", "time_budget"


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


def _run_to_resume(path: Path, choices: Mapping[str, Any]) -> Run:
    require_writable(path)
    run = load(path)
    planned = asdict(run.plan) | asdict(run.plan.settings)
    for name, value in spread_sweeps(choices).items():
        if name in _MAY_GROW and value >= planned[name]:
            run.plan = replace(run.plan, **{name: value})
        elif value != planned[name]:
            fix = "give more, or leave that out" if name in _MAY_GROW else "leave that as is"
            raise InvalidArgument(f"{path} was begun with {name} {planned[name]}; {fix}")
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
    if not is_complete(run):
        raise BenchError(f"{path} holds an unfinished run; add --resume, or remove the file")


@contextmanager
def result_file(
    output: Path | None, plan: Plan | Run, say: Callable[[str], object]
) -> Iterator[Path]:
    """Where a run is kept as it grows. One that is cut short is kept even without `output`."""
    with tempfile.TemporaryDirectory(prefix="ibpy-bench-") as folder, ExitStack() as stack:
        path = output or Path(folder, "run.json")
        if isinstance(plan, Plan) and path.exists() and path.stat().st_size:
            stack.enter_context(_backed_up(path, say))
        try:
            yield path
        except BaseException:
            if run := _unfinished(path):
                kept = output or _save_elsewhere(run)
                say(f"{len(run.trials)} trials are kept; to go on, add --resume --output {kept}")
            raise


@contextmanager
def _backed_up(path: Path, say: Callable[[str], object]) -> Iterator[None]:
    names = (path.with_stem(f"{path.stem}.backup{number}") for number in itertools.count(1))
    backup = next(name for name in names if not name.exists())
    with system_errors(f"cannot keep the run that is in {path}"):
        shutil.copy2(path, backup)
    try:
        yield
    finally:
        if path.exists() and filecmp.cmp(path, backup, shallow=False):
            backup.unlink()
        else:
            say(f"the run that was in {path} is kept as {backup}")


def _unfinished(path: Path) -> Run | None:
    try:
        run = load(path)
    except (BenchError, OSError):
        return None
    return None if is_complete(run) else run


def _save_elsewhere(run: Run) -> Path:
    name = time.strftime("ibpy-bench-%Y%m%d-%H%M%S.json")
    try:
        save(run, path := Path(name))
    except InvalidArgument:  # the working directory is not ours to write in
        save(run, path := Path(tempfile.mkdtemp(), name))
    return path
