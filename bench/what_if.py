"""Questions about models, links and clusters that cannot be run, and the cost model's answers."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sparsesync.bench import cost_model, gpu_figures, results, units
from sparsesync.bench.cost_model import FORMS, DeviceCosts, ModelledPool, ModelledTrainer
from sparsesync.bench.tables import Result
from sparsesync.control.core import tuner
from sparsesync.control.core.pools import suggestion
from sparsesync.control.errors import FormatError, UsageError, printable
from sparsesync.engine import settings

KeyParsers = Mapping[str, Callable[[str], Any]]

MAX_POOLS = 16
MAX_FILE_BYTES = 16 << 20
#: Bits a second, in place of no limit.
FASTEST = 1e15


def _transport(text: str) -> str:
    if text.lower() not in ("rdma", "tcp"):
        raise UsageError(f"'{printable(text)}' is neither rdma nor tcp")
    return text.lower()


def _named_device(text: str) -> str | DeviceCosts:
    """The name of a stand-in, or what a file has measured."""
    if text.lower() in gpu_figures.SLOWDOWNS:
        return text.lower()
    # A shell leaves a tilde alone in the middle of a word.
    if not os.path.isfile(path := os.path.expanduser(text)):
        known = ", ".join(gpu_figures.SLOWDOWNS)
        raise UsageError(f"device={printable(path)} is neither a file nor one of {known}")
    return DeviceCosts.of(load(Path(path)))


WHAT_IF: KeyParsers = {
    "size": units.nbytes,
    "density": units.share,
    "rate": units.rate,
    "rtt": units.seconds,
    "subscribers": units.count,
}
TRAINER: KeyParsers = {
    "ranks": units.count,
    "nics": units.count,
    "rate": units.rate,
    "device": _named_device,
}
ENGINES: KeyParsers = {
    **TRAINER,
    "name": str,
    "count": units.count,
    "link": units.rate,
    "rtt": units.seconds,
    "transport": _transport,
}


def parse(option: str, text: str, keys: KeyParsers) -> Result:
    """From text such as "size=16GB,density=1%,rate=200mbit"."""
    found = {}
    for part in text.split(","):
        key, _, value = map(str.strip, part.partition("="))
        if key.lower() not in keys:
            raise UsageError(f"{option}: unknown key {printable(repr(key))}{suggestion(key, keys)}")
        if key.lower() in found:
            raise UsageError(f"{option}: {key} is given twice")
        found[key.lower()] = keys[key.lower()](value)
    return found


def check(asked: Sequence[Result], training: Result, serving: Sequence[Result]) -> None:
    """Refuse a question before anything is measured for it."""
    unused = {key for one in asked for key in one} - {"size", "density"}
    if serving and unused:
        raise UsageError(
            f"with --engines, --what-if takes only size and density, not {min(unused)}"
        )
    if len(serving) > MAX_POOLS:
        raise UsageError(f"give at most {MAX_POOLS} pools of --engines")
    if any("nics" in side and "rate" not in side for side in (training, *serving)):
        raise UsageError("nics= needs the rate of each, such as rate=400gbit")


def load(path: Path) -> Result:
    """The tune.json of a sweep, or the device.json of `--measure`."""
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES)
    try:
        result: Result = json.loads(data)
        if result["format"] != results.FORMAT:
            raise ValueError
        if not 0 <= result["changed"] <= result["elements"] <= result["dense_bytes"] < math.inf:
            raise ValueError
        answer(result, {})
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        raise FormatError(
            printable(f"{path} is not the tune.json of a sweep, or a device.json")
        ) from None
    return result


def _workload(measured: Result, asked: Result) -> tuple[float, float, float]:
    """Its bytes, its density and its changes. What is not given stays as it was measured."""
    nbytes = asked.get("size") or measured["dense_bytes"]
    width = measured["dense_bytes"] / measured["elements"]
    density = asked.get("density", measured["changed"] / measured["elements"])
    return nbytes, density, density * nbytes / width


def answer(measured: Result, asked: Result) -> Result:
    """For one trainer and subscribers with hosts like the measured one, in each form."""
    nbytes, density, changed = _workload(measured, asked)
    pool = ModelledPool(
        asked.get("rate"), FORMS[0], asked.get("subscribers", 1), asked.get("rtt", 0.0)
    )
    trainer, forms = ModelledTrainer(DeviceCosts.of(measured)), {}
    for form in FORMS:
        (found,) = cost_model.predict(trainer, nbytes, changed, [replace(pool, form=form)])
        forms[form] = {"seconds": found.seconds, "wire_bytes": found.wire_bytes}
    return {
        "dense_bytes": nbytes,
        "density": density,
        "bits_per_s": pool.bits_per_s,
        "round_trip_s": pool.round_trip_s,
        "subscribers": pool.engines,
        "forms": forms,
    }


def _device(side: Result, host: DeviceCosts) -> DeviceCosts:
    given: str | DeviceCosts = side.get("device", host)
    return gpu_figures.stand_in(given, host) if isinstance(given, str) else given


def _label(side: Result, host: DeviceCosts) -> str:
    given = side.get("device", host)
    return f"{given} stand-in" if isinstance(given, str) else f"measured {given.kind}"


def _nics_rate(side: Result) -> float:
    """Of all the NICs of the trainer, or of one engine. By default each rank has its own."""
    rate: float = side.get("rate") or math.inf
    nics: int = side.get("nics") or side.get("ranks", 1)
    return rate * nics


def _pool(side: Result, host: DeviceCosts) -> ModelledPool:
    count = side.get("count", 1)
    return ModelledPool(
        bits_per_s=min(count * _nics_rate(side), side.get("link") or math.inf),
        engines=count,
        round_trip_s=side.get("rtt", 0.0),
        ranks=side.get("ranks", 1),
        device=_device(side, host),
        rdma=side.get("transport", "rdma") == "rdma",
    )


def _settings(trainer: ModelledTrainer, pool: ModelledPool) -> Result:
    """What the automatic choices would settle on, at one link's share of the pool's rate."""
    links = trainer.ranks * pool.engines * pool.ranks
    rate = min(pool.bits_per_s or math.inf, trainer.bits_per_s or math.inf, FASTEST) / 8 / links
    most = settings.default_bucket_bytes(torch.device(trainer.device.kind))
    bucket_bytes = tuner.bucket_bytes_at(rate, most)
    depth = tuner.depth_at(rate, pool.round_trip_s, bucket_bytes)
    return {"encoding": pool.form, "bucket_size": bucket_bytes, "depth": depth}


def cluster(measured: Result, asked: Result, training: Result, serving: Sequence[Result]) -> Result:
    """A sharded trainer and pools of sharded engines, each pool in the form that suits it."""
    nbytes, density, changed = _workload(measured, asked)
    host = DeviceCosts.of(measured)
    trainer = ModelledTrainer(
        _device(training, host), training.get("ranks", 1), _nics_rate(training)
    )
    pools = [_pool(side, host) for side in serving]
    predictions = cost_model.predict(trainer, nbytes, changed, pools)
    for number, pool in enumerate(pools):
        trial = [*pools[:number], replace(pool, form="plain"), *pools[number + 1 :]]
        with_plain = cost_model.predict(trainer, nbytes, changed, trial)
        if tuner.is_worth_plain(predictions[number].seconds, with_plain[number].seconds):
            pools[number], predictions = trial[number], with_plain

    rows = []
    for number, (side, pool, found) in enumerate(zip(serving, pools, predictions, strict=True)):
        # An ideal broadcast: one copy leaves the trainer, crosses the link, and enters each engine.
        narrowest = min(_nics_rate(training), side.get("link") or math.inf, _nics_rate(side))
        rows.append(
            {
                "name": side.get("name", f"pool {number + 1}"),
                "engines": pool.engines,
                "ranks": pool.ranks,
                "device": _label(side, host),
                "seconds": found.seconds,
                "bottleneck": found.bottleneck,
                "wire_bytes": found.wire_bytes,
                "dense_s": 8 * nbytes / narrowest or None,
                "settings": _settings(trainer, pool),
                "relay": found.bottleneck == "the link" and "link" in side and pool.engines > 1,
            }
        )
    devices = [side.get("device") for side in (training, *serving)]
    return {
        "dense_bytes": nbytes,
        "density": density,
        "trainer_ranks": trainer.ranks,
        "trainer_device": _label(training, host),
        "stand_ins": sorted({name for name in devices if isinstance(name, str)}),
        "pools": rows,
    }
