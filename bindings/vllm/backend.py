"""The weight-transfer backend that runs in each vLLM worker.

Nothing here raises once the worker is up. After one worker of several has raised, vLLM answers
later calls with stale replies, so failures are kept for the status instead.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
import vllm
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from sparsesync.bindings.frameworks import check_release
from sparsesync.bindings.inference.checkpoints import stored_checkpoint
from sparsesync.bindings.inference.receiver import Receiver
from sparsesync.bindings.placement import Placement
from sparsesync.bindings.vllm import BACKEND, RELEASE
from sparsesync.control.errors import UsageError

# Before anything that another release may lack is imported. It stops the server as it starts.
check_release("vLLM", vllm.__version__, RELEASE)


class Backend(WeightTransferEngine):  # type: ignore[misc]
    supports_draft_weight_update = False

    def __init__(
        self, config: Any, vllm_config: Any, device: torch.device, model: torch.nn.Module
    ) -> None:
        from vllm.v1.worker.worker_base import WorkerBase

        super().__init__(config, vllm_config, device, model)
        parallel = vllm_config.parallel_config
        for unsupported, what in (
            (parallel.data_parallel_size > 1, "data parallelism: start several servers instead"),
            (parallel.enable_eplb, "expert load balancing, which moves weights between ranks"),
            (vllm_config.lora_config is not None, "--enable-lora: publish merged weights instead"),
        ):
            if unsupported:
                raise UsageError(f"the sparsesync backend does not support {what}")
        self._receiver = Receiver(self._place, self._ranks, device)
        self._updating = False
        # The weight-transfer calls return nothing, and the one slot for a worker extension is
        # often taken. This method is how a reason for failing gets back to the trainer.
        setattr(WorkerBase, BACKEND, _answer)

    def answer(self, message: object) -> dict[str, Any]:
        return {**self._receiver.handle(message), "updating": self._updating}

    def parse_init_info(self, init_dict: object) -> object:
        return init_dict  # The receiver checks it, and does not raise.

    def init_transfer_engine(self, init_info: object) -> None:
        self._receiver.handle(init_info)

    def start_weight_update(self) -> None:
        self._updating = True

    def update_weights(self, update_info: object) -> None:
        self.receive_weights(update_info)  # A commit returns after its writes: no need to sync.

    def receive_weights(self, update_info: object) -> None:
        self._receiver.handle(update_info)

    def finish_weight_update(self) -> None:
        self._updating = False

    def shutdown(self) -> None:
        self._receiver.close()

    def _place(self, frozen: tuple[str, ...], check: bool) -> Placement:
        from sparsesync.bindings.vllm.cold_start import cold_start

        model, load = self.model_config, self.vllm_config.load_config
        source = model.model, str(load.load_format), load.download_dir, model.revision
        return Placement(
            self.model,
            functools.partial(cold_start, self.vllm_config, self.model, self.device),
            checkpoint=stored_checkpoint(*source) if check else None,
            frozen=frozen,
        )

    @staticmethod
    def _ranks() -> dist.ProcessGroup | None:
        from vllm.distributed import get_world_group

        world = get_world_group()
        return world.cpu_group if world.world_size > 1 else None


def _answer(worker: Any, message: object) -> dict[str, Any]:
    status: dict[str, Any] = worker.weight_transfer_engine.answer(message)
    return status
