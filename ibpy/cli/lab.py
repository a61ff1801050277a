"""`ibpy lab`: runs a command where there are RDMA devices."""

import dataclasses
import typing
from collections.abc import Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal

import click
from click.core import ParameterSource

from ibpy._errors import Timeout
from ibpy.cli import _fail
from ibpy.cli._types import DURATION, INTEGER
from ibpy.lab import FABRICS, GuestCrash, fabric
from ibpy.lab._internal import fabric_class

TIMED_OUT, GUEST_CRASHED = 124, 125


def _fields(name: str) -> list[dataclasses.Field[Any]]:
    options: Any = fabric_class(name)
    return [field for field in dataclasses.fields(options) if "help" in field.metadata]


def _click_type(hint: Any) -> dict[str, Any]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (UnionType, typing.Union):
        return _click_type(next(argument for argument in arguments if argument is not NoneType))
    if origin is tuple:
        return _click_type(arguments[0]) | {"multiple": True}
    if origin is Literal:
        return {"type": click.Choice(arguments)}
    if hint is bool:
        return {"is_flag": True}
    return {"type": {Path: click.Path(path_type=Path), int: INTEGER}.get(hint, hint)}


def _fabric_options() -> Iterator[click.Option]:
    """An option that several fabrics have is described by the first."""
    for name in FABRICS:
        hints = typing.get_type_hints(fabric_class(name))
        for field in _fields(name):
            owners = [f for f in FABRICS if field.name in {other.name for other in _fields(f)}]
            if name != owners[0]:
                continue
            yield click.Option(
                [f"--{field.name.replace('_', '-')}"],
                default=field.default,
                show_default=bool(field.default),
                help=f"({', '.join(owners)}) {field.metadata['help']}",
                **_click_type(hints[field.name]),
            )


@click.group(epilog="Example: ibpy lab run --on vm -- pytest")
def command() -> None:
    """Run programs where there are RDMA devices."""


@command.command(
    context_settings={"allow_interspersed_args": False},
    epilog="Example: ibpy lab run --on vm -- ibv_devices",
)
@click.option("--on", type=click.Choice(FABRICS), required=True, help="The fabric to run on.")
@click.option("--timeout", type=DURATION, help="End the command after this long.")
@click.option(
    "--share",
    type=click.Path(exists=True, file_okay=False),
    multiple=True,
    help="Keep a guest's writes to this folder, as for the current one.",
)
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@click.pass_context
def run(
    context: click.Context,
    /,
    on: str,
    timeout: float | None,
    share: tuple[str, ...],
    words: tuple[str, ...],
    **options: Any,
) -> None:
    """Run COMMAND on a fabric, with IBPY_DEVICE set.

    \b
    host   this machine's devices, or rxe or siw links made for the run
    vm     real rxe0, rxe1 and siw0 in a QEMU guest
    soft   the embedded soft0 and soft1; needs no root and no kernel support
    ibsim  a simulated InfiniBand subnet with a real OpenSM
    vm-ib  that subnet in a QEMU guest, with Linux's own ib0 on it

    The status is the command's; 124 at the time limit, and 125 if the guest crashed.
    """
    given = {
        name: value
        for name, value in options.items()
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT
    }
    if foreign := given.keys() - {field.name for field in _fields(on)}:
        raise click.UsageError(f"--{min(foreign).replace('_', '-')} does not apply to --on {on}")
    try:
        context.exit(fabric(on, **given).run(words, timeout=timeout, share=share))
    except Timeout as error:
        _fail(str(error), TIMED_OUT)
    except GuestCrash as error:
        _fail(str(error), GUEST_CRASHED)


run.params.extend(_fabric_options())
