"""The results of `tune` and of the pools benchmark, as text."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from sparsesync.bench import tables
from sparsesync.bench.cost_model import FORMS, STAGES, DeviceCosts
from sparsesync.bench.figures import figure, paired
from sparsesync.bench.tables import Result
from sparsesync.bench.units import show_rate
from sparsesync.bindings.terminal.display import duration, number, size


def show_settings(settings: Result) -> str:
    return ", ".join(
        str(value) if key == "encoding" else f"{key} {value}" for key, value in settings.items()
    )


def heading(result: Result) -> str:
    return (
        f"{result['workload']}: {size(result['dense_bytes'])}, "
        f"{result['changed'] / result['elements']:.2%} changed"
    )


def pool_title(name: str, pool: Result) -> str:
    if "bits_per_s" in pool:
        return f"{name}: {show_rate(pool['bits_per_s'])}"
    rate = pool["measured_bits_per_s"]
    return f"{name}: measured {number(rate / 1e6)} Mbit/s" if rate else name


def _sweeps(result: Result) -> Iterator[str]:
    yield heading(result)
    yield tables.LEGEND
    if result["emulated"]:
        yield "The links are emulated: TCP through token buckets, on one machine."
    for name, pool in result["pools"].items():
        count = pool["subscribers"]
        yield ""
        members = f"{count} subscriber{'s' * (count > 1)} over {pool['transport']}"
        yield f"Pool {pool_title(name, pool)}, {members}"
        yield f"The automatic choice was {pool['why']}"
        rows = [
            [
                show_settings(row["settings"]),
                figure(row["seconds"]).show(duration),
                size(row["wire_bytes"]),
            ]
            for row in pool["swept"]
        ]
        automatic = figure(pool["automatic_s"]).show(duration), size(median(pool["wire_bytes"]))
        rows.append(["automatic", *automatic])
        yield from tables.table(["settings", "publish to commit", "on the wire"], rows)
        ratio = paired(pool["automatic_s"], pool["best_s"]).show()
        yield f"In fresh rounds, automatic / best ({show_settings(pool['best'])}) = {ratio}"


def _cluster(answer: Result) -> Iterator[str]:
    yield (
        f"Modelled, not measured: {size(answer['dense_bytes'])}, {answer['density']:.2%} changed, "
        f"from {answer['trainer_ranks']} trainer rank{'s' * (answer['trainer_ranks'] > 1)} "
        f"({answer['trainer_device']})."
    )
    rows = []
    for pool in answer["pools"]:
        settings = pool["settings"] | {"bucket_size": size(pool["settings"]["bucket_size"])}
        rows.append(
            [
                pool["name"],
                f"{pool['engines']} x {pool['ranks']} ({pool['device']})",
                duration(pool["seconds"]),
                pool["bottleneck"],
                size(pool["wire_bytes"]),
                show_settings(settings) + ", through a relay" * pool["relay"],
                duration(pool["dense_s"]) if pool["dense_s"] else "",
            ]
        )
    headings = "pool", "engines", "sync", "bottleneck", "to each", "settings", "ideal dense"
    yield from tables.table(headings, rows)
    if answer["stand_ins"]:
        yield (
            f"For {' and '.join(answer['stand_ins'])}, the kernels' times are scaled from an "
            "earlier commit's on an H200, and each call costs what it does on the measured host."
        )
        yield (
            "A stand-in's kernels take as long in either form and for any sharding, and no "
            "prediction has been checked against a GPU."
        )


def what_ifs(answers: list[Result]) -> Iterator[str]:
    if "pools" in answers[0]:
        for answer in answers:
            yield from _cluster(answer)
        return
    rows = []
    for one in answers:
        rate, count = one["bits_per_s"], one["subscribers"]
        dense = duration(8 * count * one["dense_bytes"] / rate) if rate else ""
        asked = size(one["dense_bytes"]), f"{one['density']:.2%}", show_rate(rate)
        times = [
            f"{duration(form['seconds'])}, {size(form['wire_bytes'])}"
            for form in one["forms"].values()
        ]
        rows.append([*asked, f"{one['round_trip_s'] * 1e3:g} ms", str(count), *times, dense])
    yield "Modelled, not measured: from the times of the tuning host's device."
    asked_headings = "model", "changed", "link", "round trip", "subscribers"
    yield from tables.table([*asked_headings, "compact", "plain", "dense, link only"], rows)


def _tune(result: Result) -> Iterator[str]:
    yield from _sweeps(result)
    if result["what_ifs"]:
        yield ""
        yield from what_ifs(result["what_ifs"])


def _pools(result: Result) -> Iterator[str]:
    yield from _sweeps(result)
    drop = result["drop"]
    # The first release kept only the last update's bytes.
    bytes_after = drop.get("bytes_after", [[drop["wire_bytes"]["middle"]]])
    sent = ", ".join(size(median(one)) for one in zip(*bytes_after, strict=True))
    took = ", ".join(duration(median(one)) for one in zip(*drop["updates_s"], strict=True))
    yield ""
    yield (
        f"After the middle link's drop, its updates went from {size(median(drop['bytes_before']))} "
        f"to {sent}, and took {took}."
    )
    relayed = figure(result["relay"]["seconds"]).show(duration)
    yield f"Through the relay, the last commit came after {relayed}."
    yield f"The far pool's full copy took {duration(result['full_copy']['seconds']['far'])}."
    yield from tables.verdicts(result)
    yield "After every update, every rollout's hash was the trainer's."


def _device(result: Result) -> Iterator[str]:
    yield f"{heading(result)}, on {result['device']}"
    device, step = DeviceCosts.of(result), (result["dense_bytes"], result["changed"])
    rows = [
        [
            form,
            *(duration(device.cost(form, stage, *step)) for stage in STAGES),
            *(duration(device.pack_s(form, ranks, *step)) for ranks in (2, 8)),
        ]
        for form in FORMS
    ]
    yield from tables.table(["kernels", *STAGES, "pack for 2 ranks", "for 8"], rows)
    overheads = result["overheads"].items()
    rows = [[name.removesuffix("_s").replace("_", " "), duration(s)] for name, s in overheads]
    yield from list(tables.table(["for each", "outside the kernels"], rows))[1:]
    if result["what_ifs"]:
        yield from what_ifs(result["what_ifs"])


def _model(result: Result) -> Iterator[str]:
    yield f"{result['workload']}: {size(result['dense_bytes'])}, over TCP on one machine"
    rows = [
        [
            row["cluster"],
            *(figure(row[key]).show(duration) for key in ("modelled_s", "measured_s")),
            paired(row["modelled_s"], row["measured_s"]).show(),
        ]
        for row in result["clusters"]
    ]
    yield from tables.table(["cluster", "modelled", "measured", "modelled / measured"], rows)
    yield tables.LEGEND
    yield "After every sync, every engine rank had the trainer's bits."


RENDERERS = {"tune": _tune, "pools": _pools, "device": _device, "model": _model}
