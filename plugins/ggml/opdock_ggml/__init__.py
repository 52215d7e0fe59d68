"""The backends of a ggml that the user has, as devices. It has no public Python names."""
