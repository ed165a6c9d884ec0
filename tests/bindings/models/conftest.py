import contextlib

import pytest

from support.ranks import Ranks


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    with contextlib.closing(Ranks(tmp_path_factory)) as pool:
        yield pool


@pytest.fixture(scope="module")
def ranks(pool):
    """Each of gloo's groups has a thread that polls, so no rank idles through the other tests."""
    yield pool
    pool.stop()
