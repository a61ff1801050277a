from ibpy._errors import Error


class BenchError(Error):
    """A run could not go on, or a result file could not be read."""
