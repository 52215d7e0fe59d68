"""Tiny models of every family, and other aids for the tests of a plugin."""
