"""What other packages of ibpy may use of `bench`, beyond its public names."""

from ibpy.bench import _demo as demo
from ibpy.bench._nodes.remote import Address
from ibpy.bench._plan import Cell, parse_cpus
from ibpy.bench._report import tables
from ibpy.bench._report.report import Report, check_destinations
from ibpy.bench._running.launch import Launch
from ibpy.bench._running.resume import choose_plan, result_file

__all__ = [
    "Address",
    "Cell",
    "Launch",
    "Report",
    "check_destinations",
    "choose_plan",
    "demo",
    "parse_cpus",
    "result_file",
    "tables",
]
