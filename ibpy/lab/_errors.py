"""How a lab itself can fail, as opposed to the command that runs in it."""

from ibpy._errors import Error


class LabError(Error):
    """The fabric could not be set up. The command did not run."""


class GuestCrash(LabError):
    """The guest's kernel or QEMU died. `console` holds all that they printed."""

    def __init__(self, message: str, console: str = "") -> None:
        super().__init__(message)
        self.console = console
