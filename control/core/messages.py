"""The messages of the control plane, which docs/protocol.md describes.

Reports of progress carry the sender's whole state, not a step, so repeating one is harmless and
one message brings a restarted coordinator up to date.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum

from sparsesync.control.core.wire import message
from sparsesync.control.errors import FormatError

#: No version. Real ones are never negative.
NONE = -1
MAX_RANKS = 1 << 16
MAX_NAME_LENGTH = 256
MAX_CARD_BYTES = 4096


# A publisher's rank, to the coordinator.


@message(16)
class Offer:
    run: str
    #: 0 until a coordinator has admitted the run. Of two runs, the higher epoch is the newer.
    epoch: int
    rank: int
    ranks: int
    #: Where this rank serves buckets; empty for the coordinator's own address.
    address: str
    #: The run's tensors and who owns which boxes; from rank 0 only.
    description: bytes = field(repr=False)
    #: The newest versions that subscribers were offered, for a coordinator that has restarted.
    released: tuple[int, ...] = field(default=(), repr=False)


@message(17)
class Progress:
    begun: int = NONE
    captured: int = NONE
    #: The last version whose capture failed.
    broken: int = NONE
    #: Of `captured`: this rank's changed elements, and digests of what other ranks hold too.
    changed: int = 0
    replicas: dict[str, int] = field(default_factory=dict)


# A subscriber's rank, to the coordinator.


@message(18)
class Join:
    name: str
    #: Tells a subscriber that reconnects from another one with the same name.
    instance: str
    pool: str
    rank: int
    ranks: int
    #: From the writer of a store: the run that it stores. Its name is then no subscriber's.
    stores: str = ""


@message(19)
class Status:
    run: str = ""
    #: Its tensors match the run's, and its links have been opened.
    linked: bool = False
    staged: int = NONE
    committed: int = NONE
    #: A version that it gave up on, and why; or just why it cannot link.
    failed: int = NONE
    reason: str = ""
    #: What its latest update took.
    wire_bytes: int = 0
    copied_bytes: int = 0
    pause_s: float = 0.0
    route: str = ""
    #: It refuses this run, having followed a later one.
    superseded: bool = False
    #: The newest version that it has rolled back from. It takes only later ones.
    rejected: int = NONE
    #: From an engine's worker: for how long generation had stopped when its last commit ended.
    stopped_s: float = 0.0


@message(20)
class Vote:
    number: int
    subject: str
    yes: bool
    value: int = 0
    reason: str = ""


@message(21)
class Leave:
    pass


# The coordinator, to ranks.


@message(22)
class Admitted:
    epoch: int


@message(23)
class Refused:
    reason: str
    #: Trying again will not help.
    final: bool = False


@message(24)
class Run:
    run: str
    epoch: int
    addresses: tuple[str, ...]
    description: bytes = field(repr=False)


@message(25)
class Announce:
    run: str = ""
    #: The newest version that can be pulled, perhaps while it is still being captured.
    begun: int = NONE
    #: The newest version that every rank has captured. Only such a version may be committed.
    sealed: int = NONE
    broken: int = NONE
    #: Of `sealed`.
    changed: int = 0
    diverged: tuple[str, ...] = ()


@message(26)
class Standing:
    """One subscriber as its publisher sees it: a group's ranks, taken together."""

    name: str
    pool: str
    status: Status
    #: It closed, and will not be back.
    left: bool = False
    #: It is the writer of the run's store.
    is_store: bool = False


@message(27)
class Outcome:
    number: int
    yes: bool
    #: The number of the group's next ballot.
    following: int
    low: int = 0
    high: int = 0
    reason: str = ""


# A link: between a subscriber's rank and a publisher's.


@message(32)
class Open:
    run: str
    name: str
    pool: str
    boxes: bytes = field(repr=False)
    #: In order of preference.
    transports: tuple[str, ...]
    #: The most buckets that may be sent and not yet acknowledged, whatever the pool's depth.
    credits: int
    #: Of the description and the rank from which the link's streams were planned.
    fingerprint: bytes = field(default=b"", repr=False)
    #: Asked for by a store's writer, which has no weights to check a sparse body against.
    checksums: bool = False
    #: The largest bucket that the subscriber has room for; 0 for any.
    bucket_bytes: int = 0
    #: What the subscriber last held, if that was in another run. A store may know that version.
    former_run: str = ""
    former_version: int = NONE


@message(33)
class Opened:
    transport: str
    port: int
    ticket: bytes = field(repr=False)
    bucket_bytes: int
    #: For further lanes, where the pool has parallel streams.
    more_tickets: tuple[bytes, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Want:
    """Segments of one stream, with what the subscriber holds: a row each, as packed arrays."""

    stream: int
    segments: bytes  # u32, ascending
    versions: bytes  # i64; NONE where it is not known
    digests: bytes  # u64
    #: How many times the subscriber will stage them.
    copies: int = 1
    #: u64: further rows like `digests`, of earlier states that the subscriber can start from too.
    earlier: bytes = b""
    #: u64, for another engine: the publisher's digests of the version.
    results: bytes = b""


@message(34)
class Pull:
    version: int
    wants: tuple[Want, ...]
    #: The bytes that may be staged. With None, buckets are applied as they come.
    budget: int | None
    #: Send no full copy. A publisher gives only the digest of a segment whose base it lacks.
    sparse: bool = False


@message(35)
class Manifest:
    """Describes the next bucket on the lane."""

    stream: int
    segments: bytes  # u32
    records: bytes
    lane: int = 0
    #: The bucket's length if it is compressed, or 0.
    squeezed: int = 0
    #: Of the tables and the uncompressed bucket, if the link was opened with `checksums`.
    checksum: int = 0
    #: The next bucket was packed with this one, and is best unpacked with it.
    continued: bool = False


@message(36)
class Credit:
    """One more bucket has arrived."""

    #: How long the link was busy with it, and the kernels since the last credit.
    link_s: float = 0.0
    unpack_s: float = 0.0


class Ending(Enum):
    COMPLETE = "complete"
    #: The next bucket would go over the budget.
    FULL = "full"
    #: The version is about to leave the history: go on with a newer one while deltas exist.
    AGEING = "ageing"
    GONE = "gone"
    #: From another engine: it is still fetching what was not sent, so ask again.
    PENDING = "pending"


@message(37)
class Done:
    ending: Ending
    #: Bytes that the sender's transport had to copy.
    copied_bytes: int = 0


# On a link, between a publisher and an engine that shares its weights with others.


@dataclass(frozen=True)
class Card:
    """Where an engine serves, and how it proves that it is the one."""

    address: str
    key: bytes = field(repr=False)
    #: Empty without TLS.
    certificate: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if len(self.address) + len(self.key) + len(self.certificate) > MAX_CARD_BYTES:
            raise FormatError(f"an engine's card is over {MAX_CARD_BYTES} bytes")


@message(38)
class Seek:
    card: Card
    #: The version to which it needs a delta, or NONE for a full copy.
    version: int


@message(39)
class Referral:
    #: The best first.
    cards: tuple[Card, ...]


@message(40)
class Holding:
    """It has all of some version, and can give a full copy."""

    card: Card
