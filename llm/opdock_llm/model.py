"""`Model`: a language model on its devices."""

from __future__ import annotations

import functools
import os
from collections import abc
from contextlib import ExitStack
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from opdock import InputError
from opdock_llm.chat import ChatTemplate, Message
from opdock_llm.decoder import Decoder
from opdock_llm.files import Folder, GgufFile
from opdock_llm.loading import Devices, open_decoder
from opdock_llm.pages import Sequence
from opdock_llm.sampling import Sampler, Sampling
from opdock_llm.tokenizer import Tokenizer


class Model:
    """Make one with `Model.load`. Threads may share it, and their steps take turns."""

    def __init__(self, decoder: Decoder, file: GgufFile | Folder, cleanup: ExitStack) -> None:
        self._decoder, self._file, self._cleanup = decoder, file, cleanup
        self._recent = Sequence()  # The last generation's, which the next turn of a chat extends.

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: Devices = None,
        *,
        kv_type: str = "f16",
        quant: str | None = None,
        threads: int | None = None,
    ) -> Self:
        """Load a GGUF file, a Hugging Face folder or a hub name.

        `device` is a name, a `Device` or several in order of preference; by default the best GPU,
        or else the CPU. `quant` converts the matrices to that type as they load.
        """
        with ExitStack() as stack:
            decoder, file = stack.enter_context(
                open_decoder(path, device, kv_type=kv_type, quant=quant, threads=threads)
            )
            decoder.load()
            return cls(decoder, file, stack.pop_all())

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(self._file)

    @property
    def vocab_size(self) -> int:
        return self._decoder.architecture.vocab_size

    @property
    def context_length(self) -> int:
        return self._decoder.architecture.context_length

    @property
    def has_chat_template(self) -> bool:
        return self._template is not None

    def logits(self, tokens: ArrayLike) -> NDArray[np.float32]:
        """The logits after each of `tokens`, as `[len(tokens), vocab_size]`."""
        return self._decoder.all_logits(self._checked(tokens))

    def generate(
        self,
        prompt: str | abc.Sequence[Message],
        *,
        max_tokens: int | None = None,
        raw: bool = False,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        min_p: float = Sampling.min_p,
        seed: int | None = None,
    ) -> abc.Iterator[str]:
        """The reply, piece by piece, up to an end token, `max_tokens` or the end of the context.

        `prompt` is a chat's messages, or the text of one from the user. Text is continued as it
        stands if `raw` is set or the model has no chat template.
        """
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 0):
            raise InputError(f"max_tokens must be a whole number, 0 or more, not {max_tokens!r}")
        sampler = Sampler(Sampling(temperature, top_k, top_p, min_p, seed))
        if not isinstance(prompt, str) and not prompt:
            raise InputError("the prompt is empty")
        template = None if raw else self._template
        if template:
            chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tokens = self._checked(template.encode(chat))
        elif isinstance(prompt, str):
            tokens = self._checked(self.tokenizer.encode(prompt, parse_special=raw))
        else:
            why = "`raw` skips the" if raw else f"{self._file.path} has no"
            raise InputError(f"{why} chat template, so the prompt must be text")
        if not tokens:
            raise InputError("the prompt is empty")
        room = self.context_length - len(tokens) + 1
        limit = room if max_tokens is None else min(room, max_tokens)
        return self._generate(tokens, limit, sampler, continuation=template is None)

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def _template(self) -> ChatTemplate | None:
        return ChatTemplate.from_file(self._file, self.tokenizer)

    def _generate(
        self, prompt: list[int], limit: int, sampler: Sampler, continuation: bool
    ) -> abc.Iterator[str]:
        decoder, text = self._decoder, self.tokenizer.stream(continuation=continuation)
        with decoder.lock:
            pairs = zip(prompt[:-1], self._recent.tokens, strict=False)
            shared = next((at for at, (a, b) in enumerate(pairs) if a != b), len(prompt) - 1)
            sequence = decoder.fork(self._recent, shared)
            decoder.release(self._recent)
        try:
            unseen = prompt[len(sequence.tokens) :]
            for _ in range(limit):
                token = sampler(decoder.extend(sequence, unseen))
                if token in self.tokenizer.end_ids:
                    break
                if piece := text.push(token):
                    yield piece
                unseen = [token]
            if piece := text.flush():
                yield piece
        finally:
            with decoder.lock:
                decoder.release(self._recent)
                self._recent = sequence

    def _checked(self, tokens: ArrayLike) -> list[int]:
        try:
            ids = np.asarray(tokens)
        except ValueError:
            raise InputError("tokens must be one flat list of ints") from None
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(f"tokens must be a list of ints, not {ids.dtype}{list(ids.shape)}")
        if len(ids) > self.context_length:
            raise InputError(
                f"{len(ids)} tokens exceed the model's context of {self.context_length}"
            )
        if (outside := ids[(ids < 0) | (ids >= self.vocab_size)]).size:
            raise InputError(f"token {outside[0]} is outside the vocabulary of {self.vocab_size}")
        checked: list[int] = ids.tolist()
        return checked
