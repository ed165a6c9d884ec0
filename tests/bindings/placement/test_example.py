"""The example of an engine with a loader of its own."""

import runpy
from pathlib import Path


def test_the_examples_engine_equals_a_cold_start_after_each_update(capsys):
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "engine_placement.py"))
    assert capsys.readouterr().out.count("equal to a cold start: True") == 3
