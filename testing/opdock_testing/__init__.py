"""Tiny models of every family, for the tests of a plugin. Only the names here are public."""

from opdock_testing.families import FAMILIES, check_family, write_model

__all__ = ["FAMILIES", "check_family", "write_model"]
