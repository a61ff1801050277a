"""`ibpy conformance`"""

from importlib.util import find_spec
from pathlib import Path

import click


@click.command("conformance", epilog="Example: ibpy conformance --device mlx5_0")
@click.option("--device", "names", multiple=True, metavar="DEV", help="Test only this device.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="ibpy-conformance.md",
    show_default=True,
    help="Where to write the report.",
)
def command(names: tuple[str, ...], output: Path) -> None:
    """Run the conformance suite, and write a report to send back.

    It tests each usable device. The report has the versions, the outcome of each test, and where an
    adapter differs from its profile. The command fails if a test does, known deviations aside.
    """
    if not all(map(find_spec, ["pytest", "pytest_timeout", "xdist"])):
        raise click.ClickException("the suite needs pytest; run `pip install 'ibpy[conformance]'`")
    from ibpy._conformance._internal import report, trial

    devices = trial.choose(list(names))
    output.open("a").close()  # a bad path is refused now, and an earlier report is kept till then
    trials = list(trial.try_devices(devices, click.echo))
    output.write_text(report.render(trials), encoding="utf-8")
    click.echo("\n" + "\n".join(map(report.summary, trials)))
    click.echo(f"The report is in {click.format_filename(output)}")
    if any(found.failures for found in trials):
        raise SystemExit(1)
