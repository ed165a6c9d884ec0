import contextlib

import pytest

from support.nursery import Nursery
from support.proxy import address_of, reserve_port


@pytest.fixture(scope="session")
def nursery():
    with contextlib.closing(Nursery()) as nursery:
        yield nursery


@pytest.fixture
def start(nursery):
    """Starts processes, which end with the test."""
    yield nursery.start
    nursery.clear()


@pytest.fixture
def address():
    """For a server that is restarted."""
    with reserve_port() as sock:
        yield address_of(sock)
