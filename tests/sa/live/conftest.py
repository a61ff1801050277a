import os
from pathlib import Path

import pytest

import ibpy
from ibpy.sa import SAClient


def pytest_collection_modifyitems(items):
    """There is only one master to kill."""
    items.sort(key=lambda item: "killing_the_master" in item.name)


@pytest.fixture
def sa():
    with SAClient(timeout=60) as sa:
        yield sa


@pytest.fixture
def await_event():
    """Waits for a port event that comes after the test has begun."""
    with ibpy.open() as device, device.events() as events:

        def wait(type):
            while events.get(60).type is not type:
                pass

        yield wait


@pytest.fixture
def edit(await_event):
    """Changes one of OpenSM's files until the test ends."""
    originals = {}

    def write(file, text):
        file.write_text(text)
        await_event(ibpy.EventType.CLIENT_REREGISTER)

    def replace(name, old, new):
        file = Path(os.environ["IBPY_IBSIM_DIR"], name)
        originals.setdefault(file, file.read_text())
        write(file, file.read_text().replace(old, new))

    yield replace
    for file, text in originals.items():
        write(file, text)
