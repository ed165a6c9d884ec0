"""A TRL trainer's publisher, and the steps of one sync on all of its ranks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn

from sparsesync.bindings.api.blocking import Publisher, Subscriber
from sparsesync.bindings.models.described import Dtypes, Model
from sparsesync.bindings.vllm import Client
from sparsesync.control.errors import Error, UsageError, printable
from sparsesync.control.net.sockets import parse_address
from sparsesync.control.report import Report
from sparsesync.control.tasks import Deadline
from sparsesync.engine import settings
from sparsesync.engine.groups import RankGroup


@dataclass(frozen=True)
class _Failure:
    error: str


class WeightSync:
    """Says how a trainer publishes. Every rank makes one, and passes it as `weight_sync=`.

    It starts listening at the first sync, once the trainer has sharded the model.

    Args:
        listen: Where the publisher's rank 0 listens, as "host:port".
        dtype: What the engines hold the weights in, as for `Publisher`.
        subscribers: With a `rollout_func`: how many must have joined before the first generation.
        timeout: Seconds for one sync, joining included.
        weights: Gives what to publish from the model, such as `transforms.fp8(model, ...)`.
        client: Options of the vLLM `Client`.
        options: Those of `Publisher`.
    """

    def __init__(
        self,
        listen: str = "127.0.0.1:0",
        *,
        dtype: Dtypes = torch.bfloat16,
        subscribers: int = 1,
        timeout: float | None = None,
        weights: Callable[[nn.Module], Model] | None = None,
        client: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        # A mistake should not have to wait until the model has been loaded and sharded.
        parse_address(listen)
        settings.check_size("subscribers", subscribers, low=1)
        _check_options([Publisher], options, taken={"model", "group", "min_changed"})
        taken = {"publisher", "urls", "timeout", "options", "model", "name", "group"}
        _check_options([Client, Subscriber], client or {}, taken)
        self._timeout_s = settings.seconds("timeout", timeout)
        self._options: dict[str, Any] = {"listen": listen, "dtype": dtype, **options}
        self._subscribers, self._weights = subscribers, weights
        self._client_options = dict(client or {})
        self._client: Client | None = None
        self._model: nn.Module | None = None
        self._closed = False
        #: None until the first sync.
        self.publisher: Publisher | None = None
        #: Of the last sync that succeeded. Only rank 0 has it.
        self.report: Report | None = None

    def close(self) -> None:
        self._closed = True
        client, self._client = self._client, None
        if client:
            client.close()
        if self.publisher:
            self.publisher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _push(self, trainer: Any, url: str | None, **client_defaults: Any) -> None:
        """Bring the vLLM server at `url`, or else the plain subscribers, to the trainer's weights.

        Every rank calls this, and every rank raises if it fails, so none is left in a collective.
        """
        if self._closed:
            raise UsageError("this WeightSync is closed")
        group = dist.group.WORLD if dist.is_initialized() else None
        publisher = self._publisher_of(trainer, group)
        ranks, deadline = RankGroup(group), Deadline(self._timeout_s)

        def connect() -> None:
            if url is None:
                publisher.wait_for_subscribers(self._subscribers, deadline.left_s)
            elif self._client is None:
                options = client_defaults | self._client_options
                self._client = Client(publisher, url, timeout=deadline.left_s, **options)

        def deliver() -> None:
            client = self._client
            self.report = (
                client.sync(update, deadline.left_s) if client else update.wait(deadline.left_s)
            )
            logged = trainer._metrics["train" if trainer.model.training else "eval"]
            for name, value in self.report.metrics().items():
                logged[name].append(value)

        _on_rank_0(ranks, connect)
        update = publisher.publish(timeout=deadline.left_s)
        _on_rank_0(ranks, deliver)

    def _publisher_of(self, trainer: Any, group: dist.ProcessGroup | None) -> Publisher:
        model = trainer.model
        if self.publisher is None:
            weights = self._weights(model) if self._weights else model
            self.publisher, self._model = Publisher(weights, group=group, **self._options), model
        if model is not self._model:
            raise UsageError("this WeightSync already publishes another model: make a new one")
        return self.publisher


def checked(weight_sync: object) -> WeightSync:
    if not isinstance(weight_sync, WeightSync):
        raise UsageError(f"weight_sync must be a WeightSync, not {type(weight_sync).__name__}")
    return weight_sync


def _check_options(kinds: list[type], options: Mapping[str, Any], taken: set[str]) -> None:
    allowed = {name for kind in kinds for name in inspect.signature(kind).parameters} - taken
    if unknown := sorted(options.keys() - allowed):
        names, kind = printable(", ".join(unknown)), kinds[0]
        raise UsageError(f"a WeightSync cannot pass these options to its {kind.__name__}: {names}")


def _on_rank_0(ranks: RankGroup, work: Callable[[], None]) -> None:
    failure = None
    if ranks.rank == 0:
        try:
            work()
        except Exception as error:
            failure = error
    text = "" if failure is None else str(failure) or type(failure).__name__
    outcome = ranks.gather(_Failure, lambda: _Failure(text))[0]
    if failure is not None:
        raise failure
    if outcome.error:
        raise Error(f"the weight sync failed on rank 0: {outcome.error}")
