"""The tuner against a simulated link: a token bucket, with kernels of fixed speeds."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sparsesync.control.core.pools import MAX_DEPTH, Pool
from sparsesync.control.core.tuner import FIRST_GAP, LAST_GAP, REMEMBERED, Pacer, SentBucket, Tuner

MBIT = 1e6 / 8
BUCKETS, PLAIN_BYTES, COMPACT_BYTES = 16, 460_000, 60_000
KERNEL_S = {"compact": 0.007, "plain": 0.004}


@dataclass
class Link:
    rate: float
    #: This much of each bucket passes at once.
    burst: int = 0
    pool: Pool = field(default_factory=Pool)
    tuner: Tuner = field(default_factory=Tuner)
    #: What the hosts' scheduling adds to each bucket's time.
    delays_s: Iterator[float] = field(default_factory=lambda: itertools.repeat(2e-5))

    def carry(self, bucket, kernel_s=0.0):
        self.tuner.packed(kernel_s)
        self.tuner.sent(bucket)
        link_s = max(bucket.wire_bytes - self.burst, 0) / self.rate + next(self.delays_s)
        self.tuner.arrived(bucket, link_s, kernel_s)

    def update(self, slowdown=1):
        """Returns how many of its buckets went plain."""
        self.tuner.begin(self.pool, "auto")
        forms = []
        for _ in range(BUCKETS):
            forms.append(form := self.tuner.encoding())
            nbytes = PLAIN_BYTES if form == "plain" else COMPACT_BYTES
            self.carry(SentBucket(form, nbytes, PLAIN_BYTES), KERNEL_S[form] * slowdown)
        return forms.count("plain")

    def updates(self, count):
        return [self.update() for _ in range(count)]


def seconds(form, rate):
    return max(KERNEL_S[form], (PLAIN_BYTES if form == "plain" else COMPACT_BYTES) / rate)


def test_a_fast_link_starts_compact_and_is_plain_from_the_second_update():
    link = Link(10_000 * MBIT)
    assert link.updates(3) == [0, BUCKETS, BUCKETS]
    assert link.tuner.why.startswith("plain: at ")
    assert "compact should take" in link.tuner.why


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.floats(1, 5), st.floats(1, 5))
@example(1.0, 2.7734375)
def test_it_settles_on_plain_only_for_a_clear_gain_whatever_came_before(first, second):
    link = Link(10**first * MBIT)
    link.updates(3)
    link.rate = 10**second * MBIT
    plain = link.updates(FIRST_GAP + 3)[-2:]
    form = "plain" if min(plain) > BUCKETS / 2 else "compact"
    gain = 1 - seconds("plain", link.rate) / seconds("compact", link.rate)
    assert gain > 0.24 if form == "plain" else gain < 0.27


def test_plain_is_given_up_when_it_turns_out_to_gain_little(monkeypatch):
    monkeypatch.setitem(KERNEL_S, "plain", 0.97 * KERNEL_S["compact"])
    plain = Link(100_000 * MBIT).updates(2 * LAST_GAP)
    assert sum(plain) == plain[1] == BUCKETS


def test_kernels_that_take_milliseconds_never_try_plain():
    link = Link(100_000 * MBIT)
    assert not any(link.update(slowdown=0.1) for _ in range(2 * LAST_GAP))


def test_busy_hosts_do_not_make_a_fast_link_look_slow():
    link = Link(10_000 * MBIT, delays_s=itertools.cycle([0.009, 0.002, 0.0003, 0.003]))
    assert link.updates(8)[1:] == [BUCKETS] * 7


def test_a_drop_in_the_rate_changes_the_same_update():
    link = Link(1000 * MBIT, burst=65_536)
    assert link.updates(3)[-1] == BUCKETS
    link.rate /= 10
    assert link.updates(3) == [1, 0, 0]
    assert link.tuner.rate == pytest.approx(100 * MBIT, rel=0.2)


def test_delays_of_compact_buckets_do_not_outdate_a_fast_rate():
    link = Link(10_000 * MBIT)
    link.tuner.begin(link.pool, "auto")
    link.carry(SentBucket("dense", 1 << 21))
    link.delays_s = itertools.chain([0.002] * BUCKETS, itertools.repeat(2e-5))
    assert link.updates(2) == [0, BUCKETS]


def test_a_drop_that_only_compact_buckets_met_outdates_the_rate_from_before():
    link = Link(500 * MBIT)
    link.tuner.begin(link.pool, "auto")
    link.carry(SentBucket("dense", 1 << 21))
    assert not any(link.updates(2))
    link.rate /= 10
    # Such kernels would make plain the better form at the old rate.
    assert not any(link.update(slowdown=2) for _ in range(2 * REMEMBERED))
    assert link.tuner.why.startswith("compact: at 50 Mbit/s")


def test_a_burst_that_hides_a_slow_link_costs_only_ever_rarer_probes():
    link = Link(100 * MBIT, burst=65_536)
    plain = link.updates(4 * LAST_GAP)
    assert max(plain) == 1
    assert 3 <= sum(plain) <= 8
    link.rate *= 100
    assert link.updates(LAST_GAP + 1)[-1] == BUCKETS


def test_a_link_that_looks_slow_is_not_probed():
    assert not any(Link(50 * MBIT).updates(LAST_GAP - 1))


def test_a_busy_moment_is_not_taken_for_slow_kernels():
    link = Link(200 * MBIT, burst=65_536)
    link.updates(3)
    link.update(slowdown=20)
    assert max(link.updates(3)) <= 1


def test_a_rate_cap_counts_as_the_links_rate():
    link = Link(10_000 * MBIT, pool=Pool(rate=100 * MBIT))
    assert not any(link.updates(LAST_GAP + 2))
    assert link.tuner.rate == 100 * MBIT


def test_what_is_configured_is_obeyed():
    link = Link(MBIT, pool=Pool(encoding="plain", bucket_size=5000, depth=9, compress=False))
    tuner = link.tuner
    assert link.updates(2) == [BUCKETS] * 2
    assert tuner.why == "plain: as configured"
    assert (tuner.bucket_bytes(1 << 22), tuner.depth(5000), tuner.compresses()) == (5000, 9, False)


@pytest.mark.parametrize(("mbit", "compresses"), [(100, True), (10_000, False)])
def test_one_bucket_of_a_full_copy_decides_its_compression(mbit, compresses):
    link = Link(mbit * MBIT)
    link.tuner.begin(link.pool, "auto")
    assert (link.tuner.depth(1 << 21), link.tuner.compresses()) == (1, False)
    link.carry(SentBucket("dense", 1 << 21))
    assert link.tuner.compresses() == compresses
    assert link.tuner.depth(1 << 21) > 1


def test_a_long_path_gets_a_round_trip_in_flight_and_more_streams():
    link = Link(1000 * MBIT, tuner=Tuner(round_trip_s=0.08))
    link.updates(3)
    assert link.tuner.depth(PLAIN_BYTES) * PLAIN_BYTES > 0.08 * link.rate
    assert link.tuner.depth(1) == MAX_DEPTH
    assert (link.tuner.streams(Pool(), "tcp"), link.tuner.streams(Pool(), "ucx")) == (4, 1)


def test_updates_with_no_changes_teach_nothing():
    tuner = Tuner()
    for _ in range(3):
        tuner.begin(Pool(), "auto")
        tuner.sent(bucket := SentBucket(tuner.encoding(), 0))
        tuner.arrived(bucket, 0.0, 0.0)
    assert (tuner.encoding(), tuner.rate) == ("compact", None)


def test_the_pacer_queues_senders_and_banks_no_idle_time():
    pacer = Pacer()
    assert [pacer.delay_s(100, 100, now_s) for now_s in (0, 0, 10)] == [1, 2, 1]


def test_an_empty_bucket_that_took_time_is_no_rate_of_zero():
    tuner = Tuner()
    for _ in range(3):
        tuner.begin(Pool(), "auto")
        tuner.packed(1.0)
        tuner.sent(empty := SentBucket("compact", 0, PLAIN_BYTES))
        tuner.arrived(empty, 0.001, 0.0)
    assert tuner.encoding() == "compact"
