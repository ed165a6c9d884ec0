import contextlib
import os
import signal

import pytest

from support.nursery import Nursery
from support.startup import sitecustomize

# Importing it served this process. This serves every Python that a test starts.
STARTUP = os.path.dirname(sitecustomize.__file__)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), STARTUP]))

# Background jobs and nohup start with these ignored, and the tests' children would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    import torch

    needy = [item for item in items if item.get_closest_marker("gpu")]
    if needy and not torch.cuda.is_available():
        for item in needy:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def nursery():
    with contextlib.closing(Nursery()) as nursery:
        yield nursery


@pytest.fixture
def start(nursery):
    """Starts processes, which end with the test."""
    yield nursery.start
    nursery.clear()
