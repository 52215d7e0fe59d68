"""Shows which of a GPU backend's kernels the conformance suite ran. See docs/testing.md."""
