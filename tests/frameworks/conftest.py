import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def python(tmp_path, monkeypatch):
    """Runs Python in examples/, offline, and gives its output. Nothing that it starts survives."""
    monkeypatch.syspath_prepend(EXAMPLES)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(EXAMPLES), os.environ["PYTHONPATH"]]),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }

    def run(*arguments):
        log = tmp_path / "output"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=EXAMPLES,
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            assert process.wait() == 0, log.read_text()[-8000:]
        finally:
            process.terminate()  # Lets torchrun end its ranks, which have sessions of their own.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        return log.read_text()

    return run
