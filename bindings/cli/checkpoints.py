"""The commands' arguments. What does the work imports torch, so it is imported when they run."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sparsesync.control.errors import Error, UsageError, printable

REPORT_VERSION = 1
MAX_CAUSES = 3

_CHECKPOINT = "A safetensors file, a torch state dict, a folder of either, or a DCP folder."
_STORE = "A store's folder or URL, or that of one of its runs."

KeyOption = Annotated[
    str | None,
    typer.Option(help="Where the model lies in a training checkpoint, such as ema or app/actor."),
]


def diff(
    old: Annotated[Path, typer.Argument(help=_CHECKPOINT)],
    new: Annotated[Path, typer.Argument(help="The same; it may be sharded differently.")],
    out: Annotated[Path, typer.Option("--output", "-o", help="The delta to write.")],
    encoding: Annotated[str, typer.Option(help="auto, compact, plain or dense.")] = "auto",
    key: KeyOption = None,
) -> None:
    """Write the delta that turns one checkpoint into another, bit for bit."""
    from sparsesync.bindings.checkpoints import deltas, display

    with _one_line():
        typer.echo(display.headline(deltas.Comparison(old, new, encoding, key).write(out)))


def apply(
    base: Annotated[Path, typer.Argument(help=_CHECKPOINT)],
    delta: Annotated[Path, typer.Argument(help="A delta that was made from BASE.")],
    out: Annotated[Path, typer.Option("--output", "-o", help="The checkpoint to write.")],
    key: KeyOption = None,
) -> None:
    """Apply a delta to a checkpoint, and write the result as a new one.

    A folder gives a folder with the same shards, config and tokenizer, unless the output's name
    ends in .safetensors, .pt or .bin.
    """
    from sparsesync.bindings.checkpoints import deltas

    with _one_line():
        deltas.apply(base, delta, out, key)
    typer.echo(printable(f"wrote {out}"))


def checkout(
    store: Annotated[str, typer.Argument(help=_STORE)],
    version: Annotated[str, typer.Argument(help='A number, or "latest".')],
    out: Annotated[
        Path, typer.Option("--output", "-o", help="A .safetensors or .pt file, or a folder.")
    ],
    like: Annotated[
        Path | None, typer.Option(help="A model folder to copy the config and tokenizer from.")
    ] = None,
) -> None:
    """Rebuild a version in a store as a checkpoint."""
    from sparsesync.bindings.checkpoints import checkout

    with _one_line():
        number = checkout.checkout(store, version, out, like)
    typer.echo(printable(f"wrote version {number} to {out}"))


def verify(
    store: Annotated[str, typer.Argument(help=_STORE)],
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
) -> None:
    """Read all of a store, and say which versions can be rebuilt.

    The exit status is 0 only if all of them can, and no object is damaged.
    """
    from sparsesync.bindings.checkpoints import display, stores

    with _one_line():
        facts = stores.verify(store)
    if as_json:
        typer.echo(json.dumps({"version": REPORT_VERSION, **facts}, indent=2))
    else:
        typer.echo("\n".join(display.verdict_lines(facts)))
    raise typer.Exit(0 if facts["sound"] else 1)


def inspect(
    what: Annotated[str, typer.Argument(help="A delta, a store, or the older of two checkpoints.")],
    new: Annotated[Path | None, typer.Argument(help="The newer checkpoint.")] = None,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw a .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
    key: KeyOption = None,
) -> None:
    """Show how sparse an update is: density by layer and tensor, and bytes against dense."""
    from sparsesync.bindings.checkpoints import deltas, display, stores

    with _one_line():
        if plot:
            display.check_plot(plot)
        if new:
            comparison = deltas.Comparison(Path(what), new, "auto", key, shared_only=True)
            kind, facts = "pair", comparison.measure()
        elif _is_checkpoint(Path(what)):
            raise UsageError(f"{what} is one checkpoint: give two, a delta, or a store")
        elif "://" in what or os.path.isdir(what):
            kind, facts = "store", stores.describe(what)
        else:
            kind, facts = "delta", deltas.describe(Path(what))
        if plot:
            display.plot(facts, plot)
    if as_json:
        typer.echo(json.dumps({"version": REPORT_VERSION, "kind": kind, **facts}, indent=2))
    else:
        lines = display.store_lines if kind == "store" else display.delta_lines
        typer.echo("\n".join(lines(facts, every_tensor=tensors)).rstrip())


def _is_checkpoint(path: Path) -> bool:
    from sparsesync.bindings.checkpoints.reading import distributed_folder, open_checkpoint

    if path.is_dir() and distributed_folder(path):
        return True
    try:
        open_checkpoint(path)
    except Error:
        return False
    return True


@contextlib.contextmanager
def _one_line() -> Iterator[None]:
    """The library lists every tensor at fault, where a terminal needs only the first few."""
    try:
        yield
    except Error as error:
        heading, *causes = str(error).split("\n  ")
        more = ["..."] if causes[MAX_CAUSES:] else []
        text = f"{heading} {'; '.join(causes[:MAX_CAUSES] + more)}".rstrip()
        raise type(error)(printable(text)) from None
