from ibpy._errors import Error


class LinkError(Error):
    """An interface or a namespace could not be made or reached, or an interface has failed."""
