"""Mends, each reverted by a patch, for the simulator and the scenarios to find again."""

from dataclasses import replace

from simulation.standins import importers
from sparsesync.control.core import agreement
from sparsesync.control.core.announcer import Announcer
from sparsesync.control.core.ballots import Ballots
from sparsesync.control.core.member import Member
from sparsesync.control.core.messages import Outcome
from sparsesync.control.core.runs import RunRecord
from sparsesync.control.core.tally import Tally
from sparsesync.control.core.voter import Voter
from sparsesync.engine.layout.ownership import fingerprint
from sparsesync.engine.store.claim import next_folder
from sparsesync.engine.store.routes import run_folders
from sparsesync.engine.store.writer import Writer


def wrap(patch, cls, name, wrapper):
    real = getattr(cls, name)
    patch.setattr(cls, name, lambda *args, **options: wrapper(real, *args, **options))


def beliefs_outlive_their_description(patch):
    def describe(real, self, run, source):
        if not self.described or self.described.run != run.run:
            real(self, run, source)

    wrap(patch, Member, "describe", describe)
    for site in importers(fingerprint):
        patch.setattr(*site, lambda description, rank: b"")


def a_relay_counts_current_versions(patch):
    def delivered(self, sealed):
        return min([sealed, *(self.standings[name].status.committed for name in self.connected)])

    patch.setattr(Tally, "delivered", delivered)


def a_rollback_is_forgotten_with_the_connection(patch):
    def hear(real, self, standing, now_s):
        real(self, replace(standing, status=replace(standing.status, rejected=-1)), now_s)

    wrap(patch, Tally, "hear", hear)


def only_the_newest_version_can_be_missed(patch):
    def miss(real, self, version):
        if version == self.release.last:
            real(self, version)

    wrap(patch, Announcer, "miss", miss)


def a_rank_waits_for_laggards_that_wait_for_it(patch):
    patch.setattr(Announcer, "laggards", lambda self, version: self.tally.laggards())


def a_rank_starts_streaming_alone(patch):
    async def begin(*args):
        pass

    patch.setattr(agreement, "begin_streaming", begin)


def a_rank_that_drops_out_says_nothing(patch):
    patch.setattr(Voter, "greeting", lambda self: [])


def a_ballot_passes_with_a_rank_missing(patch):
    wrap(patch, Ballots, "__init__", lambda real, self, ranks: real(self, max(ranks - 1, 1)))


def a_lost_outcome_counts_as_no(patch):
    async def decide(real, *args):
        return await real(*args) or Outcome(0, False, 0)

    wrap(patch, Voter, "decide", decide)


def ranks_that_fall_out_of_step_stay_so(patch):
    def cast(real, self, rank, vote):
        return real(self, rank, vote) if vote.number >= self._number else []

    wrap(patch, Ballots, "cast", cast)


def a_version_is_sealed_by_its_first_rank(patch):
    def advance(real, self, rank, progress):
        real(self, rank, progress)
        self.announce = replace(self.announce, sealed=max(self.announce.sealed, progress.captured))

    wrap(patch, RunRecord, "advance", advance)


def an_old_runs_acknowledgement_counts(patch):
    def follow(real, self, run):
        committed, followed = self.status.committed, real(self, run)
        self.status = replace(self.status, committed=committed)
        return followed

    wrap(patch, Member, "follow", follow)


def a_stale_trainer_is_followed(patch):
    patch.setattr(Member, "_is_stale", lambda *args: False)


def runs_are_stored_in_the_order_of_their_first_writes(patch):
    def find_folder(self):
        return next_folder(run_folders(self._store), self._run.run)

    patch.setattr(Writer, "_find_folder", find_folder)
