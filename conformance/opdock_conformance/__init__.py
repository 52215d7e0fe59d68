"""The conformance suite.

Its commands, its pytest plugin and its file formats are public. Every module of it is private.
"""

__all__: list[str] = []
