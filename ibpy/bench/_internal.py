"""What other packages of ibpy may use of `bench`, beyond its public names."""

from ibpy.bench import _demo as demo
from ibpy.bench._nodes.remote import Address
from ibpy.bench._plan import (
    SHORT_TRIALS,
    TIME_FOR_MATRIX,
    TIME_TO_COMPARE,
    Cell,
    parse_combination,
    parse_cpus,
    parse_strategy,
)
from ibpy.bench._report import tables
from ibpy.bench._report.report import Destinations, Report
from ibpy.bench._running.launch import Launch
from ibpy.bench._running.resume import choose_plan, result_file

__all__ = [
    "SHORT_TRIALS",
    "TIME_FOR_MATRIX",
    "TIME_TO_COMPARE",
    "Address",
    "Cell",
    "Destinations",
    "Launch",
    "Report",
    "choose_plan",
    "demo",
    "parse_combination",
    "parse_cpus",
    "parse_strategy",
    "result_file",
    "tables",
]
