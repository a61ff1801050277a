"""Runs as one HTML page that needs no other file, no script and no network."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from ibpy._text import printable
from ibpy.bench._errors import BenchError
from ibpy.bench._report import tables
from ibpy.bench._results.summary import Document


def require_libraries() -> None:
    for name in "jinja2", "matplotlib":
        if not find_spec(name):
            raise BenchError(
                f"reports and figures need {name}; install ibpy with its `report` extra"
            )


def to_html(runs: Mapping[str, Document], comparisons: Sequence[Document] = ()) -> str:
    """`runs` holds each run's document under its title."""
    require_libraries()
    import jinja2

    from ibpy.bench._report import plots

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("ibpy.bench", "data"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["printable"] = lambda value: printable(str(value))
    page = templates.get_template("report.html")
    return page.render(runs=runs, comparisons=comparisons, tables=tables, plots=plots)
