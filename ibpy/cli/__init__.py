"""The `ibpy` command. Each public module here is one subcommand, defined as its `command`."""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
from typing import NoReturn

import click

from ibpy._errors import Error, InvalidArgument
from ibpy._text import printable
from ibpy._values import normalize_name

FAILURE, WRONG_USAGE, INTERRUPTED = 1, 2, 130


class _LazyGroup(click.Group):
    """Imports only the subcommand that runs: under emulation every import shows."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(
    cls=_LazyGroup,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": normalize_name,
    },
    epilog="Example: ibpy lab run --on soft -- ibpy devices",
)
@click.version_option(package_name="ibpy")
def _ibpy() -> None:
    """RDMA for Python, from the verbs up to a working IP link."""


def _fail(message: str, status: int) -> NoReturn:
    click.echo("ibpy: " + "\n".join(map(printable, message.split("\n"))), err=True)
    sys.exit(status)


def _fill_closed_streams() -> None:
    """Else the next file that we open would take the number, and get a command's output."""
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:
            null = os.open(os.devnull, os.O_RDWR)  # the lowest free number, so the stream's own
            os.set_inheritable(null, True)
            setattr(sys, name, os.fdopen(null, "r+", errors="replace", closefd=False))


def main(arguments: list[str] | None = None) -> NoReturn:
    """Runs a command and exits: 0 for success, 1 for a failure, 2 for wrong usage."""
    _fill_closed_streams()
    try:
        sys.exit(_ibpy.main(arguments, prog_name="ibpy", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(WRONG_USAGE)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "ibpy"
        _fail(f"{' '.join(error.format_message().split())} (see {command} --help)", WRONG_USAGE)
    except click.ClickException as error:
        _fail(error.format_message(), FAILURE)
    except click.Abort:
        sys.exit(INTERRUPTED)
    except InvalidArgument as error:
        _fail(str(error), WRONG_USAGE)
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        _fail(subject + (error.strerror or str(error)), FAILURE)
    except Error as error:
        _fail(str(error), FAILURE)
