"""`ibpy path`: the path to another port, and the service level that the fabric picks for it."""

from __future__ import annotations

import dataclasses
from typing import Any

import click

from ibpy.cli._output import json_option, print_json, print_table
from ibpy.cli._types import DURATION
from ibpy.sa import SAClient, SAError
from ibpy.sa._internal import PathQuery
from ibpy.verbs import Path

_SOURCES = {
    "sa": "chosen by the subnet administrator",
    "route": "from rdma_cm's route",
    "override": "as asked for",
    "default": "the default: there is neither an SA nor rdma_cm to ask",
}
_DROPPING_VL = 15


@click.command(epilog="Example: ibpy lab run --on ibsim -- ibpy path node3 --qos-class 8")
@click.argument("dest")
@click.option("--device", "-d", metavar="DEV[:PORT]", help="The port to start from.")
@click.option("--service-id", metavar="N", help="For TCP port P over rdma_cm: 0x01060000 + P.")
@click.option("--qos-class", metavar="N", help="The QoS class; on RoCE, the IP type of service.")
@click.option("--pkey", metavar="N", help="The partition.  [default: the port's first]")
@click.option("--sl", metavar="N", help="Insist on this service level.")
@click.option("--mtu", metavar="BYTES", help="Such as 2048, 2K, '>=1024' or best.")
@click.option(
    "--rate",
    "rate_gbps",
    metavar="RATE",
    help="Such as 100, 100G, '>=25G' or best.",
)
@click.option("--timeout", type=DURATION, default=10, show_default=True)
@json_option
def command(dest: str, device: str | None, timeout: float, as_json: bool, **options: Any) -> None:
    """Show the path to DEST, its service level and virtual lane.

    DEST is a GID, a GUID, a LID or a node name. On RoCE it is an IP address or a host name.
    """
    PathQuery.parse(dest, options)  # A mistyped value is named even where there is no device.
    with SAClient(device, timeout=timeout) as sa:
        path = sa.path(dest, **options)
        try:
            vl = sa.vl(path)
        except SAError:  # Some show their SL2VL tables only to trusted ports.
            vl = None
    if as_json:
        gids = {"dgid": str(path.dgid), "sgid": path.sgid and str(path.sgid)}
        print_json(dataclasses.asdict(path) | gids | {"vl": vl})
    else:
        print_table(["Path to", _port(path.dgid, path.dlid)], _rows(path, vl))


def _port(gid: object, lid: int) -> str:
    return f"{gid} (LID {lid})" if lid else str(gid)


def _rows(path: Path, vl: int | None) -> list[tuple[str, object]]:
    lanes = {
        None: "unknown: only an SA can tell",
        _DROPPING_VL: "15: packets on this SL are dropped",
    }
    return [
        ("From", _port(path.sgid, path.slid)),
        ("SL", f"{path.sl}, {_SOURCES[path.sl_source]}"),
        ("VL", lanes.get(vl, vl)),
        ("MTU", f"{path.mtu} bytes"),
        ("Rate", f"{path.rate_gbps:g} Gb/s" if path.rate_gbps else "the port's full speed"),
        ("P_Key", f"{path.pkey:#06x}"),
        (
            "Packet lifetime",
            f"{path.packet_lifetime} ({4.096e-3 * 2**path.packet_lifetime:.4g} ms)",
        ),
    ]
