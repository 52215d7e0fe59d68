"""Checks and times one GPU within ten minutes. docs/gpu-speed.md describes it."""
