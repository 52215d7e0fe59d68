"""From text, chats and images to one model's prompts."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opdock import InputError
from opdock_llm.chat import ChatTemplate, Message
from opdock_llm.model.pictures import Source
from opdock_llm.model.viewer import Viewer
from opdock_llm.modeling.images import Image
from opdock_llm.planning.parts import ModelParts
from opdock_llm.tokenizer import Vocabulary, read_vocabulary


class EncodedChat(NamedTuple):
    tokens: list[int | Image]
    prefilled: bool
    """Whether the prompt ends in text of the assistant's, which the reply continues."""


class Prompter:
    """It reads the vocabulary on first use, so a file with none still gives logits."""

    def __init__(self, parts: ModelParts, context: int) -> None:
        self._file, self._vocab_size = parts.file, parts.architecture.vocab_size
        self.viewer = Viewer(parts.encoder, context)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._file)

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        """The file's own, until another is assigned."""
        return ChatTemplate.from_file(self._file, self.vocabulary)

    @functools.cached_property
    def suppressed(self) -> frozenset[int]:
        """The tokens that no reply may have."""
        return frozenset(id for id in self.vocabulary.suppressed if 0 <= id < self._vocab_size)

    def chat(
        self,
        messages: Sequence[Message],
        images: Sequence[Source | Image] = (),
        *,
        prefill_assistant: bool = True,
    ) -> EncodedChat:
        if not isinstance(messages, list | tuple):
            raise InputError(f"a chat is a list of messages, not {messages!r:.40}")
        if not messages:
            raise InputError("the chat has no messages")
        if not self.template:
            raise InputError(f"{self._file.path} has no chat template, so the prompt must be text")
        template = self.template
        if not prefill_assistant:
            template = replace(template, prefill_assistant=False)
        tokens = [*self.viewer.chat(template, messages, images)]
        prefilled = template.continues(messages) and bool(template.prefill_of(messages[-1]))
        return EncodedChat(tokens, prefilled)
