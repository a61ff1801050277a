"""`ibpy ipoib`: run an IP interface on an RDMA device, and look into one that runs."""

import logging
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from ibpy import completion, verbs
from ibpy._text import printable
from ibpy.cli._output import json_option, print_json, print_table
from ibpy.cli._types import INTEGER, SIZE
from ibpy.ipoib import Interface, read_status
from ibpy.ipoib._internal import DEFAULT_PORT, DEFAULT_QUEUE_DEPTH, MODES

_netns_option = click.option(
    "--netns", metavar="NS", help="The interface's network namespace: a name or a path."
)


def _handling_option(
    name: str, choices: Iterable[str], default: str, text: str
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        name, type=click.Choice(list(choices)), default=default, show_default=True, help=text
    )


@click.group(epilog="Example: ibpy ipoib up ib0 --device rxe0 --address 203.0.113.1/24")
def command() -> None:
    """Carry IP over an RDMA device."""


@command.command(epilog="Example: ibpy ipoib up ib0 --device rxe0 --address 203.0.113.1/24")
@click.argument("name")
@click.option("--device", metavar="DEV[:PORT]", help="By default $IBPY_DEVICE, or the first.")
@click.option("--address", "addresses", metavar="CIDR", multiple=True, help="IPv4 or IPv6; repeat.")
@click.option("--dhcp", is_flag=True, help="Lease an IPv4 address, with its routes and MTU.")
@_netns_option
@click.option("--mtu", type=SIZE, help="By default the most that the link carries.")
@click.option("--pkey", metavar="N", help="The partition. By default the port's first.")
@click.option("--qkey", metavar="N", help="Keep links on one RoCE network apart.")
@click.option("--sl", type=INTEGER, help="Override the service level of every path.")
@click.option("--gid-index", type=INTEGER, help="Override the choice of GID.")
@click.option(
    "--mode", type=click.Choice(MODES), help="By default datagram, unless peers are given."
)
@click.option(
    "--peer", "peers", metavar="HOST[:PORT]", multiple=True, help="A node to connect to; repeat."
)
@click.option(
    "--listen", metavar="HOST[:PORT]", help=f"Where to take connections. Port {DEFAULT_PORT}."
)
@_handling_option("--layout", completion.LAYOUTS, completion.DEFAULT_LAYOUT, "Which CQs there are.")
@_handling_option(
    "--strategy", completion.STRATEGIES, completion.DEFAULT_STRATEGY, "Who polls them."
)
@_handling_option(
    "--sender", completion.SENDERS, completion.DEFAULT_SENDER, "How sends are posted."
)
@click.option(
    "--queue-depth",
    type=INTEGER,
    default=DEFAULT_QUEUE_DEPTH,
    show_default=True,
    help="Datagrams under way.",
)
@click.option(
    "--queues", type=INTEGER, default=1, show_default=True, help="Threads that share the flows."
)
@click.option("--offload/--no-offload", default=True, help="Segment, coalesce, offload checksums.")
@click.option("--capture", metavar="FILE", help="Write every frame to a pcap file.")
@click.option("--verbose", "-v", is_flag=True, help="Also log paths and port events.")
def up(name: str, device: str | None, gid_index: int | None, verbose: bool, **options: Any) -> None:
    """Run the interface NAME until SIGINT or SIGTERM."""
    with ExitStack() as stack:
        stack.enter_context(_logging(logging.DEBUG if verbose else logging.INFO))
        signals = stack.enter_context(_noting_signals())
        opened = stack.enter_context(verbs.open(device, gid_index=gid_index))
        interface = stack.enter_context(Interface(name, device=opened, **options))
        click.echo(_headline(interface.status()), err=True)
        while not (signals or interface.wait(timeout=0.25)):
            pass


@contextmanager
def _logging(level: int) -> Iterator[None]:
    log, handler = logging.getLogger("ibpy"), logging.StreamHandler()
    before = log.level
    log.addHandler(handler)
    log.setLevel(level)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(before)


@contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Yields the signals that have come. An exception could be lost, or cut a clean-up short."""
    noted: list[int] = []
    stops = signal.SIGINT, signal.SIGTERM
    before = {stop: signal.signal(stop, lambda number, _: noted.append(number)) for stop in stops}
    try:
        yield noted
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)


@command.command(epilog="Example: ibpy ipoib status ib0 --json")
@click.argument("name")
@_netns_option
@json_option
def status(name: str, netns: str | None, as_json: bool) -> None:
    """Show the neighbours, paths, groups and counters of NAME."""
    report = read_status(name, netns=netns)
    if as_json:
        print_json(report)
        return
    click.echo(_headline(report))
    click.echo(printable("completions: {layout}, {strategy}, {sender}".format_map(report)))
    if dhcp := report.get("dhcp"):
        click.echo(printable(_lease_line(dhcp)))
    drops = report["stats"].pop("drops")
    tables = {key: report[key] for key in ("neighbours", "paths", "connections", "groups")}
    tables["counters"] = [{"counter": key, "count": n} for key, n in report["stats"].items()]
    tables["drops"] = [{"reason": reason, "packets": count} for reason, count in drops.items()]
    for title, rows in tables.items():
        if rows:
            click.echo()
            cells = (["-" if cell is None else cell for cell in row.values()] for row in rows)
            print_table([printable(key).replace("_", " ") for key in rows[0]], cells, title=title)


def _lease_line(dhcp: dict[str, Any]) -> str:
    parts = [f"DHCP: {dhcp['state']}"]
    if dhcp["address"]:
        term = "good" if dhcp["seconds_left"] is None else f"{dhcp['seconds_left']} s more"
        parts.append(f"{dhcp['address']} from {dhcp['server']} for {term}")
    return ", ".join([*parts, f"client identifier {dhcp['client_id']}"])


def _headline(report: dict[str, Any]) -> str:
    state = "up" if report["carrier"] else f"no carrier ({report['no_carrier_reason']})"
    parts = [f"{report['name']}: {state} on {report['device']}", f"{report['mode']} mode"]
    parts += [f"MTU {report['mtu']}", *report["addresses"]]
    parts += [f"another node has {address}" for address in report.get("duplicates", ())]
    if report["link_address"]:
        parts += [f"P_Key {report['pkey']:#06x}", f"link address {report['link_address']}"]
    if report["listening_on"]:
        parts.append(f"listening on {report['listening_on']}")
    return printable(", ".join(parts))
