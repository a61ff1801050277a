"""`ibpy devices`"""

from collections.abc import Iterator
from typing import Any

import click

from ibpy._text import printable
from ibpy.cli._output import json_option, print_json, print_table

_HEADINGS = "Device", "Port", "State", "Link", "MTU", "Gb/s", "LID", "GID", "GUID"


@click.command("devices", epilog="Example: ibpy lab run --on vm -- ibpy devices --json")
@json_option
def command(as_json: bool) -> None:
    """List the RDMA devices, their ports and the GID to send from.

    With no device it fails, and says how to get one. --json adds the GID and P_Key tables.
    """
    from ibpy.verbs import devices
    from ibpy.verbs._internal import HOW_TO_GET_A_DEVICE, describe

    found = [describe(listed) for listed in devices()]
    if as_json:
        print_json(found)
    elif found:
        print_table(_HEADINGS, (row for device in found for row in _rows(device)))
        for device in found:
            if device["problem"]:
                click.echo(printable(f"{device['name']} is not usable: {device['problem']}"))
    if not found:
        raise click.ClickException(f"no RDMA device found; {HOW_TO_GET_A_DEVICE}")


def _rows(device: dict[str, Any]) -> Iterator[tuple[object, ...]]:
    for port in device["ports"]:
        link = {"INFINIBAND": "InfiniBand", "ETHERNET": "RoCE"}[port["link_layer"]]
        yield (
            device["name"],
            port["number"],
            port["state"],
            "iWARP" if device["transport"] == "IWARP" else link,
            port["mtu"],
            f"{port['rate_gbps']:g}",
            port["lid"] or "-",
            port["gid"] or "-",
            device["guid"],
        )
