"""Mutation testing of the real kernels. docs/kernel-mutants.md describes it."""
