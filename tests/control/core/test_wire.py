from __future__ import annotations

import contextlib
import enum
import random
import tracemalloc
from dataclasses import dataclass, field, replace

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sparsesync.control.core import wire
from sparsesync.control.errors import FormatError
from sparsesync.control.net import handshake


class Colour(enum.Enum):
    RED = 1
    BLUE = "blue"


@dataclass(frozen=True)
class Box:
    name: str
    shape: tuple[int, ...] = ()


@wire.message(254)
class Sample:
    count: int
    ratio: float
    flag: bool
    blob: bytes
    colour: Colour
    boxes: tuple[Box, ...]
    table: dict[str, int | None]
    span: tuple[int, str]
    note: str | None = None


@dataclass(frozen=True)
class Tree:
    children: tuple[Tree, ...]


SAMPLE = Sample(-2, 0.5, True, b"\xff", Colour.BLUE, (Box("w", (3, 300)),), {"a": None}, (1, "b"))
FIELDS = [-2, 0.5, True, b"\xff", "blue", [["w", [3, 300]]], {"a": None}, [1, "b"], None]

int64s = st.integers(-(2**63), 2**63 - 1)
samples = st.builds(
    Sample,
    int64s,
    st.floats(allow_nan=False),
    st.booleans(),
    st.binary(),
    st.sampled_from(Colour),
    st.lists(st.builds(Box, st.text(), st.lists(int64s).map(tuple))).map(tuple),
    st.dictionaries(st.text(), st.none() | int64s),
    st.tuples(int64s, st.text()),
    st.none() | st.text(),
)


def forged(fields):
    return bytes([wire.VERSION, 254]) + msgpack.packb(fields)


@pytest.mark.parametrize(
    ("message", "golden"),
    [
        (
            SAMPLE,
            "01fe99fecb3fe0000000000000c3c401ffa4626c75659192a1779203cd012c81a161c09201a162c0",
        ),
        (handshake.Hello(bytes(32), True, 2.0, 2), f"010194c420{'00' * 32}c3cb40{'00' * 7}02"),
        (handshake.Challenge(bytes(32), False, 2.0, 2), f"010294c420{'00' * 32}c2cb40{'00' * 7}02"),
        (handshake.Proof(b"a", None), "010392c40161c0"),
        (handshake.Welcome(b"a"), "010491c40161"),
        (handshake.Refused("no"), "010591a26e6f"),
    ],
)
def test_golden_bytes(message, golden):
    assert wire.encode(message).hex() == golden
    assert wire.decode(bytes.fromhex(golden)) == message


@settings(max_examples=60, derandomize=True, deadline=None)
@given(samples)
def test_round_trip(sample):
    assert wire.decode(wire.encode(sample)) == sample
    assert wire.unpack(Sample, wire.pack(sample)) == sample


def test_messages_can_grow():
    assert wire.decode(forged([*FIELDS, {"new": [1]}])) == SAMPLE
    assert wire.decode(forged(FIELDS[:-1])) == SAMPLE
    with pytest.raises(FormatError, match="span"):
        wire.decode(forged(FIELDS[:-2]))


@pytest.mark.parametrize(
    ("index", "value", "where"),
    [
        (0, True, "count"),
        (0, 1.0, "count"),
        (0, 2**63, "count"),
        (0, None, "count"),
        (1, 1, "ratio"),
        (2, 1, "flag"),
        (3, "text", "blob"),
        (4, True, "colour"),
        (4, "green", "colour"),
        (5, [["w", [3, "4"]]], "boxes.shape"),
        (5, [{"name": "w"}], "boxes"),
        (5, "", "boxes"),
        (6, {b"a": 1}, "table"),
        (6, [], "table"),
        (7, [1, "b", 2], "span"),
        (8, b"bytes", "note"),
    ],
)
def test_a_field_of_the_wrong_type_is_named(index, value, where):
    with pytest.raises(FormatError, match=f"Sample.{where}:"):
        wire.decode(forged([*FIELDS[:index], value, *FIELDS[index + 1 :]]))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "cut short"),
        (b"\x02\xfe\x90", "version 2"),
        (b"\x01\x00\x90", "code 0"),
        (forged(FIELDS) + b"\x00", "extra data"),
        (forged([*FIELDS, msgpack.ExtType(1, b"")]), "extension"),
        (forged([*FIELDS, msgpack.Timestamp(1)]), "ext"),
        (forged([*FIELDS, None])[:-1] + b"\x91" * 20 + b"\x00", "nested"),
        (b"\x01\xfe" + b"\x91" * 5000 + b"\x00", "malformed"),
    ],
    ids=range(8),
)
def test_bad_envelopes(data, cause):
    with pytest.raises(FormatError, match=cause):
        wire.decode(data)


def test_the_sender_learns_of_its_own_mistakes():
    for wrong in ({"count": 2**63}, {"note": "\ud800"}, {"boxes": (1,)}, {"ratio": 10**400}):
        with pytest.raises(FormatError, match="cannot encode Sample"):
            wire.encode(replace(SAMPLE, **wrong))
    with pytest.raises(FormatError, match="not a registered"):
        wire.encode(Box("w"))


def test_the_sender_may_use_kindred_types():
    loose = replace(SAMPLE, count=np.int64(-2), ratio=np.float32(0.5), boxes=list(SAMPLE.boxes))
    assert wire.encode(loose) == wire.encode(SAMPLE)


def test_a_class_may_check_itself_and_take_keywords():
    @dataclass(frozen=True, kw_only=True)
    class Even:
        value: int
        half: int = field(init=False, default=0)

        def __post_init__(self):
            assert self.value % 2 == 0, "odd"

    assert wire.unpack(Even, wire.pack(Even(value=2))) == Even(value=2)
    with pytest.raises(FormatError, match="odd"):
        wire.unpack(Even, b"\x01\x91\x03")


def test_classes_that_cannot_travel():
    @dataclass
    class Mutable:
        value: int

    with pytest.raises(TypeError, match="cannot travel"):
        wire.pack(Mutable(1))
    with pytest.raises(ValueError, match="taken"):
        wire.message(254)(Box)
    with pytest.raises(TypeError, match="nested"):
        wire.pack(Tree(()))


def test_size_and_item_limits_hold_both_ways(monkeypatch):
    many = Box("w", (0,) * 60)
    nested = replace(SAMPLE, boxes=(many, many))
    data = wire.encode(nested)
    for limit in ("MAX_ITEMS", "MAX_MESSAGE_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(wire, limit, 100)
            assert wire.unpack(Box, wire.pack(many)) == many
            with pytest.raises(FormatError, match="limit of 100"):
                wire.decode(data)
            with pytest.raises(FormatError, match="limit of 100"):
                wire.encode(nested)


def test_the_limits_hold_the_layout_of_a_trillion_parameter_moe():
    # 61 layers of 384 experts, with three matrices each and a scale for every matrix.
    name = "model.layers.60.mlp.experts.383.down_proj.weight_scale_inv"
    tensors, box = 61 * 384 * 6, Box(name, (7168, 2048) * 12)
    assert tensors * len(wire.pack(box)) < wire.MAX_MESSAGE_BYTES / 4
    assert tensors * (3 + len(box.shape)) < wire.MAX_ITEMS / 4


@pytest.mark.parametrize("header", [b"\xdd", b"\xdf", b"\xdb", b"\xc6", b"\xc9"])
@pytest.mark.parametrize("length", [2**32 - 1, wire.MAX_ITEMS, 40_000])
def test_no_length_field_dictates_an_allocation(header, length):
    data = b"\x01\xfe" + (header + length.to_bytes(4, "big")) * 500 + bytes(50_000)
    tracemalloc.start()
    try:
        with pytest.raises(FormatError):
            wire.decode(data)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(data)
    finally:
        tracemalloc.stop()


def test_mutated_bytes_give_a_valid_message_or_a_format_error():
    rng = random.Random(0)
    seeds = [wire.encode(SAMPLE), wire.encode(handshake.Hello(bytes(32), True, 1.0))]
    survivors = 0
    for _ in range(20_000):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(1, len(data) + 1)
            data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        with contextlib.suppress(FormatError):
            message = wire.decode(data)
            survivors += 1
            assert_valid(message)
    assert 500 < survivors < 15_000


def test_every_registered_message_survives_well_formed_nonsense():
    rng = random.Random(1)
    leaves = [None, True, 0, -1, 2**63 - 1, 2**64 - 1, float("nan"), 1.5, "", "\x1b", bytes(32)]

    def nonsense(depth):
        kind = rng.randrange(5) if depth < 4 else 0
        if kind < 3:
            return rng.choice(leaves)
        items = [nonsense(depth + 1) for _ in range(rng.randrange(4))]
        return items if kind == 3 else dict(zip("abc", items, strict=False))

    survivors = 0
    for code in sorted(wire._classes):
        for _ in range(300):
            fields = [nonsense(1) for _ in range(rng.randrange(8))]
            with contextlib.suppress(FormatError):
                message = wire.decode(bytes([wire.VERSION, code]) + msgpack.packb(fields))
                survivors += 1
                assert_valid(message)
    assert survivors


def assert_valid(message):
    try:
        data = wire.encode(message)
        assert wire.encode(wire.decode(data)) == data
    except FormatError as error:
        pytest.fail(f"decoded what cannot be encoded: {error}")
