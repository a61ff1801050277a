"""`ibpy bench`: measures ways of handling completions, and redraws saved results."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import click

from ibpy import bench, lab
from ibpy._text import printable
from ibpy._values import normalize_name, parse_rate
from ibpy.bench import WORKLOADS, Plan, Run, Settings
from ibpy.bench._internal import Address, Launch, choose_plan, parse_cpus, result_file
from ibpy.cli._bench_output import Outputs, Progress
from ibpy.cli._output import json_option
from ibpy.cli._types import DURATION, INTEGER, SIZE
from ibpy.completion import LAYOUTS, SENDERS, STRATEGIES

_FILE = click.Path(dir_okay=False, path_type=Path)
_PLAN_OPTIONS = {field.name for field in (*fields(Plan), *fields(Settings))}
_LAUNCH_OPTIONS = "serve", "peer", "devices", "cpus", "timeout"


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
    callback=_parsed(lambda name: name if ":" in name else normalize_name(name)),
    metavar=f"[{'|'.join(STRATEGIES)}]",
    help="Repeatable. Default: all. MODULE:CLASS names one of your own.",
)
@_axis("sender", list(SENDERS), "Repeatable. Default: both.")
@click.option("--seconds", type=DURATION, help=f"Of load in a repeat. Default: {Settings.seconds}.")
@click.option("--repeats", type=INTEGER, help=f"Default: {Plan.repeats}.")
@click.option("--pings", type=INTEGER, help=f"Timed in each repeat. Default: {Settings.pings}.")
@click.option("--warmup", type=DURATION, help=f"Of load before. Default: {Settings.warmup}.")
@click.option(
    "--size",
    type=SIZE,
    help=f"Of a datagram's payload. Default: {Settings.size}, if the MTU allows.",
)
@click.option(
    "--rate",
    "rate_mbps",
    callback=_parsed(lambda text: parse_rate(text) / 1e6),
    metavar="BITS",
    help="Offered load each way, such as 500M or 10G. Default: unlimited.",
)
@click.option("--streams", type=INTEGER, help="Sockets, each with its own generator thread.")
@click.option("--budget", type=INTEGER, help=f"Completions in a poll. Default: {Settings.budget}.")
@click.option("--queue-depth", type=INTEGER, help=f"Default: {Settings.queue_depth}.")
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
    callback=_parsed(Address.parse),
    metavar="HOST[:PORT]",
    help="Be the other end of one run, listening on this address.",
)
@click.option(
    "--peer",
    callback=_parsed(Address.parse),
    metavar="HOST[:PORT]",
    help="Run against the server there.",
)
@click.option("--timeout", type=DURATION, help="Seconds to wait for a silent node. Default: 30.")
@click.option("--output", type=_FILE, help="Keep the result in this JSON file as it grows.")
@click.option("--resume", is_flag=True, help="Finish the run that is in the --output file.")
@_output_options
@click.option("--measure-only", is_flag=True, hidden=True)
def cq(on: str | None, **options: Any) -> None:
    """Measure shared and split CQs under each way of handling them.

    The default run takes about two minutes; under emulation its trials are fewer and shorter.
    Under srun or mpirun the ranks pair up, and rank 0 reports for all.
    """
    choices = {k: v for k, v in options.items() if k in _PLAN_OPTIONS and v not in (None, ())}
    launch = Launch(on, **{name: options[name] for name in _LAUNCH_OPTIONS})
    for number in signal.SIGTERM, signal.SIGHUP:  # so that these too save the run
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)

    if options["serve"] and (choices or any(options[name] for name in ("output", "report", "csv"))):
        _say("the client chooses what to measure, and gets the results; ignoring those options")
    if not launch.coordinates:
        launch.serve(_say)
        return

    output = options["output"]
    plan = choose_plan(
        choices, output, resume=options["resume"], claims_only=options["claims_only"]
    )
    outputs = Outputs(options["as_json"], options["report"], options["csv"])
    outputs.check([output] if output else [])
    inner = options["measure_only"]  # the command outside the lab does all the talking
    with (
        nullcontext(output) if inner else result_file(output, _say) as path,
        Progress() as progress,
    ):
        run = launch.measure(plan, path, progress, partial(_command_in_lab, options))
    if not inner:
        outputs.show({"Results": run})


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


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


def _command_in_lab(options: dict[str, Any], output: Path) -> list[str]:
    """This command again, to measure only: drawing would be slow under emulation."""
    rate = options["rate_mbps"]
    given = options | {"report": None, "csv": None, "output": output, "measure_only": True}
    given["cpus"] = tuple(",".join(map(str, sorted(cpus))) for cpus in options["cpus"])
    given["rate_mbps"] = rate and f"{rate:f}M"
    words = [sys.executable, "-P", "-m", "ibpy", "bench", "cq"]
    for option in cq.params:
        value, flag = given.get(option.name or ""), option.opts[0]
        for item in value if isinstance(value, tuple) else (value,):
            if item is not None and item is not False:
                words.append(flag if item is True else f"{flag}={item}")
    return words
