"""Exact sparse weight sync from RL trainers to rollout engines."""
