"""Keeps up to date the tensors that a loader computes, and notices when one is overwritten."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import torch

from sparsesync.bindings.placement.copies import TensorSpecs
from sparsesync.bindings.placement.paths import ObjectPath
from sparsesync.bindings.placement.plan import PlacementPlan
from sparsesync.bindings.placement.tape import OtherAnswer, Recipe
from sparsesync.control.errors import MismatchError, listing
from sparsesync.engine.memory.weights import Derived, Preview
from sparsesync.engine.memory.worker import KernelsByDevice
from sparsesync.kernels.views import of_tensors

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DIGEST_LENGTH = 1 << 18


@dataclass(frozen=True, slots=True)
class _Patch:
    """What a commit has to write to one tensor."""

    #: In row-major order. None if `values` is the whole tensor.
    positions: torch.Tensor | None
    values: torch.Tensor
    digest: bytes

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.positions is None else self.positions.nbytes)

    def write(self, target: torch.Tensor) -> None:
        if self.positions is None:
            target.copy_(self.values)
        else:
            target.view(-1)[self.positions] = self.values


class Computed(Derived):
    """The computed tensors of a plan.

    Args:
        live: Gives the serving model's tensor at a path.
        mirrors: The boxes in `plan.mirrored`, by checkpoint name.
    """

    def __init__(
        self,
        plan: PlacementPlan,
        catalog: TensorSpecs,
        live: Callable[[ObjectPath], torch.Tensor],
        mirrors: Mapping[str, torch.Tensor],
    ) -> None:
        self._plan, self._catalog, self._live, self._mirrors = plan, catalog, live, mirrors
        self._backends = KernelsByDevice()
        self._was_written = False
        self._inputs_of = {path: self._inputs(recipe) for path, recipe in plan.computed.items()}
        #: Of each tensor as it was last written.
        self._digests = {path: self._digest(self._target(path)) for path in plan.computed}

    def is_intact(self) -> bool:
        return all(self._digest(self._target(p)) == known for p, known in self._digests.items())

    def is_current(self, path: ObjectPath) -> bool:
        """Whether the tensor equals its recomputation."""
        target = self._target(path)
        return torch.equal(target, self._make(path).to(target.device))

    def ask(self, questions: Iterable[Recipe], preview: Preview | None = None) -> None:
        """Raises MismatchError if a cold start could leave the path that was recorded."""
        for question in questions:
            try:
                self._run(question, preview)
            except OtherAnswer as error:
                heading = f"the engine's loader branches on the values of these tensors ({error})"
                raise MismatchError(listing(heading, sorted(self._inputs(question)))) from None

    def refresh(self, names: Collection[str]) -> None:
        changed = set(names)
        self.ask(self._questions_about(changed))
        self._write(self._made_from(changed), {})

    def rehearse(
        self, names: Collection[str], preview: Preview, budget_bytes: int
    ) -> Callable[[], None]:
        if not self._was_written:  # A first commit makes every tensor anew in any case.
            return functools.partial(self.refresh, names)
        changed, patches, too_large = set(names), {}, math.inf
        self.ask(self._questions_about(changed), preview)
        paths = self._made_from(changed)
        # An engine that is paused may have more memory to spare.
        with contextlib.suppress(torch.OutOfMemoryError):
            paths = [path for path in paths if self._will_change(path, preview)]
            for path in paths:
                if self._target(path).nbytes >= too_large:
                    continue
                patch = self._patch(path, preview)
                if patch.nbytes <= budget_bytes:
                    patches[path] = patch
                    budget_bytes -= patch.nbytes
                else:
                    too_large = self._target(path).nbytes
        return functools.partial(self._write, paths, patches)

    def _inputs(self, recipe: Recipe) -> set[str]:
        """The checkpoint tensors that it reads, through mirrors or placed tensors."""
        names = recipe.names
        for slot in recipe.borrowed_slots:
            names.update(name for name, _ in self._plan.placed.get(self._plan.borrowed[slot], ()))
        return names

    def _made_from(self, names: set[str]) -> list[ObjectPath]:
        return [path for path, inputs in self._inputs_of.items() if not inputs.isdisjoint(names)]

    def _questions_about(self, names: set[str]) -> list[Recipe]:
        return [q for q in self._plan.questions if not self._inputs(q).isdisjoint(names)]

    def _will_change(self, path: ObjectPath, preview: Preview) -> bool:
        """An update's names include tensors that only share a segment with a change."""
        recipe = self._plan.computed[path]
        homes = [self._mirrors[name] for name in recipe.names]
        homes += [self._live(self._plan.borrowed[slot]).detach() for slot in recipe.borrowed_slots]
        return not all(torch.equal(bits_of(preview(home)), bits_of(home)) for home in homes)

    @torch.inference_mode()
    def _write(self, paths: list[ObjectPath], patches: dict[ObjectPath, _Patch]) -> None:
        self._was_written = True
        for path in paths:
            target = self._target(path)
            if path in patches:
                patches[path].write(target)
                self._digests[path] = patches[path].digest
            else:
                self._digests[path] = self._digest(target.copy_(self._make(path)))

    @torch.inference_mode()
    def _patch(self, path: ObjectPath, preview: Preview) -> _Patch:
        target = self._target(path)
        made = self._make(path, preview).to(target.device)
        differs = made != target
        sparse_bytes = int(differs.count_nonzero()) * (torch.int64.itemsize + made.itemsize)
        if not target.is_contiguous() or sparse_bytes >= made.nbytes:
            return _Patch(None, made.clone(), self._digest(made))  # Not a view of more memory.
        positions = differs.reshape(-1).nonzero().view(-1)
        return _Patch(positions, made.reshape(-1)[positions], self._digest(made))

    def _make(self, path: ObjectPath, preview: Preview | None = None) -> torch.Tensor:
        return self._distinct(path, self._run(self._plan.computed[path], preview))

    @torch.inference_mode()
    def _run(self, recipe: Recipe, preview: Preview | None) -> torch.Tensor:
        """What the loader would make of the inputs, or of what `preview` shows of them."""

        def seen(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if preview is None else preview(tensor)

        def whole(name: str) -> torch.Tensor:
            # A new tensor, since the loader's steps are free to change it.
            shape, dtype = self._catalog[name]
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            if name in self._mirrors:
                tensor[self._plan.mirrored[name].index] = seen(self._mirrors[name])
            return tensor

        live = {slot: seen(self._live(self._plan.borrowed[slot])) for slot in recipe.borrowed_slots}
        return recipe.run(whole, live)

    def _target(self, path: ObjectPath) -> torch.Tensor:
        return self._distinct(path, self._live(path))

    def _distinct(self, path: ObjectPath, tensor: torch.Tensor) -> torch.Tensor:
        """An expanded tensor has each value once, and torch will not write it many times."""
        once = tuple(
            slice(None if step else 1) for step in self._plan.computed[path].result.strides
        )
        return bits_of(tensor.detach()[once])

    def _digest(self, bits: torch.Tensor) -> bytes:
        row = bits.reshape(-1)
        if row.is_cuda:  # The kernels have a stream of their own.
            torch.cuda.current_stream(row.device).synchronize()
        views = of_tensors([row], row.dtype, _DIGEST_LENGTH)
        return self._backends[row.device].digest(views).tobytes()


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view in which equal means the same bits."""
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.view(_BITS[real.element_size()])
