"""Chooses one link's settings from what it has measured, and can say why. No I/O and no clock.

The stages of an update overlap, so it takes as long as the slowest of packing, the link and
unpacking. The plain form is about seven times the bytes of the compact one and less work for the
kernels; it is chosen when that makes the slowest stage clearly shorter.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from sparsesync.control.pools import MAX_DEPTH, Pool

DEFAULT_DEPTH = 4
#: Traffic of this size outlasts a shaper's burst, so its rate is the link's own.
BULK_BYTES = 4 << 20
#: Updates after which small, fast samples may overrule a bulk one: the link may have recovered.
RETRY_UPDATES = 64
#: Below this many bytes a second, compressing a full copy gains more than it costs.
SLOW_RATE = 150e6
#: A round trip above this suggests a path on which one TCP window is the limit.
FAR_S = 0.005
#: Assumed, until plain has been measured: its share of compact's kernel time.
PLAIN_WORK = 0.7
MIN_GAIN, MIN_GAIN_S = 0.1, 0.002


@dataclass
class Sample:
    """What one pull moved, and how long each stage was busy."""

    wire_bytes: int = 0
    link_s: float = 0.0
    pack_s: float = 0.0
    unpack_s: float = 0.0
    #: The sparse segments in the plain form, and the bytes that went dense.
    plain_bytes: int = 0
    dense_bytes: int = 0

    @property
    def rate(self) -> float:
        return self.wire_bytes / self.link_s if self.link_s else math.inf


@dataclass
class Tuner:
    round_trip_s: float = 0.0
    #: Of the pull in progress.
    sample: Sample = field(default_factory=Sample)
    why: str = "compact: the link has not been measured"
    _bulk_rate: float | None = None
    _recent_rate: float = math.inf
    _since_bulk: int = 0
    _encoding: str = "compact"
    _kernels_s: dict[str, float] = field(default_factory=dict)
    _bytes: dict[str, float] = field(default_factory=dict)

    def begin(self, pool: Pool, default: str) -> str:
        """Learn from the last pull, and return the encoding of the next."""
        self._learn(self.sample)
        self.sample = Sample()
        if (fixed := pool.encoding or default) != "auto":
            self._encoding, self.why = fixed, f"{fixed}: as configured"
        else:
            self._encoding, self.why = self._choose(self.rate(pool))
        return self._encoding

    def rate(self, pool: Pool) -> float | None:
        """Bytes a second. Small samples can hide in a burst, so they only ever lower it."""
        measured = self._bulk_rate and min(self._bulk_rate, self._recent_rate)
        if self.sample.wire_bytes >= 2 * BULK_BYTES:
            measured = self.sample.rate
        return min((rate for rate in (measured, pool.rate) if rate), default=None)

    def compresses(self, pool: Pool, default: str) -> bool:
        if pool.compress is not None:
            return pool.compress
        return (pool.encoding or default) == "auto" and (self.rate(pool) or math.inf) < SLOW_RATE

    def bucket_bytes(self, pool: Pool, most: int) -> int:
        """On a slow link, a twentieth of a second's worth: unpacking follows close behind."""
        if pool.bucket_size or not (rate := self.rate(pool)):
            return min(pool.bucket_size or most, most)
        return int(min(max(rate / 20, 1 << 16), most))

    def depth(self, pool: Pool, bucket_bytes: float) -> int:
        """Enough buckets of this size to keep the link full for a round trip."""
        in_flight = (self.rate(pool) or 0) * self.round_trip_s / max(bucket_bytes, 1)
        return pool.depth or int(min(DEFAULT_DEPTH + in_flight, MAX_DEPTH))

    def streams(self, pool: Pool, transport: str) -> int:
        return pool.streams or (4 if transport == "tcp" and self.round_trip_s > FAR_S else 1)

    def _learn(self, sample: Sample) -> None:
        if not sample.link_s:
            return
        self._since_bulk += 1
        if sample.wire_bytes >= BULK_BYTES or (
            self._bulk_rate and self._since_bulk >= RETRY_UPDATES
        ):
            self._bulk_rate, self._since_bulk = sample.rate, 0
        self._recent_rate = sample.rate
        if sample.plain_bytes > sample.dense_bytes and self._encoding in ("compact", "plain"):
            slower_s = max(sample.pack_s, sample.unpack_s)
            before_s = self._kernels_s.get(self._encoding, slower_s)
            self._kernels_s[self._encoding] = (before_s + slower_s) / 2
            if self._encoding == "compact":
                self._bytes["compact"] = sample.wire_bytes
            elif self._bytes:
                self._bytes["compact"] *= sample.plain_bytes / self._bytes["plain"]
            if self._bytes:
                self._bytes["plain"] = sample.plain_bytes

    def _choose(self, rate: float | None) -> tuple[str, str]:
        if rate is None or not self._bytes:
            return "compact", "compact: the link and the kernels have not been measured"
        work = {"plain": PLAIN_WORK * self._kernels_s["compact"], **self._kernels_s}
        time_s = {form: max(work[form], self._bytes[form] / rate) for form in self._bytes}
        gain_s = time_s["compact"] - time_s["plain"]
        best = "plain" if gain_s > max(MIN_GAIN * time_s["compact"], MIN_GAIN_S) else "compact"
        return best, (
            f"{best}: at {rate * 8e-6:,.0f} Mbit/s, compact should take "
            f"{time_s['compact'] * 1e3:.1f} ms and plain {time_s['plain'] * 1e3:.1f} ms"
        )


class Pacer:
    """Holds a pool to its rate."""

    def __init__(self) -> None:
        self._free_s = 0.0

    def delay_s(self, nbytes: int, rate: float, now_s: float) -> float:
        """How long to wait before sending, so that the rate holds for a single bucket too."""
        self._free_s = max(self._free_s, now_s) + nbytes / rate
        return self._free_s - now_s
