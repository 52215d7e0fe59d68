"""The `cuda` backend, for NVIDIA's GPUs. It has no public names."""
