"""`Model`: a language model on its devices."""

from __future__ import annotations

import functools
import os
import weakref
from collections import abc
from contextlib import ExitStack
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from opdock import InputError
from opdock_llm.chat import ChatTemplate, Message
from opdock_llm.drafting import Drafting
from opdock_llm.engine import Engine
from opdock_llm.limits import Limits
from opdock_llm.loading import Devices
from opdock_llm.parts import Parts, open_parts
from opdock_llm.placement import Placement
from opdock_llm.request import Request
from opdock_llm.sampling import Sampler, Sampling
from opdock_llm.tokenizer import Tokenizer
from opdock_llm.vision.pictures import Source
from opdock_llm.vision.projectors import Projector
from opdock_llm.vision.spans import Image, Prompt
from opdock_llm.vision.viewer import Viewer, text_ids


class Model:
    """Make one with `Model.load`. Threads may share it, and their requests are batched."""

    def __init__(self, parts: Parts, cleanup: ExitStack | None = None) -> None:
        self._decoder, self._file, self._cleanup = parts.decoder, parts.file, cleanup or ExitStack()
        self.engine = Engine(parts.decoder, parts.speculator)
        """For requests in tokens, many at once."""
        self.viewer = Viewer(parts.decoder.architecture.tower, self.engine.context_length)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: Devices = None,
        *,
        kv_type: str = "f16",
        quant: str | None = None,
        threads: int | None = None,
        split_mode: str | None = None,
        tensor_split: str | abc.Sequence[float] | None = None,
        gpu_layers: int | Literal["all"] | None = None,
        drafting: Drafting | None = None,
        mmproj: Projector = True,
        **limits: Any,
    ) -> Self:
        """Load a GGUF file, a Hugging Face folder or a hub name.

        `device` is a name, a `Device` or several that share the model; by default the best GPU,
        or else the CPU. `quant` converts the matrices to that type as they load. `split_mode`,
        `tensor_split` and `gpu_layers` are the fields of `Placement`. `drafting` turns on
        speculative decoding. `mmproj` is the file of its vision tower: by default a folder's own,
        and none if false. `limits` are the fields of `Limits`, such as `context` and `parallel`.
        """
        placement = Placement(
            split_mode=split_mode, tensor_split=tensor_split, gpu_layers=gpu_layers
        )
        with ExitStack() as stack:
            parts = stack.enter_context(
                open_parts(
                    path,
                    device,
                    kv_type=kv_type,
                    quant=quant,
                    threads=threads,
                    placement=placement,
                    drafting=drafting,
                    mmproj=mmproj,
                    limits=Limits(**limits),
                )
            )
            parts.load()
            return cls(parts, stack.pop_all())

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(self._file)

    @functools.cached_property
    def chat_template(self) -> ChatTemplate | None:
        """The file's own, until another is assigned."""
        return ChatTemplate.from_file(self._file, self.tokenizer)

    @functools.cached_property
    def suppressed(self) -> frozenset[int]:
        """The tokens that its file says must never be generated."""
        return frozenset(
            x for x in self.tokenizer.vocabulary.suppressed if 0 <= x < self.vocab_size
        )

    @property
    def vocab_size(self) -> int:
        return self._decoder.architecture.vocab_size

    @property
    def context_length(self) -> int:
        return self._decoder.architecture.context_length

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    def image(self, source: Source) -> Image:
        """From a path, a file's bytes or Pillow's image, what can stand among a prompt's tokens."""
        return self.viewer.read([source])[0]

    def logits(self, tokens: Prompt) -> NDArray[np.float32]:
        """The logits after each token or image, as `[len(tokens), vocab_size]`."""
        return self.engine.logits(tokens)

    def generate(
        self,
        prompt: str | abc.Sequence[Message],
        *,
        images: abc.Sequence[Source] = (),
        max_tokens: int | None = None,
        raw: bool = False,
        **sampling: Any,
    ) -> abc.Iterator[str]:
        """The reply, piece by piece, up to an end token, `max_tokens` or the end of the context.

        `prompt` is a chat's messages, or the text of one from the user. Text is continued as it
        stands if `raw` is set or the model has no chat template. `sampling` are the fields of
        `Sampling`, such as `temperature` and `seed`. `images` come before the last message's text.
        """
        settings = Sampling(**sampling)
        if not all(id in range(self.vocab_size) for id in settings.logit_bias):
            raise InputError(f"logit_bias has a token outside the vocabulary of {self.vocab_size}")
        if not isinstance(prompt, abc.Sequence):
            raise InputError(f"a prompt is text or a list of messages, not {prompt!r:.40}")
        if not isinstance(prompt, str) and not prompt:
            raise InputError("the prompt is empty")
        template = None if raw else self.chat_template
        if template:
            chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            tokens = self.viewer.chat(template, chat, images)
        elif isinstance(prompt, str):
            tokens = self.viewer.text(self.tokenizer, prompt, images, parse_special=raw)
        else:
            why = "`raw` skips the" if raw else f"{self._file.path} has no"
            raise InputError(f"{why} chat template, so the prompt must be text")
        sampler, stop = Sampler(settings, text_ids(tokens), self.suppressed), self.tokenizer.end_ids
        request = self.engine.submit(tokens, max_tokens=max_tokens, sampler=sampler, stop_ids=stop)
        pieces = self._pieces(request, continuation=template is None)
        weakref.finalize(pieces, request.cancel).atexit = False  # It may never be started.
        return pieces

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pieces(self, request: Request, continuation: bool) -> abc.Iterator[str]:
        text = self.tokenizer.stream(continuation=continuation)
        try:
            yield from filter(None, map(text.push, request))
            if piece := text.flush():
                yield piece
        finally:
            request.cancel()
