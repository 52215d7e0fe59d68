"""From text, chats and images to one model's prompts."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from opdock import InputError
from opdock_llm.chat import ChatTemplate, Message
from opdock_llm.model.infill import FimTokens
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
    """Builds prompts. It reads the vocabulary on first use, so a file with none has logits."""

    def __init__(self, parts: ModelParts, context: int) -> None:
        self._file, self._vocab_size = parts.file, parts.architecture.vocab_size
        self.viewer = Viewer(parts.encoder, context, lambda: self.vocabulary)

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._file)

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        """The file's chat template, until another is assigned."""
        return ChatTemplate.from_file(self._file, self.vocabulary)

    @functools.cached_property
    def suppressed(self) -> frozenset[int]:
        """The tokens that no reply may have."""
        return frozenset(id for id in self.vocabulary.suppressed if 0 <= id < self._vocab_size)

    @functools.cached_property
    def fim_tokens(self) -> FimTokens | None:
        return FimTokens.of(self._file, self.vocabulary)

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
        prefill = self.template.prefill(messages, tools=None) if prefill_assistant else None
        variables = {"continue_final_message": prefill is not None}
        tokens = self.viewer.chat(self.template, messages, images, variables)
        return EncodedChat([*tokens], bool(prefill))
