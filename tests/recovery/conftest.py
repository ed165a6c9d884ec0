import pytest

from support.proxy import address_of, reserve_port


@pytest.fixture
def address():
    """For a server that is restarted."""
    with reserve_port() as sock:
        yield address_of(sock)
