"""Runs the `sparsesync` command as a user would."""

import contextlib
import json
import os
import subprocess
import sys

import psutil
from typer.testing import CliRunner

from sparsesync.__main__ import app

COMMAND = [sys.executable, "-m", "sparsesync"]


def environment(**extra):
    return {**os.environ, "OMP_NUM_THREADS": "1", **extra}


def run(*arguments, prefix=(), **extra):
    command = [*prefix, *COMMAND, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=environment(**extra), timeout=280
    )


def invoke(*arguments):
    """In this process, which saves importing torch again. Errors are raised, not printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def invoke_json(*arguments):
    return json.loads(invoke(*arguments, "--json"))


@contextlib.contextmanager
def started(*arguments, **extra):
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        stdout=pipe,
        stderr=pipe,
        text=True,
        env=environment(**extra),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(stream, text):
    assert any(text in line for line in stream), f"the output ended without {text!r}"


def children_of(process):
    return psutil.Process(process.pid).children(recursive=True)


def assert_ended(processes):
    _, left = psutil.wait_procs(processes, timeout=20)
    assert [p for p in left if p.status() != psutil.STATUS_ZOMBIE] == []
