from ibpy._errors import Error


class BenchError(Error):
    """A run could not go on, or a result file could not be read."""


def reason(error: Exception) -> str:
    """What went wrong, without the "[Errno 5]" that an OSError starts with."""
    return getattr(error, "strerror", None) or str(error)
