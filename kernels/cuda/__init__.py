"""The CUDA backend. docs/kernels.md describes its passes."""
