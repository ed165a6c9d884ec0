"""The rollout's end. docs/architecture.md gives the order in which to read it."""
