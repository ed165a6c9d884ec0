"""A rollout process: a transformers model that follows a publisher, and samples on request.

    python examples/transformers_rollout.py MODEL ADDRESS

Requests and replies are lines of JSON on its standard input and output. `Rollout` starts one.
"""

import contextlib
import hashlib
import json
import os
import subprocess
import sys
import threading
import traceback

import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

import sparsesync


class Rollout:
    def __init__(self, model, address):
        command = [sys.executable, __file__, str(model), address]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def sample(self, prompts, tokens, stop):
        """Gives `completion_ids`, `logprobs`, and the `sha256` of the weights that made them."""
        request = {"prompts": prompts, "tokens": tokens, "stop": stop}
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise RuntimeError("the rollout process has ended")
        return json.loads(reply)

    def close(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=30)
        self._process.kill()


def sha256(model):
    """Of the parameters in bf16. It gathers shards: this is a check, and no part of a sync."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        whole = parameter.full_tensor() if isinstance(parameter, DTensor) else parameter
        digest.update(whole.detach().bfloat16().cpu().view(torch.int16).numpy().tobytes())
    return digest.hexdigest()


@torch.no_grad()
def complete(model, prompt, tokens, stop):
    chosen, logprobs = [], []
    while len(chosen) < tokens and not (chosen and chosen[-1] in stop):
        scores = model(torch.tensor([prompt + chosen])).logits[0, -1].float().log_softmax(-1)
        chosen.append(torch.multinomial(scores.exp(), 1).item())
        logprobs.append(scores[chosen[-1]].item())
    return chosen, logprobs


def follow(subscriber, weights_in_use, stopping):
    """Receives while the main thread samples, and waits for it only to commit."""
    try:
        while not stopping.is_set():
            try:
                staged = subscriber.stage(timeout=0.5)
            except sparsesync.DeadlineError:
                continue
            with weights_in_use:
                staged.commit()
    except sparsesync.Error:
        traceback.print_exc()
        os._exit(1)  # Never go on sampling from weights that have fallen behind.


def serve(path, address):
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).eval()
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    weights_in_use, stopping = threading.Lock(), threading.Event()
    with sparsesync.Subscriber(model, address) as subscriber:
        follower = threading.Thread(target=follow, args=(subscriber, weights_in_use, stopping))
        follower.start()
        try:
            for request in map(json.loads, sys.stdin):
                limits = request["tokens"], request["stop"]
                with weights_in_use:
                    samples = [complete(model, prompt, *limits) for prompt in request["prompts"]]
                    reply = {"sha256": sha256(model)}
                reply["completion_ids"] = [tokens for tokens, _ in samples]
                reply["logprobs"] = [logprobs for _, logprobs in samples]
                print(json.dumps(reply), flush=True)
        finally:
            stopping.set()
            follower.join()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    serve(*sys.argv[1:])
