"""The benchmark behind `ibpy bench cq`: which way of handling completions is best on a fabric.

Make a `Plan`, `run` it, and read the `document` of the `Run` that comes back.
"""

from ibpy.bench._errors import BenchError
from ibpy.bench._plan import WORKLOADS, Plan, Settings
from ibpy.bench._results.between_runs import compare
from ibpy.bench._results.run import Run
from ibpy.bench._results.store import document, load, save
from ibpy.bench._running.session import run

__all__ = [
    "WORKLOADS",
    "BenchError",
    "Plan",
    "Run",
    "Settings",
    "compare",
    "document",
    "load",
    "run",
    "save",
]
