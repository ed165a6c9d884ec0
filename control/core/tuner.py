"""Chooses one link's settings from what it has measured, and can say why. No I/O and no clock.

The stages of an update overlap, so it takes as long as the slowest of packing, the link and
unpacking. The plain form is about seven times the bytes of the compact one and less work for the
kernels; it is chosen only when that takes a quarter off the slowest stage, and 10 ms. Comparing
and committing take as long in either form, so less would not show in a whole update, while the
bytes would show on a fabric that training shares.

Compact buckets are small enough to pass in a shaper's burst, so they can show that a link is slow
but not that it is fast. Only plain and dense ones ("heavy") show that. When there have been none
for a while, the start of a pull goes plain as a probe. The choice is made anew for every bucket, so
a probe that does well, or a rate that collapses, changes the rest of the same pull.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field

from sparsesync.control.core.pools import MAX_DEPTH, Pool

DEFAULT_DEPTH = 4
#: Heavy traffic of this size says enough about a link. Less will do if an update has no more.
PROBE_BYTES = 384 << 10
#: A busy host delays any bucket by milliseconds, so less time than this cannot show a slow link.
NOISE_S = 0.025
#: Likewise for all of a pull's compact buckets, which are many, and each delayed anew.
PULL_NOISE_S = 0.05
#: Pulls between probes. The gap doubles each time, until plain is chosen.
FIRST_GAP, LAST_GAP = 4, 64
#: Below this many bytes a second, compressing a full copy gains more than it costs.
SLOW_RATE = 150e6
#: The buckets that are unpacked in one call take at most about this long to arrive.
GROUP_S = 0.5
#: A round trip above this suggests a path on which one TCP window is the limit.
FAR_S = 0.005
#: Plain's share of compact's kernel time: until both are measured, and the believable range.
PLAIN_WORK, PLAIN_WORK_RANGE = 0.6, (0.3, 1.0)
#: Kernel times are the least of so many pulls, since noise only ever adds to them.
REMEMBERED = 4
MIN_GAIN, MIN_GAIN_S = 0.25, 0.01


def is_worth_plain(compact_s: float, plain_s: float) -> bool:
    return compact_s - plain_s > max(MIN_GAIN * compact_s, MIN_GAIN_S)


def bucket_bytes_at(rate: float, most: int) -> int:
    """On a slow link, a twentieth of a second's worth: unpacking follows close behind."""
    return int(min(max(rate / 20, PROBE_BYTES), most))


def depth_at(rate: float, round_trip_s: float, bucket_bytes: float) -> int:
    """Enough buckets of this size to keep the link full for a round trip."""
    return int(min(DEFAULT_DEPTH + rate * round_trip_s / max(bucket_bytes, 1), MAX_DEPTH))


@dataclass(frozen=True)
class SentBucket:
    """One bucket on its way."""

    #: "compact", "plain" or "dense".
    form: str
    wire_bytes: int
    #: What its sparse segments would take in the plain form.
    plain_bytes: int = 0
    #: How long the pool's rate cap held it back.
    paced_s: float = 0.0


@dataclass
class _Flow:
    nbytes: int = 0
    seconds: float = 0.0
    #: The rate of the bucket that was delayed least.
    fastest: float | None = None

    @property
    def rate(self) -> float | None:
        return self.nbytes / self.seconds if self.nbytes and self.seconds else None


@dataclass
class _PullTimes:
    """What one pull has moved, and how long each stage was busy."""

    heavy: _Flow = field(default_factory=_Flow)
    light: _Flow = field(default_factory=_Flow)
    pack_s: float = 0.0
    unpack_s: float = 0.0
    #: By the form that was sent: the plain size of the changes; for "dense", its own size.
    covered: dict[str, int] = field(default_factory=dict)
    #: Heavy bytes still to send as a probe.
    probe_bytes: float = 0


class Tuner:
    def __init__(self, round_trip_s: float = 0.0) -> None:
        self.round_trip_s = round_trip_s
        self.why = "compact: the link and the kernels have not been measured"
        self._pull, self._pool, self._fixed = _PullTimes(), Pool(), "auto"
        self._heavy_rate: float | None = None
        self._light = _Flow()
        self._since_heavy, self._gap = 0, FIRST_GAP
        #: Of the latest sparse update: its plain size, and compact's share of that.
        self._plain_bytes, self._compact_share = 0, 1 / 7
        self._works_s = {form: deque[float](maxlen=REMEMBERED) for form in ("compact", "plain")}
        self._latest_form = "compact"

    def begin(self, pool: Pool, default: str) -> None:
        """Learn from the last pull, and start the next."""
        self._learn(self._pull)
        self._pull, self._pool, self._fixed = _PullTimes(), pool, pool.encoding or default
        if self._fixed == "auto" and self._choose(self._proven_rate)[0] == "plain":
            self._gap = FIRST_GAP
        elif self._fixed == "auto" and self._is_probe_due():
            self._pull.probe_bytes = self._enough_bytes
            self._since_heavy, self._gap = 0, min(2 * self._gap, LAST_GAP)

    def encoding(self) -> str:
        """For the next bucket."""
        if self._fixed != "auto":
            self.why = f"{self._fixed}: as configured"
            return self._fixed
        best, self.why = self._choose(self._proven_rate)
        pull = self._pull
        is_unsure = (
            "plain" in pull.covered and self._is_proven(pull) and pull.heavy.seconds < NOISE_S
        )
        return "plain" if self.is_probing or is_unsure else best

    @property
    def is_probing(self) -> bool:
        return self._pull.probe_bytes > 0

    def packed(self, pack_s: float) -> None:
        self._pull.pack_s += pack_s

    def sent(self, bucket: SentBucket) -> None:
        pull, form = self._pull, bucket.form
        covered = bucket.wire_bytes if form == "dense" else bucket.plain_bytes
        pull.covered[form] = pull.covered.get(form, 0) + covered
        pull.probe_bytes -= bucket.wire_bytes

    def arrived(self, bucket: SentBucket, link_s: float, unpack_s: float) -> None:
        flow = self._pull.light if bucket.form == "compact" else self._pull.heavy
        flow.nbytes += bucket.wire_bytes
        seconds = max(link_s, bucket.paced_s)
        flow.seconds += seconds
        # Credits may overtake each other, so an empty bucket can be given another one's time.
        if seconds and bucket.wire_bytes:
            flow.fastest = max(flow.fastest or 0, bucket.wire_bytes / seconds)
        self._pull.unpack_s += unpack_s

    @property
    def rate(self) -> float | None:
        """Bytes a second, as last seen."""
        light = None if self._is_proven(self._pull) else self._light.rate
        return min(filter(None, (self._proven_rate, light, self._pool.rate)), default=None)

    def compresses(self) -> bool:
        if self._pool.compress is not None:
            return self._pool.compress
        return self._fixed == "auto" and (self.rate or math.inf) < SLOW_RATE

    def bucket_bytes(self, most: int) -> int:
        return min(self._pool.bucket_size or bucket_bytes_at(self.rate or 0, most), most)

    @property
    def group_bytes(self) -> float:
        """How much may wait to be unpacked together: what a link that fails would lose."""
        return self.rate * GROUP_S if self.rate else 16 * PROBE_BYTES

    def depth(self, bucket_bytes: float) -> int:
        if self._pool.depth:
            return self._pool.depth
        if (rate := self.rate) is None:
            # Much in flight now would be much that missed the compression of a slow link.
            return 1 if bucket_bytes >= PROBE_BYTES else DEFAULT_DEPTH
        return depth_at(rate, self.round_trip_s, bucket_bytes)

    def streams(self, pool: Pool, transport: str) -> int:
        return pool.streams or (4 if transport == "tcp" and self.round_trip_s > FAR_S else 1)

    @property
    def _enough_bytes(self) -> float:
        return min(PROBE_BYTES, self._plain_bytes / 4) if self._plain_bytes else PROBE_BYTES

    def _is_proven(self, pull: _PullTimes) -> bool:
        return pull.heavy.nbytes >= self._enough_bytes and pull.heavy.rate is not None

    @property
    def _proven_rate(self) -> float | None:
        """That of the last heavy traffic, unless light traffic has since shown a slower link."""
        if self._is_proven(self._pull):
            return self._pull.heavy.rate
        if self._heavy_rate and self._light.rate and self._light.seconds >= PULL_NOISE_S:
            return min(self._heavy_rate, self._light.rate)
        return self._heavy_rate

    def _is_probe_due(self) -> bool:
        """At once if the light traffic is all that there has been. Seldom if that looks slow."""
        if self._choose(math.inf)[0] != "plain":
            return False
        if self._choose(self._light.fastest)[0] != "plain":
            return self._since_heavy >= LAST_GAP
        return self._heavy_rate is None or self._since_heavy >= self._gap

    def _learn(self, pull: _PullTimes) -> None:
        self._since_heavy += 1
        if self._is_proven(pull):
            self._heavy_rate, self._light, self._since_heavy = pull.heavy.rate, _Flow(), 0
        elif pull.light.nbytes >= self._enough_bytes * self._compact_share:
            self._light = pull.light
        total = sum(pull.covered.values())
        plain_bytes = total - pull.covered.get("dense", 0)
        if 2 * plain_bytes <= total:
            return
        if not plain_bytes / 2 <= self._plain_bytes <= plain_bytes * 2:
            for works_s in self._works_s.values():
                works_s.clear()
        self._plain_bytes = plain_bytes
        if covered := pull.covered.get("compact"):
            self._compact_share = pull.light.nbytes / covered
        for form, works_s in self._works_s.items():
            if pull.covered.get(form, 0) >= 0.8 * total:
                works_s.append(max(pull.pack_s, pull.unpack_s))
                self._latest_form = form

    def _kernels_s(self) -> dict[str, float] | None:
        """The form that is not in use was measured long ago, so only its ratio is believed."""
        least = {form: min(works_s) for form, works_s in self._works_s.items() if works_s}
        if not least.get(self._latest_form):
            return None
        ratio, (low, high) = PLAIN_WORK, PLAIN_WORK_RANGE
        if least.get("compact") and least.get("plain"):
            ratio = min(max(least["plain"] / least["compact"], low), high)
        compact_s = least["compact"] if self._latest_form == "compact" else least["plain"] / ratio
        return {"compact": compact_s, "plain": compact_s * ratio}

    def _choose(self, rate: float | None) -> tuple[str, str]:
        if (work_s := self._kernels_s()) is None:
            return "compact", "compact: the link and the kernels have not been measured"
        if rate is None:
            return "compact", "compact: the link has not been shown to be fast"
        rate = min(rate, self._pool.rate or rate)
        plain_s = max(work_s["plain"], self._plain_bytes / rate)
        compact_s = max(work_s["compact"], self._plain_bytes * self._compact_share / rate)
        best = "plain" if is_worth_plain(compact_s, plain_s) else "compact"
        return best, (
            f"{best}: at {rate * 8e-6:,.0f} Mbit/s, compact should take "
            f"{compact_s * 1e3:.1f} ms and plain {plain_s * 1e3:.1f} ms"
        )


class Pacer:
    """Holds a pool to its rate."""

    def __init__(self) -> None:
        self._free_s = 0.0

    def delay_s(self, nbytes: int, rate: float, now_s: float) -> float:
        """How long to wait before sending, so that the rate holds for a single bucket too."""
        self._free_s = max(self._free_s, now_s) + nbytes / rate
        return self._free_s - now_s
