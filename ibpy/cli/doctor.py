"""`ibpy doctor`"""

from dataclasses import asdict

import click

from ibpy.cli._output import json_option, print_json, print_table


@click.command("doctor", epilog="Example: ibpy doctor --device mlx5_0:1")
@click.option("--device", "names", multiple=True, metavar="DEV", help="Check only this device.")
@json_option
def command(names: tuple[str, ...], as_json: bool) -> None:
    """Check that RDMA can work here, and say how to fix it.

    It makes a real transfer on each device, and fails if it finds a problem. A warning costs one
    feature, and does not fail it.
    """
    from ibpy.lab._internal import examine

    findings = list(examine(list(names)))
    healthy = all(finding.level != "problem" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": [asdict(finding) for finding in findings]})
    else:
        rows: list[tuple[str, str, str]] = []
        for finding in findings:
            rows.append((finding.level, finding.check, finding.detail))
            if finding.fix:
                rows.append(("", "", f"Fix: {finding.fix}"))
        print_table(("Result", "Check", "Detail"), rows)
    if not healthy:
        raise SystemExit(1)
