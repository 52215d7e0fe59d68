"""The `hip` backend, for AMD's GPUs. It has no public names."""
