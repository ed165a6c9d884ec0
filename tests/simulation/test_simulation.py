import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from simulation import bugs
from simulation.peers import Broken
from simulation.world import Scenario, play


def test_a_batch_of_schedules_keeps_every_promise_and_uses_every_feature():
    seen = Counter()
    for seed in range(30):
        try:
            seen += play(seed).seen
        except Exception as error:
            error.add_note(f"to see how: python -m simulation --replay {seed}")
            raise
    features = {"staged commit", "streaming commit", "rollback", "relayed", "held", "from a store"}
    assert set(seen) == features


@pytest.mark.parametrize("staging_size", [None, 0], ids=["staged and undone", "half copied"])
def test_an_update_outlives_the_description_that_it_began_under(staging_size):
    """Each life of the relay cuts the run anew, and so does a move to the trainer and back."""
    scenario = Scenario(
        relay="trainer",
        trainer_ranks=2,
        engines=((2, "relay"), (1, "relay,trainer")),
        staging_size=staging_size,
        faults=("publish", "restart relay", "roll back", "publish", "restart relay", "drift"),
    )
    seen = sum((play(seed, scenario).seen for seed in range(4)), Counter())
    assert seen["rollback" if staging_size is None else "streaming commit"]


def test_a_seed_replays_in_another_process():
    lines = []
    play(7, log=lines.append)
    other = subprocess.run(
        [sys.executable, "-m", "simulation", "--replay", "7"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONHASHSEED": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert len(lines) > 100 and other.stdout.splitlines() == lines


def storm(*faults, **features):
    """A scenario that dwells on a few faults, so that a few schedules are enough."""
    return Scenario(faults=("publish", *faults), **features)


GROUP = {"engines": ((2, "trainer"),)}
BUGS = {
    bugs.beliefs_outlive_their_description: (
        "claims what it does not hold",
        storm("publish", "drift", "serve the store", has_store=True),
    ),
    bugs.a_relay_counts_current_versions: (
        "stuck",
        storm("roll back", relay="trainer", engines=((1, "relay"),) * 2, staleness=1, mischief=0.2),
    ),
    bugs.a_rollback_is_forgotten_with_the_connection: (
        "stuck",
        storm("roll back", "reset", staleness=1),
    ),
    bugs.only_the_newest_version_can_be_missed: (
        "stuck",
        storm("restart engine", staleness=1, min_changed=2000, history_size=0),
    ),
    bugs.a_rank_waits_for_laggards_that_wait_for_it: (
        "stuck",
        storm("restart engine", trainer_ranks=2, staleness=1, mischief=0.2),
    ),
    bugs.a_rank_starts_streaming_alone: (
        "no convergence",
        storm(staging_size=0, mischief=0.2, **GROUP),
    ),
    bugs.a_rank_that_drops_out_says_nothing: (
        "no convergence",
        storm("reset in a commit", staging_size=0, **GROUP),
    ),
    bugs.a_ballot_passes_with_a_rank_missing: ("a group is split", storm(**GROUP)),
    bugs.a_lost_outcome_counts_as_no: (
        "a group is split",
        storm("reset in a commit", **GROUP),
    ),
    bugs.ranks_that_fall_out_of_step_stay_so: (
        "no convergence",
        storm("reset", frailty=0.2, **GROUP),
    ),
    bugs.a_version_is_sealed_by_its_first_rank: (
        "never captured",
        storm(trainer_ranks=2, frailty=0.2),
    ),
    bugs.an_old_runs_acknowledgement_counts: (
        "counted before it committed",
        storm("start trainer"),
    ),
    bugs.a_stale_trainer_is_followed: (
        "stale trainer",
        Scenario(has_coordinator=True, faults=("start trainer", "restart coordinator")),
    ),
    bugs.runs_are_stored_in_the_order_of_their_first_writes: (
        "no convergence",
        storm(
            *("start trainer", "start trainer", "restart coordinator", "partition"),
            has_coordinator=True,
            has_store=True,
            engines=((1, "store"),),
            frailty=0.2,
        ),
    ),
}


@pytest.mark.parametrize("plant", BUGS, ids=lambda plant: plant.__name__)
def test_a_planted_bug_is_caught(plant):
    symptom, scenario = BUGS[plant]
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        seed = next(seed for seed in range(200) if symptom in broken_by(seed, scenario))
    assert not broken_by(seed, scenario)


def broken_by(seed, scenario):
    try:
        play(seed, scenario)
    except Broken as broken:
        return str(broken)
    return ""
