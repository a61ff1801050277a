"""`ibpy bench`: measures ways of handling completions, and redraws saved results."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ibpy import bench, lab
from ibpy._text import parse_size, printable
from ibpy.bench import WORKLOADS, Plan, Run, Settings, _ranks, _remote, _tables
from ibpy.bench._claims import narrowed_to_claims
from ibpy.bench._plan import parse_cpus, parse_rate, plan_for_this_machine, short_plan
from ibpy.bench._resuming import require_replaceable, result_file, run_to_resume
from ibpy.bench._session import run_with
from ibpy.bench._team import Placement, Team, checked_timeout, local_team
from ibpy.cli._bench_output import Outputs, Progress, show_table
from ibpy.cli._output import json_option
from ibpy.completion import LAYOUTS, SENDERS, STRATEGIES

_FILE = click.Path(dir_okay=False, path_type=Path)
_PLAN_OPTIONS = {field.name for field in (*fields(Plan), *fields(Settings))}


def _axis(flag: str, names: Sequence[str], help: str) -> Callable[[Any], Any]:
    return click.option(f"--{flag}", f"{flag}s", multiple=True, type=click.Choice(names), help=help)


def _parsed(parse: Callable[[str], object]) -> Callable[[object, object, Any], object]:
    def callback(context: object, parameter: object, value: Any) -> object:
        if isinstance(value, tuple):
            return tuple(map(parse, value))
        return None if value is None else parse(value)

    return callback


def _output_options(function: Any) -> Any:
    page = click.option("--report", type=_FILE, help="Write one HTML page with plots.")
    table = click.option("--csv", type=_FILE, help="Write a row for each cell.")
    return page(table(json_option(function)))


@click.group(epilog="Example: ibpy bench cq --on soft --report cq.html")
def command() -> None:
    """Measure which way of handling completions is best."""


@command.command(epilog="Example: ibpy bench cq --on soft --output cq.json --report cq.html")
@click.option("--on", type=click.Choice(lab.FABRICS), help="Start this lab and run in it.")
@_axis("workload", list(WORKLOADS), "Repeatable. Default: udp.")
@_axis("layout", list(LAYOUTS), "Repeatable. Default: all.")
@click.option(
    "--strategy",
    "strategies",
    multiple=True,
    metavar=f"[{'|'.join(STRATEGIES)}]",
    help="Repeatable. Default: all. MODULE:CLASS names one of your own.",
)
@_axis("sender", list(SENDERS), "Repeatable. Default: both.")
@click.option("--seconds", type=float, help=f"Of load in a repeat. Default: {Settings.seconds}.")
@click.option("--repeats", type=int, help=f"Default: {Plan.repeats}.")
@click.option("--pings", type=int, help=f"Timed in each repeat. Default: {Settings.pings}.")
@click.option("--warmup", type=float, help=f"Seconds of load before. Default: {Settings.warmup}.")
@click.option(
    "--size",
    callback=_parsed(parse_size),
    metavar="BYTES",
    help=f"Of a datagram's payload. Default: {Settings.size}, if the MTU allows.",
)
@click.option(
    "--rate",
    "rate_mbps",
    callback=_parsed(parse_rate),
    metavar="BITS",
    help="Offered load each way, such as 500M or 10G. Default: unlimited.",
)
@click.option("--streams", type=int, help="Sockets, each with its own generator thread.")
@click.option("--budget", type=int, help=f"Completions in a poll. Default: {Settings.budget}.")
@click.option("--queue-depth", type=int, help=f"Default: {Settings.queue_depth}.")
@click.option("--claims-only", is_flag=True, help="Measure only the cells that the claims compare.")
@click.option("--cross-check", is_flag=True, default=None, help="Load one cell with iperf3 too.")
@click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="DEVICE[:PORT]",
    help="Give it twice for the sender's and the receiver's.",
)
@click.option(
    "--cpus",
    multiple=True,
    callback=_parsed(parse_cpus),
    metavar="LIST",
    help="Pin to CPUs such as 0-3,8. Give it twice for the sender's and the receiver's.",
)
@click.option(
    "--serve",
    callback=_parsed(_remote.Address.parse),
    metavar="HOST[:PORT]",
    help="Be the other end of one run, listening on this address.",
)
@click.option(
    "--peer",
    callback=_parsed(_remote.Address.parse),
    metavar="HOST[:PORT]",
    help="Run against the server there.",
)
@click.option("--timeout", type=float, help="Seconds to wait for a silent node. Default: 30.")
@click.option("--output", type=_FILE, help="Keep the result in this JSON file as it grows.")
@click.option("--resume", is_flag=True, help="Finish the run that is in the --output file.")
@_output_options
@click.option("--measure-only", is_flag=True, hidden=True)
def cq(on: str | None, **options: Any) -> None:
    """Measure shared and split CQs under each way of handling them.

    The default run takes about two minutes; under emulation its trials are fewer and shorter.
    Under srun or mpirun the ranks pair up, and rank 0 reports for all.
    """
    job, serve, peer = _ranks.current_job(), options["serve"], options["peer"]
    if sum(map(bool, (job, serve, peer))) > 1:
        raise click.UsageError("use only one of --serve, --peer, and srun or mpirun")
    if (inside := lab.current()) and inside.name == on:
        on = None
    elif on and (job or serve or peer):
        options["devices"] = options["devices"] or _devices_in_common(on)
        on = None
    placement = Placement(options["devices"], options["cpus"])
    timeout = checked_timeout(options["timeout"])
    for number in signal.SIGTERM, signal.SIGHUP:  # so that these too save the run
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)

    if serve:
        if _choices(options) or any(options[name] for name in ("output", "report", "csv")):
            _say("the client chooses what to measure, and gets the results; ignoring those options")
        _remote.serve(serve, placement, timeout, lambda at: _say(f"serving one run on {at}"))
    elif job and job.rank:
        _ranks.follow(job, placement, timeout)
    elif job:
        _coordinate(_ranks.lead(job, placement, timeout), options)
    elif peer:
        _coordinate(_remote.peer_team(peer, placement, timeout), options)
    else:
        _coordinate(on or local_team(placement, timeout), options)


@command.command(epilog="Example: ibpy bench report before.json after.json --report both.html")
@click.argument("files", nargs=-1, required=True, type=_FILE, metavar="FILE.json...")
@_output_options
def report(files: Sequence[Path], as_json: bool, report: Path | None, csv: Path | None) -> None:
    """Show saved runs again, and compare each with the first."""
    outputs = Outputs(as_json, report, csv)
    outputs.check(files)
    runs: dict[str, Run] = {}
    for number, path in enumerate(files, 1):
        runs[f"{path} ({number})" if str(path) in runs else str(path)] = bench.load(path)
    outputs.show(runs)


def short_comparison(devices: Sequence[str]) -> None:
    """The end of `ibpy demo`: a few combinations, briefly."""
    with Progress(logging=False) as progress:
        run = bench.document(bench.run(short_plan(), devices=devices, progress=progress))
    show_table(_tables.brief(run))
    click.echo("Too short to settle anything: `ibpy bench cq` runs the whole matrix.")


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


def _devices_in_common(fabric: str) -> Sequence[str]:
    """Separate commands cannot each start a lab, for their labs would not be connected."""
    if fabric not in ("host", "soft"):
        raise click.UsageError(f"start both ends inside one `ibpy lab run --on {fabric}` instead")
    return ("soft0",) if fabric == "soft" else ()


def _choices(options: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k in _PLAN_OPTIONS and v not in (None, ())}


def _plan(options: dict[str, Any]) -> Plan | Run:
    output, choices = options["output"], _choices(options)
    if options["resume"]:
        if not output:
            raise click.UsageError("--resume needs the --output file of the run to finish")
        return run_to_resume(output, choices)
    if output:
        require_replaceable(output)
    plan = plan_for_this_machine(**choices)
    return narrowed_to_claims(plan) if options["claims_only"] else plan


def _coordinate(where: AbstractContextManager[Team] | str, options: dict[str, Any]) -> None:
    """`where` is the nodes, or the name of a lab in which to find them."""
    plan, output = _plan(options), options["output"]
    outputs = Outputs(options["as_json"], options["report"], options["csv"])
    outputs.check([output] if output else [])

    def measure(path: Path) -> Run:
        if isinstance(where, str):
            _measure_in_lab(where, path, options)
            return bench.load(path)
        with Progress() as progress:
            return run_with(where, plan, path, progress)

    if options["measure_only"]:
        measure(output)
        return
    with result_file(output, _say) as path:
        run = measure(path)
    outputs.show({"Results": run})


def _measure_in_lab(fabric: str, path: Path, options: dict[str, Any]) -> None:
    """Only the measuring happens inside: drawing would be slow under emulation."""
    rate = options["rate_mbps"]
    given = options | {"report": None, "csv": None, "output": path.resolve(), "measure_only": True}
    given["cpus"] = tuple(",".join(map(str, sorted(cpus))) for cpus in options["cpus"])
    given["rate_mbps"] = rate and f"{rate:f}M"
    words = [sys.executable, "-P", "-m", "ibpy", "bench", "cq"]
    for option in cq.params:
        value, flag = given.get(option.name or ""), option.opts[0]
        for item in value if isinstance(value, tuple) else (value,):
            if item is not None and item is not False:
                words.append(flag if item is True else f"{flag}={item}")
    if status := lab.fabric(fabric).run(words, share=[path.resolve().parent], stdout=2):
        sys.exit(status)
