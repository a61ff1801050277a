"""What the command line uses of this package."""

from ibpy._conformance.command import report, trial

__all__ = ["report", "trial"]
