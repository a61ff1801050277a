"""What other packages of ibpy may use of `completion`, beyond its public names."""

from ibpy.completion._engine import MAX_BUDGET

__all__ = ["MAX_BUDGET"]
