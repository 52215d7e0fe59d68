"""Speculative decoding: something cheap guesses the next tokens, and one step checks them all."""

from opdock_llm.drafting.settings import Drafting

__all__ = ["Drafting"]
