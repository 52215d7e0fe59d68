"""Chats: from messages to a prompt, and from a reply's text to its thoughts, content and calls."""

from opdock_llm.chat.messages import Message
from opdock_llm.chat.template import ChatTemplate

__all__ = ["ChatTemplate", "Message"]
