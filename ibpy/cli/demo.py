"""`ibpy demo`: an IP link over RDMA, on whatever this machine has."""

import os
import sys
from dataclasses import asdict
from functools import partial

import click

from ibpy import lab
from ibpy.bench._internal import demo, tables
from ibpy.cli._bench_output import Progress, show_table
from ibpy.cli._output import json_option, print_json, print_table
from ibpy.ipoib._internal import gain_tun_privilege
from ibpy.verbs._internal import is_embedded


@click.command(epilog="Example: ibpy demo --on vm")
@click.option("--on", type=click.Choice(lab.FABRICS), help="Start this lab and run in it.")
@json_option
def command(on: str | None, as_json: bool) -> None:
    """Link two nodes over RDMA, and run ping and iperf3 across.

    It uses a real device if there is one, and otherwise the embedded one. It needs no root.
    """
    say = partial(click.echo, err=as_json)
    devices = None if on else demo.choose_devices()
    if devices is None:
        if not on:
            say("This machine has no RDMA device. For real rxe in a guest, add --on vm.")
        again = [sys.executable, "-m", "ibpy", "demo", *(["--json"] if as_json else [])]
        sys.exit(lab.fabric(on or "soft").run(again))

    inside = lab.current()
    unprivileged = gain_tun_privilege()
    kind = "the embedded device" if is_embedded(devices[0]) else "real RDMA"
    say(f"Device: {' and '.join(dict.fromkeys(devices))} ({kind}", nl=False)
    say(", under emulation, which is slow)" if inside and inside.emulated else ")")
    if with_linux := demo.has_linux_peer():
        say(f"Nodes: ibpy at 203.0.113.1, and ib0 of Linux {os.uname().release} at 203.0.113.2")
    else:
        say("Nodes: 203.0.113.1 and 203.0.113.2, each in a network namespace", nl=False)
        say(" inside a user namespace" if unprivileged else "")
    if missing := demo.missing_packages():
        say(f"For all of the figures, install {' and '.join(missing)}.")

    links = [demo.measure(devices, layout) for layout in demo.LAYOUTS]
    if as_json:
        comparison = None if with_linux else demo.compare_briefly(devices)
        fabric = inside.name if inside else "host"
        document = {"format": 1, "fabric": fabric, "devices": devices, "comparison": comparison}
        print_json(document | {"links": list(map(asdict, links))})
        return
    click.echo()
    print_table(
        ["CQs", "MTU", "ping, median", "iperf3 TCP"],
        (
            [x.layout, x.mtu, _show(x.ping_ms, "{:.3g} ms"), _show(x.tcp_mbps, "{:,.0f} Mbit/s")]
            for x in links
        ),
    )
    if with_linux:
        return
    click.echo()
    with Progress(logging=False) as progress:
        comparison = demo.compare_briefly(devices, progress)
    show_table(tables.brief(comparison))
    click.echo("Too short to settle anything: `ibpy bench cq` runs the whole matrix.")


def _show(figure: float | None, template: str) -> str:
    return "-" if figure is None else template.format(figure)
