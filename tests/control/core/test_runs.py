"""Which of two runs is the newer."""

from dataclasses import replace

from sparsesync.control.core.announcer import Announcer
from sparsesync.control.core.coordinator import Coordinator
from sparsesync.control.core.member import Member
from sparsesync.control.core.messages import Admitted, Announce, Join, Offer, Refused, Run, Status
from sparsesync.control.core.tally import Tally
from sparsesync.control.tasks import Signal


def lone_member():
    return Member(Join("engine", "instance", "default", 0, 1), Signal(), 1.0)


def test_a_trainer_with_a_slow_clock_is_followed_if_it_is_its_own_coordinator():
    member, old = lone_member(), Run("old", 200, ("",), b"")
    assert member.follow(old)
    assert not member.follow(Run("stale", 100, ("127.0.0.1:1",), b""))
    assert member.follow(Run("new", 100, ("",), b""))
    assert not member.follow(old)


def test_a_superseded_trainer_that_never_heard_its_epoch_is_still_fenced_off():
    hub = Coordinator()
    for peer, run in enumerate(["old", "new", "old"]):
        sends = hub.receive(peer, Offer(run, 0, 0, 1, "", b""), may_publish=True, now_ns=1)
    assert sends == [(2, Refused("a newer run, new, has taken over", final=True))]


def test_a_run_whose_ranks_heard_different_epochs_keeps_the_highest():
    hub, member = Coordinator(), lone_member()
    hub.receive(0, Join("engine", "instance", "default", 0, 1), may_publish=False, now_ns=1)
    for rank, epoch in enumerate((100, 300)):
        offer = Offer("run", epoch, rank, 2, "127.0.0.1:1", b"")
        sends = hub.receive(1 + rank, offer, may_publish=True, now_ns=1)
    told = {peer: m for peer, m in sends if isinstance(m, Admitted | Run)}
    assert [told[peer].epoch for peer in range(3)] == [300] * 3
    assert member.follow(told[0]) and member.follow(replace(told[0], epoch=100))
    assert not member.follow(replace(told[0], run="stale", epoch=200))


def test_a_stale_trainer_that_nobody_can_fence_off_is_told():
    hub, tally = Coordinator(), Tally("stale", 0, 0)
    hub.receive(0, Offer("stale", 100, 0, 1, "127.0.0.1:1", b""), may_publish=True, now_ns=1)
    for message in Join("engine", "instance", "default", 0, 2), Status("stale", superseded=True):
        sends = hub.receive(1, message, may_publish=False, now_ns=1)
    tally.hear(dict(sends)[0], 0)
    assert tally.refused_by == "engine"


def test_a_restarted_coordinator_seals_what_ranks_at_different_versions_have_all_captured():
    """Otherwise a staleness bound holds the slower rank for engines that wait for a seal."""
    hub = Coordinator()
    for rank, newest in enumerate((5, 6)):
        offer = Offer("run", 100, rank, 2, "", b"")
        announcer = Announcer(offer, Tally("run", 0, 0), 1000, Signal())
        for version in range(1, newest + 1):
            announcer.begin(version)
            announcer.end(version, 10, {})
        announcer.heard(Announce("run", begun=1, sealed=3), 0)
        _, *captures = greeting = announcer.greeting(None, "127.0.0.1:1")
        assert [progress.captured for progress in captures] == list(range(3, newest + 1))
        for message in greeting:
            hub.receive(rank, message, may_publish=True, now_ns=1)
    assert hub.announce() == Announce("run", begun=1, sealed=5, changed=20)
