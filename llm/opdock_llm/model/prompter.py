"""From text, chats and images to one model's prompts."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from opdock import InputError
from opdock_llm.chat import ChatTemplate, Message, history
from opdock_llm.chat.demands import Demands
from opdock_llm.chat.dialects import Dialect
from opdock_llm.chat.shaping import Shaping
from opdock_llm.chat.tokens import ReplyTokens
from opdock_llm.engine.sampler import Constraint
from opdock_llm.model.infill import FimTokens
from opdock_llm.model.pictures import Source
from opdock_llm.model.viewer import Viewer, text_ids
from opdock_llm.modeling.images import Image
from opdock_llm.planning.parts import ModelParts
from opdock_llm.tokenizer import Vocabulary, read_vocabulary


class EncodedChat(NamedTuple):
    tokens: list[int | Image]
    prefill: str
    """The text of the assistant's in which the prompt ends, and which the reply continues."""


class ReplyForm(NamedTuple):
    tokens: ReplyTokens
    constraint: Constraint | None


class Prompter:
    """Builds prompts. It reads the vocabulary on first use, so a file with none has logits."""

    def __init__(self, parts: ModelParts, context: int) -> None:
        self._file, self._vocab_size = parts.file, parts.architecture.vocab_size
        self.viewer = Viewer(parts.encoder, context, lambda: self.vocabulary)
        self._reply_tokens: dict[Dialect | None, ReplyTokens] = {}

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

    def reply_tokens(self, dialect: Dialect | None) -> ReplyTokens:
        """Dialects that use the vocabulary alike share one, and so its index for grammars."""
        if dialect not in self._reply_tokens:
            new = ReplyTokens(self.vocabulary, self._vocab_size, dialect)
            alike = filter(new.is_like, list(self._reply_tokens.values()))
            self._reply_tokens.setdefault(dialect, next(alike, new))
        return self._reply_tokens[dialect]

    def text_form(self, shaping: Shaping) -> ReplyForm:
        """The form of a text's continuation."""
        tokens, lark = self.reply_tokens(None), Demands(pattern=shaping.grammar).text_grammar()
        return ReplyForm(tokens, tokens.constraint(lark) if lark else None)

    def chat_form(self, chat: EncodedChat, shaping: Shaping) -> ReplyForm:
        """The form of the reply to a chat without tools."""
        assert self.template
        dialect, demands = Dialect.of(self.template.source), Demands(pattern=shaping.grammar)
        tokens = self.reply_tokens(dialect)
        if shaping == Shaping():
            return ReplyForm(tokens, None)
        thought = tokens.thought_state(dialect, text_ids(chat.tokens), chat.prefill)
        reader, lark = demands.reader(dialect, thought), demands.grammar(dialect, thought)
        reader.resume(chat.prefill)
        grammar = tokens.constraint(lark) if lark else None
        if grammar and not grammar.resume(chat.prefill):
            raise InputError("the assistant's last message does not start a reply of the grammar")
        return ReplyForm(tokens, shaping.constraint(reader, tokens, grammar))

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
        messages = history.with_replies_read(messages, self.template.source)
        prefill = self.template.prefill(messages, tools=None) if prefill_assistant else None
        variables = {"continue_final_message": prefill is not None}
        tokens = self.viewer.chat(self.template, messages, images, variables)
        return EncodedChat([*tokens], prefill or "")
