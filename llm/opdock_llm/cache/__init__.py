"""Sequence state while it is in use: page pools, the prefix tree, and spilling to the host."""
