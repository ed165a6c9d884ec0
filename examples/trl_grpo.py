"""GRPO in TRL, with generation in another process that is kept current by sparsesync.

    python examples/trl_grpo.py                                   # a transformers process
    python examples/trl_grpo.py --model M --vllm URL [--async]    # a vLLM server that runs M

With no --model it trains a tiny random one. docs/trl.md says how to start the server.
"""

import argparse
import contextlib
import tempfile

import tiny_task
import torch
from datasets import Dataset
from transformers_rollout import Rollout, sha256
from trl import AsyncGRPOConfig, GRPOConfig

from sparsesync.bindings.trl import AsyncGRPOTrainer, GRPOTrainer, WeightSync

ANSWER_TOKENS = 6


def sampling_in(rollout):
    """TRL's `rollout_func`. By the time it is called, the rollout process has been synced."""

    def sample(prompts, trainer):
        prompt_ids = trainer.processing_class(prompts)["input_ids"]
        reply = rollout.sample(prompt_ids, ANSWER_TOKENS, [trainer.processing_class.eos_token_id])
        if (theirs := reply.pop("sha256")) != sha256(trainer.model):
            raise SystemExit("the rollout process does not hold the trainer's weights")
        print(f"step {trainer.state.global_step}: sampled from sha256 {theirs[:12]}")
        return {"prompt_ids": prompt_ids, **reply}

    return sample


def main(arguments, stack):
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    if not (model := arguments.model):
        tiny_task.save_model(model := folder)
    settings = {
        "output_dir": folder,
        "max_steps": arguments.steps,
        "learning_rate": arguments.lr,
        "num_generations": 8,
        "max_completion_length": ANSWER_TOKENS,
        "model_init_kwargs": {"dtype": torch.float32},
        "use_cpu": not torch.cuda.is_available(),
        "bf16": torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    prompts, kind, options = tiny_task.PROMPTS, GRPOTrainer, {}
    if arguments.asynchronous:
        prompts = [[{"role": "user", "content": prompt}] for prompt in prompts]
        kind = AsyncGRPOTrainer
        config = AsyncGRPOConfig(vllm_server_base_url=arguments.vllm, **settings)
    elif arguments.vllm:
        server = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": arguments.vllm}
        config = GRPOConfig(**server, **settings)
    else:
        rollout = stack.enter_context(contextlib.closing(Rollout(model, arguments.listen)))
        config, options = GRPOConfig(**settings), {"rollout_func": sampling_in(rollout)}
    dataset = Dataset.from_dict({"prompt": prompts})

    with WeightSync(arguments.listen) as sync:
        trainer = kind(model, tiny_task.digits, config, dataset, weight_sync=sync, **options)
        trainer.train()

    for row in trainer.state.log_history:
        if "sparsesync/version" in row:
            changed, sent, dense = (
                round(row[f"sparsesync/{name}"])
                for name in ("changed", "wire_bytes", "dense_bytes")
            )
            print(f"sync: {changed} values changed, {sent} of {dense} bytes sent")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--vllm", metavar="URL", help="generate on this server")
    parser.add_argument("--async", dest="asynchronous", action="store_true", help="needs a GPU")
    parser.add_argument("--listen", default="127.0.0.1:7400")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-6)
    arguments = parser.parse_args()
    if arguments.asynchronous and not arguments.vllm:
        parser.error("--async needs --vllm")
    if arguments.vllm and not arguments.model:
        parser.error("--vllm needs --model, the one that the server runs")
    with contextlib.ExitStack() as stack:
        main(arguments, stack)
