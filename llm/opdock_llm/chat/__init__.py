"""Chats: from messages to a prompt, and from a reply's text to its thoughts, content and calls."""

from opdock_llm.chat.template import ChatTemplate, Message

__all__ = ["ChatTemplate", "Message"]
