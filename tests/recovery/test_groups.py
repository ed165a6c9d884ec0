"""The ranks of one subscriber, when something fails between them."""

import signal

import psutil
import pytest

import sparsesync
from support.actors import Coordinator, Engine, Trainer
from support.recovering import eventually, halves, on_all, start_group


@pytest.fixture
def cluster(start, address, tmp_path):
    """A group that holds version 1, and has staged version 2."""
    coordinator = start(Coordinator, address)
    trainer = start(Trainer, coordinator=address)
    ranks = start_group(start, Engine, tmp_path, address)
    first = halves(trainer.publish())
    assert on_all(ranks, "update") == first
    second = halves(trainer.publish())
    assert on_all(ranks, "stage") == [2, 2]
    return coordinator, trainer, ranks, first, second


def test_a_rank_that_cannot_learn_the_outcome_is_not_ready(cluster, start, address):
    coordinator, _, ranks, first, second = cluster
    ranks[0].commit_aside()
    assert ranks[0].holding()[1] is None, "it claims a version that its group may yet refuse"
    coordinator.kill()
    with pytest.raises(sparsesync.CommitError, match=r"coordinator was lost.*not ready"):
        ranks[0].committed()
    assert ranks[0].holding()[:2] == (None, None)
    # The other rank never votes, so it knows that the ballot did not pass.
    with pytest.raises(sparsesync.CommitError, match=r"out of reach.*still at version 1"):
        ranks[1].commit(0.3)
    assert ranks[1].holding() == first[1]

    start(Coordinator, address)
    assert on_all(ranks, "update") == second


def test_a_rank_whose_peer_dies_goes_back(cluster):
    _, _, ranks, first, _ = cluster
    ranks[0].commit_aside()
    ranks[1].kill()
    with pytest.raises(sparsesync.CommitError, match="still at version 1"):
        ranks[0].committed()
    assert ranks[0].holding() == first[0]


def test_a_rank_whose_peer_is_late_goes_back_and_so_does_the_peer(cluster):
    _, _, ranks, first, second = cluster
    for rank in ranks:
        with pytest.raises(sparsesync.CommitError, match="did not answer in time"):
            rank.commit(0.2)
    assert on_all(ranks, "holding") == first
    assert on_all(ranks, "update") == second


def test_a_group_rolls_back_together(cluster):
    _, trainer, ranks, first, second = cluster
    assert on_all(ranks, "commit") == second
    assert on_all(ranks, "use", "rollback") == [1, 1]
    assert on_all(ranks, "holding") == first
    third = halves(trainer.publish())
    assert on_all(ranks, "update") == third


@pytest.mark.parametrize("noticed_by", ["verify", "resume"])
def test_drift_on_one_rank_is_repaired_with_no_new_version(cluster, noticed_by):
    _, _, ranks, _, second = cluster
    on_all(ranks, "commit")
    assert [error for _, error in on_all(ranks, "attempt", 0.2)] == ["DeadlineError"] * 2
    if noticed_by == "resume":
        on_all(ranks, "use", "suspend")
    ranks[1].zero()
    assert not any(on_all(ranks, "use", noticed_by))
    assert ranks[1].holding()[1] is None
    assert on_all(ranks, "update") == second


def test_ranks_that_stream_at_different_speeds_end_at_one_version(start, tmp_path):
    trainer = start(Trainer, history_size=1 << 14)
    ranks = start_group(start, Engine, tmp_path, trainer.address(), staging_size=0)
    trainer.publish()
    assert on_all(ranks, "stage") == [1, 1]
    ranks[0].signal_at_bucket(signal.SIGSTOP, 1)
    ranks[1].commit_aside()  # It has all of version 1, and waits for the other rank.
    ranks[0].send("commit")
    eventually(lambda: ranks[0].state() == psutil.STATUS_STOPPED)
    assert ranks[1].holding()[1] is None
    later = [halves(trainer.publish()) for _ in range(8)]
    ranks[0].signal(signal.SIGCONT)
    assert [ranks[0].result(), ranks[1].committed()] in later


def test_a_stream_that_fails_on_one_rank_leaves_none_ready(start, tmp_path):
    trainer = start(Trainer)
    ranks = start_group(start, Engine, tmp_path, trainer.address(), staging_size=0)
    truth = halves(trainer.publish())
    ranks[1].fail_writes(1)
    for rank in ranks:
        rank.send("update")
    for rank in ranks:
        with pytest.raises(sparsesync.CommitError, match=r"out of memory.*not ready"):
            rank.result()
        assert rank.holding()[1] is None
    assert on_all(ranks, "update") == truth
