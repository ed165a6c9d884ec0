"""`sparsesync demo`: a small GRPO run whose rollouts follow the trainer through the library."""
