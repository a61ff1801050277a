from ibpy._conformance.waiting import eventually

__all__ = ["eventually"]
