"""Runs the two blocks of docs/trl.md, with settings for a tiny model on a CPU.

python in_trl.py MODEL ADDRESS WITH-VLLM WITH-ANY-ENGINE
"""

import contextlib
import functools
import json
import sys
import threading
from pathlib import Path
from unittest import mock

import tiny_task
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM
from transformers_rollout import complete, sha256

import sparsesync


def follow(subscriber):
    for _ in range(2):
        subscriber.update(timeout=240)


def main(path, address, with_vllm, with_any_engine):
    # TRL insists on vLLM, though only its NCCL transfer uses it.
    mock.patch("trl.generation.vllm_client.is_vllm_available", lambda: True).start()
    trl.GRPOConfig = functools.partial(
        trl.GRPOConfig,
        output_dir=Path(path).with_name("trained"),
        max_steps=2,
        learning_rate=1e-5,
        max_completion_length=4,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    load = functools.partial(AutoModelForCausalLM.from_pretrained, path)
    model = load(dtype=torch.float32)
    dataset = Dataset.from_dict({"prompt": tiny_task.PROMPTS})
    names = {"model": model, "reward": tiny_task.digits, "dataset": dataset}
    start = sha256(model)
    exec(with_vllm, names)
    end, sampled = sha256(model), []

    engines = [load(dtype=torch.bfloat16) for _ in range(2)]

    def sample(prompts, trainer):
        sampled.append([sha256(one) for one in (model, *engines)])
        ids = trainer.processing_class(prompts)["input_ids"]
        tokens, scores = zip(*(complete(engines[0], row, 4, [1]) for row in ids), strict=True)
        return {"prompt_ids": ids, "completion_ids": list(tokens), "logprobs": list(scores)}

    with contextlib.ExitStack() as stack:
        for index, engine in enumerate(engines):
            subscriber = sparsesync.Subscriber(engine, address, name=f"engine-{index}")
            stack.enter_context(subscriber)
            threading.Thread(target=follow, args=(subscriber,), daemon=True).start()
        exec(with_any_engine, names | {"config": trl.GRPOConfig(), "sample": sample})
    print("\noutcome:", json.dumps([start, end, sampled]))


if __name__ == "__main__":
    main(*sys.argv[1:])
