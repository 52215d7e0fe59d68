"""The conformance suite.

Its commands, its pytest plugin, its file formats and the names here are public. Every module of it
is private.
"""

from opdock_conformance.specs import OperandSpec, OpStrategy

__all__ = ["OpStrategy", "OperandSpec"]
