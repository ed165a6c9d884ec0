"""SGLang: a handler for its /plugin_weight_update route, and the `Client` that drives it.

Written against the source of SGLang 1.0.1 and tested on a stand-in. It has not run in SGLang.

Every request to a worker sits in a weight-update session, whose end repeats the model's
post-processing. So placement refuses tensors that this would change, and staging is started by
the request before, so that it needs no session of its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from sparsesync.bindings.frameworks import check_release
from sparsesync.bindings.inference.checkpoints import stored_checkpoint
from sparsesync.bindings.inference.client import BaseClient, Deadline, EngineError, Server
from sparsesync.bindings.inference.receiver import Receiver
from sparsesync.bindings.inference.requests import Request
from sparsesync.bindings.placement import Placement
from sparsesync.control.errors import Error, UsageError

__all__ = ["Client"]

HANDLER = "sparsesync"
RELEASE = "1.0"
#: How long a worker goes on waiting for the next version.
_STANDBY_S = 30 * 24 * 3600.0
_FAILED, _NOT_READY = "sparsesync failed: ", "the weights are at no version"


def register() -> None:
    """The `sglang.srt.plugins` entry point. It adds a handler to those of the platform."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target = "sglang.srt.platforms.interface.SRTPlatform.get_weight_update_handlers"
    HookRegistry.register(target, lambda found, *_: {**found, HANDLER: handle}, HookType.AFTER)


def handle(*, context: Any, payload: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """Runs on every TP rank. SGLang gathers what it raises into the one reply."""
    if HANDLER not in context.state:
        import sglang

        check_release("SGLang", sglang.__version__, RELEASE)
        context.state[HANDLER] = _receiver(dict(context.runners)["target"], context.tp_size)
    receiver: Receiver = context.state[HANDLER]
    status = receiver.handle(payload)
    if not status["error"] and payload["action"] in ("connect", "commit"):
        receiver.handle(Request(action="stage", timeout_s=_STANDBY_S).to_json())
    # An exception is the only answer that reaches the trainer.
    notes = [_FAILED + status["error"]] if status["error"] else []
    if notes := notes + ([] if status["ready"] else [_NOT_READY]):
        raise EngineError("; ".join(notes))
    return []  # The weights are written already, and the session's end refreshes the rest.


def _receiver(runner: Any, ranks: int) -> Receiver:
    from sglang.srt.runtime_context import get_exec, get_parallel

    if get_parallel().pp_size > 1 or get_exec().moe.enable_eplb:
        raise UsageError("sparsesync supports neither pipeline stages nor EPLB in SGLang")
    device = torch.device("cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}")

    def place(frozen: tuple[str, ...], check: bool) -> Placement:
        model, load = runner.model_config, runner.load_config
        form = str(getattr(load.load_format, "value", load.load_format))
        source = model.model_path, form, load.download_dir, model.revision
        return Placement(
            runner.model,
            functools.partial(_cold_start, runner, device),
            checkpoint=stored_checkpoint(*source) if check else None,
            frozen=frozen,
            rerun=functools.partial(_session, runner, device),
        )

    def group() -> dist.ProcessGroup | None:
        return get_parallel().tp_group.cpu_group if ranks > 1 else None

    return Receiver(place, group, device)


def _cold_start(
    runner: Any, device: torch.device, weights: Iterable[tuple[str, torch.Tensor]]
) -> torch.nn.Module:
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.model_loader.loader import DefaultModelLoader
    from sglang.srt.model_loader.utils import set_default_torch_dtype

    loader, config = DefaultModelLoader(runner.load_config), runner.model_config
    with runner.weight_updater.weight_scope(), set_default_torch_dtype(config.dtype):
        model: torch.nn.Module = loader.construct_model(
            model_config=config, device_config=DeviceConfig(device.type)
        )
        loader.load_weights_and_postprocess(model, weights, device)
    return model


def _session(runner: Any, device: torch.device, model: torch.nn.Module) -> None:
    """What /begin_weight_update and /end_weight_update do to a model."""
    from sglang.srt.model_loader.loader import DefaultModelLoader, post_load_weights

    with runner.weight_updater.weight_scope():
        DefaultModelLoader.restore_weights_before_loading(model, device)
        post_load_weights(model)
        DefaultModelLoader.postprocess_weights(model, device)


class SglangServer(Server):
    #: The version that the workers are staging unasked, if the trainer counts in ones.
    _expected: int | None = None

    def act(self, request: Request, deadline: Deadline) -> None:
        expected, self._expected = self._expected, None  # Only a success renews it.
        if request.action == "stage" and request.version == expected:
            return
        # Unpaused, a session would wait for every running request to finish.
        self.call("/pause_generation", {"mode": "in_place"}, deadline)
        try:
            self._in_session(request, deadline)
        except EngineError as error:
            # Unsound weights may be an earlier trainer's doing. And until a connect succeeds,
            # nothing shows that the model came through this session's post-processing unchanged.
            self.held |= _NOT_READY in str(error) or request.action == "connect"
            if _FAILED in str(error) or _NOT_READY not in str(error):
                raise
        finally:
            if not self.held:
                self.resume(deadline)
        if request.action == "connect":
            self._expected = 1

    def pause(self, deadline: Deadline) -> bool:
        # A flush is refused while requests hold their caches, so those are retracted.
        keep = "retract" if self.policy.flush else "in_place"
        mode = "abort" if self.policy.in_flight == "abort" else keep
        self.call("/pause_generation", {"mode": mode}, deadline)
        return True

    def commit(self, request: Request, deadline: Deadline) -> None:
        label = str(request.version)
        self._in_session(request, deadline, flush_cache=self.policy.flush, weight_version=label)
        self._expected = request.version + 1

    def is_whole(self, deadline: Deadline) -> bool:
        return False  # A failed request does not say what became of each rank, or of the cache.

    def resume(self, deadline: Deadline) -> None:
        self.call("/continue_generation", {}, deadline)

    def _in_session(self, request: Request, deadline: Deadline, **options: object) -> None:
        try:
            self.call("/begin_weight_update", {"selector": "target"}, deadline)
        except EngineError as error:
            if "already open" not in str(error):  # An interrupted sync leaves its session open.
                raise
        payload = dataclasses.replace(request, timeout_s=deadline.left_s).to_json()
        body = {"handler": HANDLER, "payload": payload, "selector": "target", "flush_cache": False}
        try:
            self.call("/plugin_weight_update", body | options, deadline)
        except Error:
            with contextlib.suppress(Error):
                self.call("/end_weight_update", {}, deadline)
            raise
        self.call("/end_weight_update", {}, deadline)


class Client(BaseClient):
    __doc__ = BaseClient.__doc__
    _server = SglangServer
    _in_flight = ("keep", "abort")
