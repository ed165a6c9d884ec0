"""A store's folders are in the order in which their runs took over."""

import contextlib

import pytest

import sparsesync
from sparsesync.engine.store import claim
from sparsesync.engine.store.objects import Objects
from sparsesync.engine.store.routes import run_folders

#: The older run's name sorts last, so it would win a tie of serial numbers.
OLD, NEW = "20270101T000000Z-f", "20270101T000000Z-0"
SECOND = 10**9


def claim_as(store, run):
    return claim.claim_folder(store, run, {OLD: SECOND, NEW: 2 * SECOND}[run], age_s=60)


@pytest.mark.parametrize(("first", "second"), [(OLD, NEW), (NEW, OLD)])
@pytest.mark.parametrize("before", ["write", "names"])
def test_runs_that_begin_at_once_leave_the_newer_one_last(tmp_path, first, second, before):
    """The second run does all of its claim just before the first one writes, or looks again."""
    claimed, store = [], Objects(tmp_path)

    def attempt(store, run):
        with contextlib.suppress(sparsesync.TransportError):
            claimed.append(claim_as(store, run))

    def write(name, data):
        del store.write
        if before == "write":
            attempt(Objects(tmp_path), second)
        store.write(name, data)
        if before == "names":
            attempt(Objects(tmp_path), second)

    store.write = write
    attempt(store, first)
    assert max(claimed).run == NEW


def test_a_claim_that_is_repeated_finds_its_folder(tmp_path):
    store = Objects(tmp_path)
    assert [claim_as(store, NEW), claim_as(store, NEW)] == 2 * run_folders(store)


def test_an_epoch_that_the_clock_cannot_have_reached_bars_nobody(tmp_path):
    store = Objects(tmp_path)
    claim.claim_folder(store, OLD, 86_400 * SECOND, age_s=60)
    assert claim_as(store, NEW).serial == 2


def test_a_store_that_lists_nothing_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(Objects, "names", lambda *args: [])
    with pytest.raises(sparsesync.TransportError, match="does not list"):
        claim_as(Objects(tmp_path), NEW)


def test_the_listings_do_not_follow_the_number_of_runs(tmp_path, monkeypatch):
    real, listed = Objects.names, []
    for serial in range(1, 200):
        (tmp_path / f"{serial:06d}-20260101T000000Z-{serial:x}").mkdir()
    monkeypatch.setattr(Objects, "names", lambda *args: listed.append(args) or real(*args))
    assert claim_as(Objects(tmp_path), NEW).serial == 200
    assert len(listed) < 25


def test_a_folder_whose_epoch_could_not_be_written_is_used_again(tmp_path):
    (tmp_path / f"000001-{NEW}" / "epochs").mkdir(parents=True)
    assert claim_as(Objects(tmp_path), NEW).serial == 1
    with pytest.raises(sparsesync.TransportError, match="has taken over"):
        claim_as(Objects(tmp_path), OLD)
