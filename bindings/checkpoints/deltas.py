"""Deltas between checkpoints on disk: making, applying and measuring them, a batch at a time."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from sparsesync.bindings.checkpoints import writing
from sparsesync.bindings.checkpoints.census import Census, Facts, changes_of
from sparsesync.bindings.checkpoints.mapped import Mapped
from sparsesync.bindings.checkpoints.reading import Checkpoint, is_ignored, open_checkpoint
from sparsesync.bindings.models.described import weights_of
from sparsesync.bindings.terminal.progress_bar import progress
from sparsesync.control.errors import FormatError, MismatchError, UsageError, printable
from sparsesync.engine.codec import delta as codec
from sparsesync.engine.codec.delta_file import Delta, read_delta, stream_delta, write_delta
from sparsesync.engine.layout.boxes import Catalog
from sparsesync.engine.memory.live import Live
from sparsesync.engine.settings import form_of
from sparsesync.kernels.format import RECORD, dtype_name
from sparsesync.kernels.views import Table

logger = logging.getLogger("sparsesync")

TensorsByName = dict[str, torch.Tensor]

MAX_NAMED = 12


class Comparison:
    """With `shared_only`, tensors that the two sides do not have alike are left out, by name."""

    def __init__(
        self, old: Path, new: Path, encoding: str, key: str | None, *, shared_only: bool = False
    ) -> None:
        form = form_of(encoding)
        self._sides = before, after = open_checkpoint(old, key), open_checkpoint(new, key)
        was, now = before.tensors, after.tensors
        self._left_out: list[str] = []
        if shared_only:
            was, now, self._left_out = _shared(was, now)
        _check_precision(was, {name: dtype_name(t.dtype) for name, t in now.items()}, old, new)
        self.catalog, self._batches = codec.encode(weights_of(was), weights_of(now), form)
        self._census = Census(self.catalog)
        if after.folder:
            _say_left_out("other weights are not compared", after.folder, after.unread())

    def write(self, out: Path) -> Facts:
        inputs = [path for side in self._sides for path in side.files]
        with writing.atomically(out, inputs) as draft, open(draft, "w+b") as file:
            stream_delta(file, self.catalog, codec.segment_count(self.catalog), self._run())
        return self._census.facts(out.stat().st_size)

    def measure(self) -> Facts:
        blank = np.zeros(codec.segment_count(self.catalog), RECORD)
        nbytes = sum(len(bodies) for _, bodies in self._run())
        facts = self._census.facts(len(write_delta(self.catalog, blank, [])) + nbytes)
        return facts | {"left_out": self._left_out}

    def _run(self) -> Iterator[tuple[Table, bytes]]:
        with progress("comparing", self.catalog.totals()[1]) as advance:
            for batch in self._batches:
                self._census.count(batch)
                yield batch.records, batch.bodies
                for side in self._sides:
                    side.shed()
                advance(batch.dense_bytes)


def apply(base_path: Path, delta_path: Path, out: Path, key: str | None) -> None:
    (file, delta), base = _open_delta(delta_path), open_checkpoint(base_path, key)
    catalog, weights = delta.catalog, weights_of(base.tensors)
    _check_precision(
        base.tensors, dict(zip(catalog.names, catalog.dtypes, strict=True)), base_path, None
    )
    codec.check_fit(catalog, Live(weights, writable=False).catalog)
    inputs = [delta_path, *base.files]
    is_folder = base.folder is not None and not writing.is_file_name(out)
    with writing.atomically(out, inputs, folder=is_folder) as draft:
        ties = _lasting_ties(base.tensors, catalog)
        if is_folder:
            result = _blank_folder(draft, base, ties)
        else:
            result = _blank_file(draft, out, base, ties)
        tensors = result.tensors
        tensors |= {alias: tensors[name] for alias, name in ties.items() if alias not in tensors}
        with progress("applying", catalog.totals()[1]) as advance:
            for nbytes in codec.rebuild(delta, weights, weights_of(tensors)):
                for mapped in (base, result, file):
                    mapped.shed()
                advance(nbytes)
        writing.finish(result)
    if base.folder:
        left = base.unread() + (_uncopied(base, base.folder, out) if is_folder else [])
        _say_left_out(f"these are not in {out}", base.folder, left)


def describe(path: Path) -> Facts:
    file, delta = _open_delta(path)
    census, volumes = Census(delta.catalog), delta.catalog.extents.prod(axis=1)
    for section in codec.sections(delta):
        tensors, changed = np.array(section.tensors), changes_of(section.records, section.lengths)
        census.share_out(tensors, volumes[tensors], section.lengths, changed)
    return census.facts(len(file.memory))


def _shared(
    old: TensorsByName, new: TensorsByName
) -> tuple[TensorsByName, TensorsByName, list[str]]:
    """The tensors that both have alike, under the names of `new`, and the names of the others.

    A hub's model may lack the prefix that its fine-tune has, or the other way round. Sides that
    share less than half of their bytes come back whole, to be refused for what sets them apart.
    """
    first_old, first_new = (
        max(side, key=lambda n: side[n].nbytes, default="") for side in (old, new)
    )
    renamings = (
        old,
        {f"{first_new.partition('.')[0]}.{name}": tensor for name, tensor in old.items()},
        {name.removeprefix(f"{first_old.partition('.')[0]}."): t for name, t in old.items()},
    )
    renamed = max(renamings, key=lambda side: len(side.keys() & new.keys()))
    alike = [
        name
        for name, tensor in renamed.items()
        if name in new and (new[name].dtype, new[name].shape) == (tensor.dtype, tensor.shape)
    ]
    totals = (sum(tensor.nbytes for tensor in side.values()) for side in (old, new))
    if 2 * sum(new[name].nbytes for name in alike) < min(totals):
        return renamed, new, []
    others = sorted((renamed.keys() | new.keys()).difference(alike))
    return {name: renamed[name] for name in alike}, {name: new[name] for name in alike}, others


def _uncopied(base: Checkpoint, folder: Path, out: Path) -> list[Path]:
    """What else the folder has that `out` lacks, such as folders and very large files."""
    known = {step for path in (*base.files, *base.unread()) for step in (path, *path.parents)}
    return [
        path
        for path in sorted(folder.iterdir())
        if path not in known and not is_ignored(path.name)
        if not (out / path.name).exists() and path.resolve() != out.resolve()
    ]


def _say_left_out(text: str, folder: Path, paths: list[Path]) -> None:
    if paths:
        names = [str(path.relative_to(folder)) for path in paths[:MAX_NAMED]]
        more = f" and {len(paths) - MAX_NAMED} more" if paths[MAX_NAMED:] else ""
        logger.warning("%s", printable(f"{folder}: {text}: {', '.join(names)}{more}"))


def _open_delta(path: Path) -> tuple[Mapped, Delta]:
    if not path.is_file():
        raise UsageError(f"{path} is not a delta" if path.exists() else f"{path} does not exist")
    file = Mapped(path)
    try:
        return file, read_delta(file.memory, file.shed)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None


def _check_precision(
    tensors: TensorsByName, dtypes: dict[str, str], here: Path, there: Path | None
) -> None:
    """The usual mismatch gets its own words: master weights against served ones."""
    pairs = {name: (dtype_name(t.dtype), dtypes.get(name)) for name, t in tensors.items()}
    if odd := [name for name, (ours, theirs) in pairs.items() if theirs not in (None, ours)]:
        (ours, theirs), more = pairs[odd[0]], f" and {len(odd) - 1} more" if odd[1:] else ""
        raise MismatchError(
            f"{here} is {ours} but {there or 'the delta'} is {theirs} ({odd[0]}{more}): "
            "bits are compared, so save both in the serving dtype"
        )


def _lasting_ties(tensors: dict[str, torch.Tensor], catalog: Catalog) -> dict[str, str]:
    """Names that share memory in the base, and that the delta does not set apart."""
    sharers: dict[object, list[str]] = {}
    for name, t in tensors.items():
        if t.numel():
            sharers.setdefault((t.data_ptr(), t.dtype, t.shape, t.stride()), []).append(name)
    ties = {}
    for names in sharers.values():
        known = [name for name in names if name in catalog.index] or names[:1]
        firsts: dict[int, str] = {}
        for name in known:
            tensor = catalog.primaries[catalog.index[name]] if name in catalog.index else -1
            ties[name] = firsts.setdefault(tensor, name)
        ties |= {name: known[0] for name in names if name not in known}
    return {alias: name for alias, name in ties.items() if alias != name}


def _blank_folder(draft: Path, base: Checkpoint, ties: dict[str, str]) -> Checkpoint:
    assert base.folder
    parts = [writing.blank_twin(draft / part.file.path.name, part, ties) for part in base.parts]
    if base.index:
        shutil.copyfile(base.index, draft / base.index.name)
    writing.copy_companions(base.folder, draft)
    return Checkpoint(parts)


def _blank_file(draft: Path, out: Path, base: Checkpoint, ties: dict[str, str]) -> Checkpoint:
    """In the format that its name says, or else in that of the base."""
    first = base.parts[0]
    was_torch = first.nest is not None
    is_torch = writing.is_torch_name(out) if writing.is_file_name(out) else was_torch
    if len(base.parts) == 1 and is_torch == was_torch:
        return Checkpoint([writing.blank_twin(draft, first, ties)])
    return Checkpoint([writing.blank_file(draft, base.tensors, ties, () if is_torch else None)])
