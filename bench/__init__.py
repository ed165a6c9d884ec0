"""Benchmarks: workloads, baselines, shaped links and reports."""
