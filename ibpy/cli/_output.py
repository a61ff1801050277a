"""The two ways in which a command prints results: one JSON document, or a table."""

import json
from collections.abc import Iterable, Sequence

import click

from ibpy._text import printable

json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON document and nothing else."
)


def print_json(document: object) -> None:
    click.echo(json.dumps(document, indent=2, allow_nan=False))


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], *, title: str | None = None
) -> None:
    """Cells are shown as plain text, never as markup, and are never cut short."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(Text(heading), overflow="fold") for heading in headings),
        title=title and Text(printable(title)),
        title_justify="left",
        box=None,
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console = Console()
    if console.is_terminal:
        console.print(table)
        return
    console.width = 10_000  # a row stays on one line for grep
    for line in console.render_lines(table, pad=False):
        click.echo("".join(segment.text for segment in line).rstrip())
