"""What the vLLM and SGLang bindings share: a worker's receiver, and the trainer's client."""
