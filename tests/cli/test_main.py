import click
import pytest

from ibpy.cli import _ibpy


def all_commands(group, path=()):
    yield path
    if isinstance(group, click.Group):
        context = click.Context(group)
        for name in group.list_commands(context):
            yield from all_commands(group.get_command(context, name), (*path, name))


@pytest.mark.parametrize("path", list(all_commands(_ibpy)), ids=" ".join)
def test_every_help_has_an_example(cli, path):
    status, output, _ = cli(*path, "--help")
    assert status == 0
    assert "Example" in output
    assert "...\n" not in output.partition("Commands:")[2], "a summary is cut short"


@pytest.mark.parametrize("arguments", [["devcies"], ["devices", "--jsno"], ["\x1b[2J"]])
def test_wrong_usage_is_one_plain_line_and_status_2(cli, arguments):
    status, output, errors = cli(*arguments)
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert errors.strip().isprintable()
