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
from ibpy._values import parse_rate
from ibpy.bench import WORKLOADS, Plan, Run, Settings
from ibpy.bench._internal import (
    SHORT_TRIALS,
    TIME_FOR_MATRIX,
    TIME_TO_COMPARE,
    Address,
    Destinations,
    Launch,
    choose_plan,
    parse_combination,
    parse_cpus,
    parse_strategy,
    result_file,
)
from ibpy.cli._bench_output import Outputs, Progress
from ibpy.cli._output import json_option
from ibpy.cli._types import DURATION, INTEGER, SHARE, SIZE
from ibpy.completion import LAYOUTS, SENDERS, STRATEGIES

_FILE = click.Path(dir_okay=False, path_type=Path)
_PLAN_OPTIONS = {field.name for field in (*fields(Plan), *fields(Settings))}
_LAUNCH_OPTIONS = "serve", "peer", "devices", "cpus", "timeout"
_DESTINATIONS = [field.name for field in fields(Destinations)]


def _axis(flag: str, names: Sequence[str], help: str) -> Callable[[Any], Any]:
    return click.option(f"--{flag}", f"{flag}s", multiple=True, type=click.Choice(names), help=help)


def _parsed(parse: Callable[[Any], object]) -> Callable[[object, object, Any], object]:
    def callback(context: object, parameter: object, value: Any) -> object:
        if isinstance(value, tuple):
            return tuple(map(parse, value))
        return None if value is None else parse(value)

    return callback


def _default(setting: str) -> str:
    return f"Default: {SHORT_TRIALS[setting]}."


def _output_options(function: Any) -> Any:
    folder = click.Path(file_okay=False, path_type=Path)
    page = click.option("--report", type=_FILE, help="Write one HTML page with plots.")
    figures = click.option("--figures", type=folder, help="Write each plot as an SVG file there.")
    cells = click.option("--csv", type=_FILE, help="Write a row for each cell.")
    trials = click.option("--trials-csv", type=_FILE, help="Write a row for each trial.")
    return page(figures(cells(trials(json_option(function)))))


def _outputs(options: dict[str, Any]) -> Outputs:
    files = Destinations(**{name: options[name] for name in _DESTINATIONS})
    return Outputs(options["as_json"], files)


@click.group(epilog="Example: ibpy bench cq --on soft --report cq.html")
def command() -> None:
    """Measure which way of handling completions is best."""


@command.command(epilog="Example: ibpy bench cq --on soft --output cq.json --report cq.html")
@click.option("--on", type=click.Choice(lab.FABRICS), help="Start this lab and run in it.")
@click.option(
    "--compare",
    nargs=2,
    multiple=True,
    callback=_parsed(lambda pair: tuple(map(parse_combination, pair))),
    metavar="A B",
    help="Measure only these two, each as LAYOUT/STRATEGY/SENDER. Repeatable.",
)
@_axis("workload", list(WORKLOADS), "Repeatable. Default: udp.")
@_axis("layout", list(LAYOUTS), "Repeatable. Default: all.")
@click.option(
    "--strategy",
    "strategies",
    multiple=True,
    callback=_parsed(parse_strategy),
    metavar=f"[{'|'.join(STRATEGIES)}]",
    help="Repeatable. Default: all. MODULE:CLASS names one of your own.",
)
@_axis("sender", list(SENDERS), "Repeatable. Default: both.")
@click.option(
    "--time-budget",
    type=DURATION,
    help=f"Sample open questions for this long. Default: {TIME_FOR_MATRIX} s for each load, or "
    f"{TIME_TO_COMPARE} s with --compare.",
)
@click.option("--repeats", type=INTEGER, help="For every cell. Without --time-budget, no more.")
@click.option("--margin", type=SHARE, help='Of "no difference". Default: 10%; 25% for latency.')
@click.option("--seconds", type=DURATION, help=f"Of load in a repeat. {_default('seconds')}")
@click.option("--pings", type=INTEGER, help=f"Timed in each repeat. {_default('pings')}")
@click.option("--warmup", type=DURATION, help=f"Of load before. {_default('warmup')}")
@click.option(
    "--size",
    "sizes",
    type=SIZE,
    multiple=True,
    help=f"Of a datagram's payload. Repeat it to sweep. Default: {Settings.size}, or what fits.",
)
@click.option(
    "--rate",
    "rates_mbps",
    multiple=True,
    callback=_parsed(lambda text: parse_rate(text) / 1e6),
    metavar="BITS",
    help="Offered load each way, such as 500M or 10G; 0 is unlimited. Repeat it to sweep. "
    "Default: a load below saturation.",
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
@click.option("--resume", is_flag=True, help="Finish or extend the run in the --output file.")
@_output_options
@click.option("--measure-only", is_flag=True, hidden=True)
def cq(on: str | None, **options: Any) -> None:
    """Measure shared and split CQs under each way of handling them.

    The default run takes three minutes, and --compare at most one.
    Under srun or mpirun the ranks pair up, and rank 0 reports for all.
    """
    choices = {k: v for k, v in options.items() if k in _PLAN_OPTIONS and v not in (None, ())}
    launch = Launch(on, **{name: options[name] for name in _LAUNCH_OPTIONS})
    for number in signal.SIGTERM, signal.SIGHUP:  # so that these too save the run
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)

    if options["serve"] and (choices or any(options[name] for name in ("output", *_DESTINATIONS))):
        _say("the client chooses what to measure, and gets the results; ignoring those options")
    if not launch.coordinates:
        launch.serve(_say)
        return

    output = options["output"]
    plan = choose_plan(
        choices, output, resume=options["resume"], claims_only=options["claims_only"]
    )
    outputs = _outputs(options)
    outputs.files.check([output] if output else [])
    inner = options["measure_only"]  # the command outside the lab does all the talking
    with (
        nullcontext(output) if inner else result_file(output, plan, _say) as path,
        Progress() as progress,
    ):
        run = launch.measure(plan, path, progress, partial(_command_in_lab, options))
    if not inner:
        outputs.show({"Results": run})


@command.command(epilog="Example: ibpy bench report before.json after.json --report both.html")
@click.argument("files", nargs=-1, required=True, type=_FILE, metavar="FILE.json...")
@_output_options
def report(files: Sequence[Path], **options: Any) -> None:
    """Show saved runs again, and compare each with the first."""
    outputs = _outputs(options)
    outputs.files.check(files)
    runs: dict[str, Run] = {}
    for number, path in enumerate(files, 1):
        runs[f"{path} ({number})" if str(path) in runs else str(path)] = bench.load(path)
    outputs.show(runs)


def _say(text: str) -> None:
    click.echo(printable(text), err=True)


def _command_in_lab(options: dict[str, Any], output: Path) -> list[str]:
    """This command again, to measure only: drawing would be slow under emulation."""
    given = options | dict.fromkeys(_DESTINATIONS) | {"output": output, "measure_only": True}
    given["cpus"] = tuple(",".join(map(str, sorted(cpus))) for cpus in options["cpus"])
    given["rates_mbps"] = tuple(f"{rate:f}M" for rate in options["rates_mbps"])
    words = [sys.executable, "-P", "-m", "ibpy", "bench", "cq"]
    for option in cq.params:
        value, flag = given.get(option.name or ""), option.opts[0]
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, tuple):
                words += flag, *item
            elif item is not None and item is not False:
                words.append(flag if item is True else f"{flag}={item}")
    return words
