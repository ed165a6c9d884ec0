"""The weight-transfer backend that runs in each vLLM worker.

Nothing here raises once the worker is up. After one worker of several has raised, vLLM answers
later calls with stale replies, so failures are kept for the status instead.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import vllm
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from sparsesync.bindings.frameworks import check_release
from sparsesync.bindings.inference.checkpoints import stored_checkpoint
from sparsesync.bindings.inference.receiver import EngineWorker, WorkerReceiver
from sparsesync.bindings.inference.requests import Action, Request, WorkerStatus
from sparsesync.bindings.inference.turns import Turns
from sparsesync.bindings.placement import Placement
from sparsesync.bindings.vllm import BACKEND, RELEASE, SLEEP, WAKE
from sparsesync.control.errors import UsageError

# Before anything that another release may lack is imported. It stops the server as it starts.
check_release("vLLM", vllm.__version__, RELEASE)

logger = logging.getLogger("sparsesync")

_EXTERNAL = "external_launcher"
#: An extensible KV cache fills the GPU. Of what still looks free, all but 512 MiB is promised to
#: activations, and kernels and NCCL need some of the rest.
_IN_A_FULL_GPU = {"gpu_memory_size": 128 << 20}


class Backend(WeightTransferEngine):  # type: ignore[misc]
    supports_draft_weight_update = False

    def __init__(
        self, config: Any, vllm_config: Any, device: torch.device, model: torch.nn.Module
    ) -> None:
        from vllm.distributed import get_world_group
        from vllm.v1.worker.worker_base import WorkerBase

        super().__init__(config, vllm_config, device, model)
        parallel = vllm_config.parallel_config
        for unsupported, what in (
            (parallel.enable_eplb, "expert load balancing, which moves weights between ranks"),
            (vllm_config.lora_config is not None, "--enable-lora: publish merged weights instead"),
        ):
            if unsupported:
                raise UsageError(f"the sparsesync backend does not support {what}")
        world = get_world_group()
        # Under an external launcher, each rank has its own LLM and is driven by its own process.
        is_alone = world.world_size == 1 or parallel.distributed_executor_backend == _EXTERNAL
        # vLLM keeps a data-parallel size only for engines that share experts, and so one world.
        is_independent = parallel.data_parallel_size == 1
        worker = EngineWorker(
            model=model,
            device=device,
            place=self._place,
            group=None if is_alone else world.cpu_group,
            replica=parallel.data_parallel_index if is_independent else 0,
            preserved=self.model_config.sleep_preserve_parameter_names,
            defaults=_IN_A_FULL_GPU if vllm_config.cache_config.enable_extensible_kv_cache else {},
        )
        self.receiver = WorkerReceiver(worker)
        # The weight-transfer calls return nothing, and the one slot for a worker extension is
        # often taken. So the engine core reaches the receiver through methods of our own.
        for name, method in ((BACKEND, _answer), (SLEEP, _sleep), (WAKE, _wake)):
            setattr(WorkerBase, name, method)

    def init_transfer_engine(self, init_info: object) -> None:
        _unused("init_weight_transfer_engine")

    def parse_init_info(self, init_dict: object) -> object:
        return init_dict

    def start_weight_update(self) -> None:
        pass

    def update_weights(self, update_info: object) -> None:
        self.receive_weights(update_info)

    def receive_weights(self, update_info: object) -> None:
        _unused("update_weights")

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self.receiver.close()

    def _place(self, frozen: Sequence[str], check: bool, turns: Turns) -> Placement:
        from sparsesync.bindings.vllm.cold_start import cold_start

        model, load = self.model_config, self.vllm_config.load_config
        source = model.model, str(load.load_format), load.download_dir, model.revision
        return Placement(
            self.model,
            functools.partial(cold_start, self.vllm_config, self.model, self.device, turns),
            checkpoint=stored_checkpoint(*source) if check else None,
            frozen=frozen,
        )


def _unused(call: str) -> None:
    logger.error("%s does nothing with this backend: use its Client, or `sparsesync follow`", call)


def _answer(worker: Any, message: str) -> dict[str, Any]:
    receiver: WorkerReceiver = worker.weight_transfer_engine.receiver

    def work() -> WorkerStatus:
        request = Request.from_json(message)
        if request.action != Action.COMMIT:
            return receiver.handle(request)
        with _updating(worker, needs_room=receiver.has_computed_tensors):
            return receiver.handle(request)

    return receiver.attempt(work).to_json()


@contextlib.contextmanager
def _updating(worker: Any, *, needs_room: bool) -> Iterator[None]:
    """vLLM's weight update lifts its cap on GPU memory, and may release the KV cache and map it
    again. That lengthens the pause, and writing in place needs no room."""
    if needs_room:
        worker.start_weight_update()
    try:
        yield
    finally:
        if needs_room:
            worker.finish_weight_update()
        else:
            worker.model_runner.on_target_weights_replaced()


def _sleep(worker: Any, level: int) -> dict[str, Any]:
    receiver: WorkerReceiver = worker.weight_transfer_engine.receiver
    return receiver.attempt(lambda: receiver.sleep(discards=level >= 2)).to_json()


def _wake(worker: Any) -> dict[str, Any]:
    receiver: WorkerReceiver = worker.weight_transfer_engine.receiver
    return receiver.attempt(receiver.wake).to_json()
