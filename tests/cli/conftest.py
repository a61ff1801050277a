import pytest

from ibpy.cli import main


@pytest.fixture
def cli(capsys):
    """Runs `ibpy` in this process, and gives its status, standard output and standard error."""

    def run(*arguments):
        with pytest.raises(SystemExit) as exited:
            main(list(arguments))
        return exited.value.code or 0, *capsys.readouterr()

    return run
