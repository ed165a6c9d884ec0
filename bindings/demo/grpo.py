"""GRPO on sums of two numbers: sample groups of answers, and move toward the better ones."""

from __future__ import annotations

import copy
import random
import re
from dataclasses import dataclass

import torch

from sparsesync.bindings.demo.policy import Policy

GROUP_SIZE = 8
ANSWER_TOKENS = 4


@dataclass(frozen=True)
class Group:
    """Several sampled answers to one prompt."""

    prompt: list[int]
    answers: list[list[int]]
    rewards: list[float]


def reward(answer: str, correct: int) -> float:
    """Near misses earn a little, so that a group with no right answer still has a gradient."""
    number = re.search(r"[0-9]+", answer)
    if number is None:
        return 0.0
    error = abs(int(number[0]) - correct)
    return 1.0 if error == 0 else 0.5 / (1 + error / 10)


def _for_sampling(policy: Policy) -> Policy:
    """Most CPUs multiply bf16 slowly, so there the same values are widened to fp32 first."""
    first = next(policy.module.parameters())
    if first.is_cuda or first.dtype == torch.float32:
        return policy
    widened = copy.copy(policy)
    widened.module = copy.deepcopy(policy.module).float()
    return widened


@torch.no_grad()
def sample(policy: Policy, groups: int, seed: int) -> list[Group]:
    """Pose `groups` sums, and sample a group of answers to each from the current weights."""
    policy = _for_sampling(policy)
    device = next(policy.module.parameters()).device
    numbers, dice = random.Random(seed), torch.Generator(device).manual_seed(seed)
    sampled = []
    for _ in range(groups):
        left, right = numbers.randrange(10, 50), numbers.randrange(10, 50)
        prompt = policy.encode(f"5 + 8 = 13\n{left} + {right} =")
        tokens, state, columns = torch.tensor([prompt] * GROUP_SIZE, device=device), None, []
        for _ in range(ANSWER_TOKENS):
            logits, state = policy.extend(tokens, state)
            tokens = torch.multinomial(logits.float().softmax(-1), 1, generator=dice)
            columns.append(tokens)
        answers = torch.cat(columns, dim=1).tolist()
        rewards = [reward(policy.decode(answer), left + right) for answer in answers]
        sampled.append(Group(prompt, answers, rewards))
    return sampled


class Trainer:
    """AdamW on the fp32 master weights."""

    def __init__(self, policy: Policy, lr: float) -> None:
        self.policy = policy
        self.parameters = list(policy.module.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, lr=lr, weight_decay=0, fused=True)

    def step(self, groups: list[Group]) -> float:
        """Take one optimizer step, and return the mean reward.

        Each batch is fresh from the current policy and is used once, so GRPO's probability ratio
        is 1 and never clips. What remains is the advantage-weighted log-likelihood.
        """
        device = self.parameters[0].device
        for group in groups:
            rewards = torch.tensor(group.rewards, device=device)
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            rows = torch.tensor([group.prompt + answer for answer in group.answers], device=device)
            logits = self.policy.logits(rows[:, :-1], ANSWER_TOKENS)
            chosen = logits.log_softmax(-1).gather(-1, rows[:, -ANSWER_TOKENS:, None])
            torch.autograd.backward(-(advantages * chosen.mean((1, 2))).mean() / len(groups))
        torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return sum(sum(group.rewards) for group in groups) / (len(groups) * GROUP_SIZE)
