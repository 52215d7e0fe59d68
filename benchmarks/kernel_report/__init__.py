"""Counts what a model's steps would cost a GPU, with no GPU. docs/gpu-speed.md describes it."""
