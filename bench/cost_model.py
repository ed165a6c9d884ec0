"""The cost model: what an update would take for a model, a density, ranks and links.

Each stage costs so much for every byte of weights and so much for every change, and each update,
call and link costs Python besides (`calibration.py`). The model plays one trainer rank and one
rank of each pool through the pipeline, a piece at a time.

Ranks are taken to hold equal shares, and every trainer rank to feed every engine rank, as when an
FSDP trainer feeds tensor-parallel engines. So 64 trainer ranks and 8 engines of 8 make 64 links
at either end, and 8 packings of an eighth each on a trainer rank, which the engines share. Those
8 take longer than one of the whole: each selects its changes from the log, and reads strided rows.

It knows nothing of loss or congestion on a link, of stragglers, of a device that is busy with
other work, or of how a step's costs vary with the density, beyond a straight line.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, field
from typing import Any

import torch

from sparsesync.control.core.tuner import DEFAULT_DEPTH
from sparsesync.engine import settings

FORMS = "compact", "plain"
STAGES = "capture", "pack", "unpack", "commit"
#: "pack_halves" takes the place of "pack" for an engine of two ranks, and each further rank adds
#: "pack_further". "host" is the CPU time, on both ends, of moving the bytes through sockets.
MEASURES = *STAGES, "pack_halves", "pack_further", "host", "wire_bytes"
#: A pipeline of more pieces than this is as good as fluid.
MAX_PIECES = 128
#: Over all pools. Playing takes time with the square of their number.
MAX_PIECES_OF_ALL = 512
_REFINEMENTS = 32
#: The announcement and the pull, then the last bucket and the acknowledgement.
_ROUND_TRIPS = 2
#: A sharded engine votes at the coordinator to choose a version, to confirm it and to commit it.
_BALLOTS = 3

#: By form and measure: [for each byte of weights, for each change].
Costs = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class Overheads:
    """Seconds of Python, and of waiting for the device, that do not follow the model's size."""

    trainer_update_s: float = 0.0
    #: To compare and pack one batch.
    trainer_call_s: float = 0.0
    engine_update_s: float = 0.0
    engine_call_s: float = 0.0
    #: For one pull, at each end.
    link_s: float = 0.0
    #: To send what one call packed to one engine.
    send_s: float = 0.0
    #: At the coordinator, for each rank of the trainer or of an engine.
    coordinator_s: float = 0.0


@dataclass(frozen=True)
class DeviceCosts:
    """What an update costs on one kind of host and device."""

    kind: str
    costs: Costs
    overheads: Overheads = Overheads()

    @classmethod
    def of(cls, result: Mapping[str, Any]) -> DeviceCosts:
        """The first release timed only whole engines on the host, with overheads in `costs`."""
        overheads, costs = Overheads(**result.get("overheads", {})), Costs()
        for form in FORMS:
            given = result["costs"][form]
            costs[form] = {"pack_halves": given["pack"], "pack_further": [0.0, 0.0]} | given
        numbers = [cost for form in FORMS for key in MEASURES for cost in costs[form][key]]
        if not all(0 <= cost < math.inf for cost in (*numbers, *astuple(overheads))):
            raise ValueError("a cost is negative, or not a finite number")
        return cls(result.get("device", "cpu"), costs, overheads)

    def to_result(self) -> dict[str, Any]:
        return {"device": self.kind, "costs": self.costs, "overheads": asdict(self.overheads)}

    def cost(self, form: str, measure: str, nbytes: float, changed: float) -> float:
        for_bytes, for_changes = self.costs[form][measure]
        total = for_bytes * nbytes + for_changes * changed
        return min(total, nbytes) if measure == "wire_bytes" else total

    def pack_s(self, form: str, ranks: int, nbytes: float, changed: float) -> float:
        """For all ranks of an engine."""
        if ranks == 1:
            return self.cost(form, "pack", nbytes, changed)
        further_s = (ranks - 2) * self.cost(form, "pack_further", nbytes, changed)
        return self.cost(form, "pack_halves", nbytes, changed) + further_s

    def batches(self, nbytes: float) -> int:
        return math.ceil(nbytes / settings.batch_bytes(torch.device(self.kind)))


@dataclass(frozen=True)
class ModelledTrainer:
    device: DeviceCosts
    ranks: int = 1
    #: Of all its NICs together.
    bits_per_s: float | None = None


@dataclass(frozen=True)
class ModelledPool:
    #: Of the narrowest way to it, which its engines share.
    bits_per_s: float | None
    form: str = "compact"
    engines: int = 1
    round_trip_s: float = 0.0
    #: Of each engine.
    ranks: int = 1
    #: None for one like the trainer's.
    device: DeviceCosts | None = None
    rdma: bool = False


@dataclass(frozen=True)
class Prediction:
    #: From `publish` to the pool's last commit.
    seconds: float
    #: What is busy for longest on the way to this pool.
    bottleneck: str
    #: To one engine.
    wire_bytes: float


@dataclass(frozen=True)
class _Resource:
    """Stages on one resource take turns."""

    name: str
    #: How many threads in the whole cluster it stands for. A link needs none.
    threads: int
    pool: int | None = None


_COORDINATOR = _Resource("the coordinator", 1)


@dataclass(eq=False)
class _Stage:
    seconds: float
    after: _Stage | None
    resource: _Resource
    #: It hands its pieces on so many at a time.
    grain: int = 1
    #: It starts only once the stage before it has ended.
    waits: bool = False
    #: Packing runs only a few pieces ahead of the quickest of those that unpack it.
    credits_from: list[_Stage] = field(default_factory=list)
    gives_way_to: list[_Stage] = field(default_factory=list)
    done: int = 0
    #: The share of the current piece that is still to do.
    left: float = 1.0

    def has_work(self, pieces: int) -> bool:
        ready = self.after.handed_on(pieces) if self.after else pieces
        if any(first.has_credit(pieces) for first in self.gives_way_to):
            return False
        if self.waits and ready < pieces:
            return False
        return self.has_credit(pieces) and self.done < ready

    def handed_on(self, pieces: int) -> int:
        return pieces if self.done == pieces else self.done // self.grain * self.grain

    def has_credit(self, pieces: int) -> bool:
        taken = max((stage.done for stage in self.credits_from), default=pieces)
        return self.done < min(taken + DEFAULT_DEPTH * self.grain, pieces)


class _Pipeline:
    def __init__(
        self, trainer: ModelledTrainer, nbytes: float, changed: float, pools: Sequence[ModelledPool]
    ) -> None:
        self._trainer, self._size, self._pools = trainer, (nbytes, changed), pools
        self._batches = trainer.device.batches(nbytes / trainer.ranks)
        links = trainer.ranks * sum(pool.engines * pool.ranks for pool in pools)
        self.pieces = min(self._batches * links, MAX_PIECES, MAX_PIECES_OF_ALL // len(pools))
        self.stages: list[_Stage] = []
        self._python = _Resource("the trainer's Python", trainer.ranks)
        self._packs = self._add_trainer()
        self.ends = [self._add_pool(number, pool) for number, pool in enumerate(pools)]

    def wire_bytes(self, pool: ModelledPool) -> float:
        return self._trainer.device.cost(pool.form, "wire_bytes", *self._size)

    def _calls(self, layouts: int) -> int:
        """Of one trainer rank, for one engine. Each further layout cuts some batch in two."""
        return self._batches + layouts - 1

    def _add(
        self, seconds: float, after: _Stage | None, on: _Resource, *, waits: bool = False
    ) -> _Stage:
        self.stages.append(_Stage(seconds, after, on, waits=waits))
        return self.stages[-1]

    def _add_trainer(self) -> dict[tuple[str, int], _Stage]:
        """Returns the packing of each form and layout."""
        device, ranks = self._trainer.device, self._trainer.ranks
        comparing = packing = _Resource("the trainer's kernels", ranks)
        if device.kind == "cpu":  # There they have a thread each.
            comparing = _Resource("comparing on the trainer", ranks)
        begun = self._add(device.overheads.trainer_update_s, None, self._python)
        seconds = device.cost(FORMS[0], "capture", *self._size) / ranks
        capture = self._add(seconds, begun, comparing, waits=True)
        capture.grain = max(self.pieces // self._batches, 1)
        packs = {}
        for form, layouts in dict.fromkeys((pool.form, pool.ranks) for pool in self._pools):
            calls = self._calls(layouts)
            called = self._add(calls * device.overheads.trainer_call_s, capture, self._python)
            pack = self._add(device.pack_s(form, layouts, *self._size) / ranks, called, packing)
            pack.grain = max(self.pieces // calls, 1)
            packs[form, layouts] = pack
        for (form, _), pack in packs.items():
            if form == "compact":
                pack.gives_way_to = [other for key, other in packs.items() if key[0] == "plain"]
        return packs

    def _add_pool(self, number: int, pool: ModelledPool) -> _Stage:
        trainer, device = self._trainer, pool.device or self._trainer.device
        processes, overheads = pool.engines * pool.ranks, device.overheads

        def kernels_s(measure: str) -> float:
            return device.cost(pool.form, measure, *self._size) / pool.ranks

        def sockets_s(end: DeviceCosts) -> float:
            return 0.0 if pool.rdma else end.cost(pool.form, "host", *self._size) / 2

        pack = self._packs[pool.form, pool.ranks]
        # A rank's ballots are as many messages again, for it and for the coordinator.
        votes = pool.ranks > 1
        members = trainer.ranks / len(self._pools) + processes * (1 + votes)
        told = self._add(members * trainer.device.overheads.coordinator_s, pack, _COORDINATOR)
        seconds = processes * trainer.device.overheads.link_s
        seconds += pool.engines * self._calls(pool.ranks) * trainer.device.overheads.send_s
        seconds += pool.engines * sockets_s(trainer.device) / trainer.ranks
        sent = self._add(seconds, told, self._python)
        seconds, name = self._narrowest(number)
        carried = self._add(seconds, sent, _Resource(name, 0, number))

        python = _Resource("the engines' Python", processes, number)
        kernels = _Resource("the engines' kernels", processes, number)
        calls = self._calls(pool.ranks) / pool.ranks
        seconds = trainer.ranks * (overheads.link_s + calls * overheads.engine_call_s)
        received = self._add(seconds + sockets_s(device) / pool.ranks, carried, python)
        unpacked = self._add(kernels_s("unpack"), received, kernels)
        pack.credits_from.append(unpacked)
        seconds = kernels_s("commit") + overheads.engine_update_s + votes * overheads.coordinator_s
        return self._add(seconds, unpacked, kernels, waits=True)

    def _narrowest(self, number: int) -> tuple[float, str]:
        """Pools share the trainer's NICs, but one behind a slow link takes only what fits it."""
        nics = self._trainer.bits_per_s or math.inf
        others = list(self._pools)
        pool = others.pop(number)
        shared_s = sum(map(self._bits, self._pools)) / nics
        for _ in range(_REFINEMENTS if shared_s else 0):
            taken = (min(self._bits(o), shared_s * (o.bits_per_s or math.inf)) for o in others)
            shared_s = (self._bits(pool) + sum(taken)) / nics
        link_s = self._bits(pool) / (pool.bits_per_s or math.inf)
        return max((link_s, "the link"), (shared_s, "the trainer's NICs"))

    def _bits(self, pool: ModelledPool) -> float:
        return 8 * pool.engines * self.wire_bytes(pool)

    def bottleneck(self, number: int, cores: float) -> str:
        busy = defaultdict[_Resource, float](float)
        for stage in self.stages:
            busy[stage.resource] += stage.seconds
        cpu_s = sum(resource.threads * seconds for resource, seconds in busy.items())
        candidates = [(s, on.name) for on, s in busy.items() if on.pool in (None, number)]
        return max([*candidates, (cpu_s / cores, "the shared cores")])[1]

    def play(self, cores: float) -> dict[_Stage, float]:
        """When each stage ends, if busy threads share the cores evenly."""
        now_s, finished = 0.0, {}
        while active := [stage for stage in self.stages if stage.has_work(self.pieces)]:
            users = Counter(stage.resource for stage in active)
            share = min(1.0, cores / max(sum(resource.threads for resource in users), 1))
            piece_s = [
                stage.seconds / self.pieces * users[stage.resource] / share
                if stage.resource.threads
                else stage.seconds / self.pieces
                for stage in active
            ]
            step_s = min(stage.left * s for stage, s in zip(active, piece_s, strict=True))
            now_s += step_s
            for stage, seconds in zip(active, piece_s, strict=True):
                if stage.left * seconds <= step_s:
                    stage.done, stage.left, finished[stage] = stage.done + 1, 1.0, now_s
                else:
                    stage.left -= step_s / seconds
        return finished


def predict(
    trainer: ModelledTrainer,
    nbytes: float,
    changed: float,
    pools: Sequence[ModelledPool],
    cores: float = math.inf,
) -> list[Prediction]:
    """For each pool. With `cores`, all processes share so many."""
    pipeline = _Pipeline(trainer, nbytes, changed, pools)
    finished = pipeline.play(cores)
    return [
        Prediction(
            finished[end] + (_ROUND_TRIPS + _BALLOTS * (pool.ranks > 1)) * pool.round_trip_s,
            pipeline.bottleneck(number, cores),
            pipeline.wire_bytes(pool),
        )
        for number, (end, pool) in enumerate(zip(pipeline.ends, pools, strict=True))
    ]


def form_of(device: DeviceCosts, nbytes: float, changed: float, wire_bytes: float) -> str:
    """The form that an update of this size travelled in."""
    return min(FORMS, key=lambda f: abs(device.cost(f, "wire_bytes", nbytes, changed) - wire_bytes))
