"""The options of `sparsesync tune`, `sparsesync bench pools` and `sparsesync bench model`."""

from __future__ import annotations

import json as jsonlib
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sparsesync.bench import units
from sparsesync.bench.commands import (
    Density,
    Json,
    Out,
    Rounds,
    Size,
    Where,
    WorkloadName,
    prepare,
    report,
)
from sparsesync.bindings.cli import flags
from sparsesync.bindings.terminal.display import progress
from sparsesync.control.errors import UsageError, printable


def pools(
    workload: WorkloadName = "dense-8b",
    size: Size = None,
    density: Density = None,
    rounds: Rounds = 9,
    json: Json = False,
    out: Out = None,
) -> None:
    """Tuning, isolation and relays, on three links at once."""
    prepare(out)
    from sparsesync.bench import pools, results, rig, setting

    plan = {"source": asdict(setting.one_source(workload, size, density)), "rounds": rounds}
    with progress() as status:
        result = rig.launch("sparsesync.bench.pools", plan, status)
    results.present("pools", result | {"targets": pools.ratios(result)}, json, out)


def model(
    workload: WorkloadName = "dense-8b",
    size: Size = None,
    density: Density = None,
    processes: Annotated[int, Option(min=2, help="Leave out clusters of more than so many.")] = 6,
    cluster: Annotated[
        list[str] | None,
        Option(help="Run only this, such as trainer_ranks=8,engines=2,engine_ranks=4,rate=1gbit."),
    ] = None,
    rounds: Rounds = 9,
    json: Json = False,
    out: Out = None,
) -> None:
    """The cost model's times beside those of small clusters on this machine."""
    prepare(out)
    from sparsesync.bench import model_check, setting, what_if
    from sparsesync.bench.launch import RankJob, launch

    setting.check_one_machine()
    asked = [what_if.parse("--cluster", text, model_check.KEYS) for text in cluster or ()]
    shapes = [model_check.Shape(**fields) for fields in asked]
    shapes = shapes or [shape for shape in model_check.SHAPES if shape.processes <= processes]
    ranks = max(shape.processes for shape in shapes)
    source = setting.one_source(workload, size, density, models=7 * ranks)
    job = RankJob("model", {"source": asdict(source), "rounds": rounds, "shapes": shapes}, "cpu", 1)
    report("model", partial(launch, job, ranks, True), json, out)


def tune(
    workload: WorkloadName = "dense-8b",
    listen: Annotated[str | None, Option(help="Sweep the pools that join this host:port.")] = None,
    subscribers: Annotated[int, Option(min=1, help="How many to wait for, in all pools.")] = 1,
    join: Annotated[str | None, Option(help="Be one of those, for the sweep at host:port.")] = None,
    pool: Annotated[str, Option(help="With --join: this host's pool.")] = "default",
    emulate: Annotated[
        str | None, Option(help="Sweep private links here, such as near=unshaped,far=100mbit.")
    ] = None,
    saved: Annotated[
        Path | None, Option("--from", help="Measure nothing: answer from this tune.json.")
    ] = None,
    what_if: Annotated[
        list[str] | None,
        Option(
            help="Model this, such as size=16GB,density=1%,rate=200mbit,rtt=80ms,subscribers=4."
        ),
    ] = None,
    trainer: Annotated[
        str | None, Option(help="Model this trainer: ranks=64,nics=64,rate=400gbit,device=h100.")
    ] = None,
    engines: Annotated[
        list[str] | None,
        Option(help="And this pool: the same keys, and name, count, link, rtt and transport."),
    ] = None,
    measure: Annotated[
        bool, Option("--measure", help="Only time this host's device, and write device.json.")
    ] = False,
    device: Where = None,
    size: Size = None,
    density: Density = None,
    rounds: Rounds = 9,
    wait: Annotated[float, Option(min=0, max=86400, help="Seconds for the other end.")] = 600,
    transport: flags.TransportName = "auto",
    token_file: flags.TokenFile = None,
    tls_certificate: flags.TlsCertificate = None,
    tls_key: flags.TlsKey = None,
    tls: flags.UseTls = False,
    tls_ca: flags.TlsCa = None,
    tls_server_name: flags.TlsServerName = None,
    insecure: flags.Insecure = False,
    json: Json = False,
    out: Annotated[Path, Option(help="For profile.toml, the JSON and the plot.")] = Path("tuning"),
) -> None:
    """Sweep each pool's settings, and write a profile.

    Run it with --listen on the trainer's host, and with --join on a host of each pool. With
    --what-if or --engines alone, it times this host's device and models the rest.
    """
    modes = {"--listen": listen, "--join": join, "--emulate": emulate, "--from": saved}
    given = [option for option, value in modes.items() if value is not None]
    given += ["--measure"] * measure
    if len(given) > 1 or not (given or what_if or engines):
        raise UsageError(f"give one of {', '.join(modes)} and --measure, or only a question")
    if saved and not (what_if or engines):
        raise UsageError("--from needs a --what-if or --engines")
    if trainer and not engines:
        raise UsageError("--trainer needs --engines")
    if emulate is not None and device == "cuda":
        raise UsageError("--emulate uses host tensors: sweep GPUs with --listen and --join")
    rates = None if emulate is None else _rates(emulate)
    sweeps = listen is not None or bool(rates)
    prepare(out if sweeps or measure else None)
    from sparsesync.bench import pool_reports, results, rig, setting, tune
    from sparsesync.bench import what_if as questions

    asked = [questions.parse("--what-if", text, questions.WHAT_IF) for text in what_if or ()]
    training = questions.parse("--trainer", trainer, questions.TRAINER) if trainer else {}
    serving = [questions.parse("--engines", text, questions.ENGINES) for text in engines or ()]
    questions.check(asked, training, serving)
    kind = "cpu" if rates else setting.device_type(device)
    options: dict[str, Any] = {
        "transport": transport,
        "token": flags.read_token(token_file),
        "tls": flags.tls_of(tls_certificate, tls_key, tls_ca, tls_server_name, wanted=tls),
    }
    with progress() as status:
        if join is not None:
            updates = tune.probe(join, wait, kind, options | {"pool": pool}, status)
            print(f"The sweep ended after {updates} updates.")
            return
        if saved is None:
            # On a GPU: two steps, the live weights, their snapshot, an engine's, and the changes.
            source = setting.one_source(workload, size, density, kind, 2 if kind == "cpu" else 6)
            plan = {"source": asdict(source), "rounds": rounds, "device": kind}
        if saved:
            result = questions.load(saved)
        elif rates:
            result = rig.launch("sparsesync.bench.tune", plan | {"rates": rates}, status)
        elif listen is not None:
            plan |= {"subscribers": subscribers, "wait_s": wait}
            result = tune.real(plan, options | {"listen": listen, "insecure": insecure}, status)
        else:
            result = tune.prepared(plan, status)[1]
    if serving:
        answers = [questions.cluster(result, one, training, serving) for one in asked or [{}]]
    else:
        answers = [questions.answer(result, one) for one in asked]
    if measure:
        results.present("device", result | {"what_ifs": answers}, json, out)
        return
    if not sweeps:
        print(jsonlib.dumps(answers) if json else "\n".join(pool_reports.what_ifs(answers)))
        return
    path = out / "profile.toml"
    if path.exists():  # people edit it
        path.replace(path.with_suffix(".toml.old"))
    path.write_text(tune.profile_text(result), encoding="utf-8")
    results.present("tune", result | {"what_ifs": answers}, json, out)
    if not json:
        print(printable(f"Wrote {path}: give it to Publisher(profile=), or to relay --profile"))


def _rates(text: str) -> dict[str, float | None]:
    """A link with no name is called after its rate."""
    parts = [part.strip().rpartition("=") for part in text.split(",")]
    rates = {name.strip() or rate: units.rate(rate) for name, _, rate in parts}
    if len(rates) != len(parts) or len(rates) > 16:
        raise UsageError("--emulate takes up to 16 links, each with a name of its own")
    return rates
