"""What runs in each SGLang worker.

Every request sits in a weight-update session, whose end repeats the model's post-processing. So
placement refuses tensors that this would change, and is learned within the first request.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from sparsesync.bindings.frameworks import check_release
from sparsesync.bindings.inference.checkpoints import stored_checkpoint
from sparsesync.bindings.inference.receiver import EngineWorker, WorkerReceiver
from sparsesync.bindings.inference.requests import Action, Request, WorkerStatus
from sparsesync.bindings.inference.server import EngineError
from sparsesync.bindings.inference.turns import Turns
from sparsesync.bindings.placement import Placement
from sparsesync.bindings.sglang import HANDLER, RELEASE, STATUS_MARK
from sparsesync.control.errors import UsageError

#: How long an engine that could be serving waits, paused, for its source to answer.
_RECONNECT_S = 5.0


def handle(*, context: Any, payload: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    """Runs on every TP rank.

    What it raises is the only answer that gets out. So the request says which version it expects
    the worker to end at, and the worker raises its status if anything else is the case.
    """
    if HANDLER not in context.state:
        import sglang

        check_release("SGLang", sglang.__version__, RELEASE)
        context.state[HANDLER] = _receiver(dict(context.runners)["target"], context.tp_size)
    fields = dict(payload)
    expected = fields.pop("expected", None)
    request = Request.from_json(fields)
    status = _carry_out(context.state[HANDLER], request)
    if status.error or not status.whole or status.held != expected:
        raise EngineError(STATUS_MARK + json.dumps(status.to_json()))
    return []  # The weights are written already, and the session's end refreshes the rest.


def _carry_out(receiver: WorkerReceiver, request: Request) -> WorkerStatus:
    status = receiver.handle(request)
    if request.action == Action.CONNECT and not status.error:
        limit_s = _RECONNECT_S if receiver.has_learned else request.timeout_s
        status = receiver.attempt(lambda: receiver.learn_now(min(limit_s, request.timeout_s)))
    # Only the placement shows that the model comes through a session's post-processing unchanged.
    return dataclasses.replace(status, whole=status.whole and receiver.has_learned)


def _receiver(runner: Any, ranks: int) -> WorkerReceiver:
    from sglang.srt.runtime_context import get_exec, get_parallel

    if get_parallel().pp_size > 1 or get_exec().moe.enable_eplb:
        raise UsageError("sparsesync supports neither pipeline stages nor EPLB in SGLang")
    device = torch.device("cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}")

    def place(frozen: Sequence[str], check: bool, turns: Turns) -> Placement:
        model, load = runner.model_config, runner.load_config
        form = str(getattr(load.load_format, "value", load.load_format))
        source = model.model_path, form, load.download_dir, model.revision
        return Placement(
            runner.model,
            functools.partial(_cold_start, runner, device, turns),
            checkpoint=stored_checkpoint(*source) if check else None,
            frozen=frozen,
            rerun=functools.partial(_session, runner, device, turns),
        )

    group = get_parallel().tp_group.cpu_group if ranks > 1 else None
    return WorkerReceiver(EngineWorker(model=runner.model, device=device, place=place, group=group))


def _cold_start(
    runner: Any, device: torch.device, turns: Turns, weights: Iterable[tuple[str, torch.Tensor]]
) -> torch.nn.Module:
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.model_loader.loader import DefaultModelLoader
    from sglang.srt.model_loader.utils import set_default_torch_dtype

    loader, config = DefaultModelLoader(runner.load_config), runner.model_config
    with turns.taken(), runner.weight_updater.weight_scope(), set_default_torch_dtype(config.dtype):
        model: torch.nn.Module = loader.construct_model(
            model_config=config, device_config=DeviceConfig(device.type)
        )
        loader.load_weights_and_postprocess(model, _inline(weights), device)
    return model


def _inline(weights: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Loaders such as DeepSeek's hand host tensors to a thread pool, where nothing is recorded.
    They load at once those that are marked as views of a streamer's buffer."""
    from sglang.srt.model_loader.weight_utils import RUNAI_STREAMER_TENSOR_ATTR

    for name, tensor in weights:
        setattr(tensor, RUNAI_STREAMER_TENSOR_ATTR, True)
        yield name, tensor


def _session(runner: Any, device: torch.device, turns: Turns, model: torch.nn.Module) -> None:
    """What /begin_weight_update and /end_weight_update do to a model."""
    from sglang.srt.model_loader.loader import DefaultModelLoader, post_load_weights

    with turns.taken(), runner.weight_updater.weight_scope():
        DefaultModelLoader.restore_weights_before_loading(model, device)
        post_load_weights(model)
        DefaultModelLoader.postprocess_weights(model, device)
