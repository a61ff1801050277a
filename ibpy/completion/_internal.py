"""What other packages of ibpy may use of `completion`, beyond its public names."""

from ibpy.completion._engine import MAX_BUDGET
from ibpy.completion._thread import EngineThread

__all__ = ["MAX_BUDGET", "EngineThread"]
