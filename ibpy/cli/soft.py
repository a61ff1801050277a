"""`ibpy soft`: faults, counters and captures for programs that run on the embedded device."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click
from click.core import ParameterSource

from ibpy.cli._output import json_option, print_json, print_table
from ibpy.cli._types import DURATION, INTEGER, SHARE
from ibpy.lab import LabError
from ibpy.lab._internal import stop_signals
from ibpy.lab.faults import Faults
from ibpy.lab.soft import SoftFabric

_IMPAIRMENTS = ("drop", "duplicate", "reorder", "delay")
_QUALIFIERS = {"seed", "reliable", "after", "qp_num"}

_device_argument = click.argument("device", default="soft0")
_pid_option = click.option("--pid", type=INTEGER, help="Act on the fabric that this process is on.")


def _attach(pid: int | None) -> SoftFabric:
    return SoftFabric.attach() if pid is None else SoftFabric.of_process(pid)


@contextmanager
def _stop_signals_held() -> Iterator[None]:
    """So that what was begun is also ended, whenever the signal comes."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _wait(seconds: float | None) -> None:
    if seconds is None:
        signal.sigwait(stop_signals())
    else:
        signal.sigtimedwait(stop_signals(), seconds)


@click.group(epilog="Example: ibpy soft fault soft0 --drop 1% --seconds 10 --pid 4711")
def command() -> None:
    """Disturb and watch programs that run on the embedded device.

    Without --pid, the fabric is that of the surrounding lab, or else your default one.
    """


@command.command(epilog="Example: ibpy soft fault soft1 --down --seconds 2")
@_device_argument
@click.option("--drop", type=SHARE, help="Lose datagrams (such as 1% or 0.01).")
@click.option("--duplicate", type=SHARE, help="Deliver datagrams twice.")
@click.option("--reorder", type=SHARE, help="Let datagrams be overtaken.")
@click.option("--delay", type=DURATION, help="Make every datagram late (such as 10ms).")
@click.option("--seed", type=INTEGER, default=0, help="Fixes which datagrams suffer.")
@click.option("--reliable", is_flag=True, help="Treat RC packets like datagrams.")
@click.option("--fail-send", metavar="STATUS", help="Fail one send, e.g. with RETRY_EXC_ERR.")
@click.option("--fail-recv", metavar="STATUS", help="Fail one receive.")
@click.option("--fail-registrations", type=INTEGER, metavar="COUNT", help="Fail them with ENOMEM.")
@click.option(
    "--fail-connect",
    metavar="HOW",
    help="Fail one connect: rejected, lost, unreachable, no-route or no-address.",
)
@click.option("--delay-connect", type=DURATION, help="Make every connect slow.")
@click.option("--disconnect", is_flag=True, help="End the port's rdma_cm connections.")
@click.option("--after", type=INTEGER, default=0, metavar="COUNT", help="Let this many pass first.")
@click.option("--qp-num", type=INTEGER, help="Fail a request of this QP only.")
@click.option("--down", is_flag=True, help="Take the port down.")
@click.option("--gid", metavar="GID", help="Replace the port's GID of the same IP version.")
@click.option("--lid", metavar="N", help="Change the port's LID.")
@click.option("--pkey", metavar="N", multiple=True, help="Replace the P_Key table (repeatable).")
@click.option("--reregister", is_flag=True, help="Raise CLIENT_REREGISTER.")
@click.option("--fail-device", is_flag=True, help="Fail the whole device.")
@click.option("--remove-device", is_flag=True, help="Unplug the device.")
@click.option("--seconds", type=DURATION, help="Wait this long, then end these faults.")
@_pid_option
def fault(device: str, seconds: float | None, pid: int | None, **wanted: Any) -> None:
    """Make DEVICE misbehave, until `ibpy soft heal`. It may also be a simulated host."""
    source = click.get_current_context().get_parameter_source
    if all(source(name) is ParameterSource.DEFAULT for name in wanted.keys() - _QUALIFIERS):
        raise click.UsageError("name at least one fault, such as --drop 0.1 or --down")
    # Bad values show on a fabric of our own, before the program has felt any of the others.
    with SoftFabric.create(1) as scratch:
        _inject(Faults("soft0", scratch), wanted)
    with _attach(pid) as fabric, _stop_signals_held():
        if seconds is None and fabric._is_unused_default:
            raise LabError("no program is on your default fabric; start it first, or give --pid")
        faults = Faults(device, fabric)
        _inject(faults, wanted)
        if seconds is not None:
            _wait(seconds)
            faults.clear()


@command.command(epilog="Example: ibpy soft heal soft1")
@_device_argument
@_pid_option
def heal(device: str, pid: int | None) -> None:
    """End the faults of DEVICE. Its addresses and P_Keys stay as they are."""
    with _attach(pid) as fabric:
        Faults(device, fabric).heal()


@command.command(epilog="Example: ibpy soft counters soft0 --sl 3 --json")
@_device_argument
@click.option("--sl", type=INTEGER, help="Show only the traffic of this service level.")
@_pid_option
@json_option
def counters(device: str, sl: int | None, pid: int | None, as_json: bool) -> None:
    """Show what all programs have counted on DEVICE."""
    with _attach(pid) as fabric:
        counts = fabric.port(device).counters(sl)
    if as_json:
        print_json(counts)
    else:
        print_table(["counter", device], counts.items())


@command.command(epilog="Example: ibpy soft capture traffic.pcap --seconds 5")
@click.argument("file", type=click.Path(dir_okay=False))
@click.option("--seconds", type=DURATION, help="Stop after this long.")
@_pid_option
def capture(file: str, seconds: float | None, pid: int | None) -> None:
    """Write the fabric's packets to a pcap FILE, until interrupted."""
    with _attach(pid) as fabric, _stop_signals_held(), fabric.capture(file):
        click.echo("Capturing; stop with Ctrl-C.", err=True)
        _wait(seconds)


def _inject(faults: Faults, wanted: dict[str, Any]) -> None:
    impairments = {name: wanted[name] for name in _IMPAIRMENTS if wanted[name] is not None}
    after, qp_num = wanted["after"], wanted["qp_num"]
    if impairments:
        faults._add_impairments(impairments, wanted["seed"], wanted["reliable"])
    if (status := wanted["fail_send"]) is not None:
        faults.fail_completion(status, queue="send", after=after, qp_num=qp_num)
    if (status := wanted["fail_recv"]) is not None:
        faults.fail_completion(status, queue="recv", after=after, qp_num=qp_num)
    if (count := wanted["fail_registrations"]) is not None:
        faults.fail_registration(after=after, count=count)
    if (how := wanted["fail_connect"]) is not None:
        faults.fail_connect(how, after=after)
    if (seconds := wanted["delay_connect"]) is not None:
        faults.delay_connect(seconds)
    if wanted["disconnect"]:
        faults.disconnect()
    if wanted["down"]:
        faults.port_down()
    if wanted["gid"] is not None:
        faults.change_gid(wanted["gid"])
    if wanted["lid"] is not None:
        faults.change_lid(wanted["lid"])
    if wanted["pkey"]:
        faults.change_pkeys(wanted["pkey"])
    if wanted["reregister"]:
        faults.reregister()
    if wanted["fail_device"]:
        faults.fail_device()
    if wanted["remove_device"]:
        faults.remove_device()
