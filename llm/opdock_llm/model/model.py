"""`Model`: a language model on its devices."""

from __future__ import annotations

import os
import weakref
from collections import abc
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from opdock import InputError
from opdock_llm.architectures.vision.projectors import Projector
from opdock_llm.chat import Message
from opdock_llm.chat.gbnf import Gbnf
from opdock_llm.chat.shaping import Shaping
from opdock_llm.engine.building import build
from opdock_llm.engine.engine import Engine
from opdock_llm.engine.request import Request
from opdock_llm.engine.sampler import Sampler
from opdock_llm.engine.sampling import Sampling
from opdock_llm.model.devices import Devices
from opdock_llm.model.embedder import Embedder, Text
from opdock_llm.model.loading import PlannedModel
from opdock_llm.model.pictures import Source
from opdock_llm.model.viewer import text_ids
from opdock_llm.modeling.architecture import check_generates
from opdock_llm.modeling.images import Image, Prompt
from opdock_llm.modeling.lora import Choice
from opdock_llm.modeling.lora_matching import Lora
from opdock_llm.modeling.rope_overrides import RopeOverrides
from opdock_llm.planning.drafting import Drafting
from opdock_llm.planning.limits import Limits
from opdock_llm.planning.placement import Placement
from opdock_llm.tokenizer import TextStream, Tokenizer


class Model:
    """A loaded model, from `Model.load`. Threads may share it, and their requests are batched."""

    def __init__(self, planned: PlannedModel) -> None:
        """Load the weights of a planned model. Closing the result closes that too."""
        if not isinstance(planned, PlannedModel):
            raise InputError("a model is made by Model.load(path)")
        self.planned, self.prompter = planned, planned.prompter
        self._engine = build(planned.parts, planned.plan)
        self.embedder = Embedder(planned, self._engine)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: Devices = None,
        *,
        kv_type: str = "f16",
        quant: str | None = None,
        threads: int | None = None,
        context: int | None = None,
        state_budget: int | None = None,
        fit: bool = True,
        cache_ram: int | None = 0,
        parallel: int = Limits.parallel,
        chunk: int = Limits.chunk,
        checkpoints: int | None = None,
        split_mode: str | None = None,
        tensor_split: str | abc.Sequence[float] | None = None,
        gpu_layers: int | Literal["auto", "all"] = "auto",
        override_tensor: abc.Mapping[str, str] | None = None,
        cpu_moe: bool | int = False,
        cpu_ffn: int = 0,
        rope: RopeOverrides | None = None,
        drafting: Drafting | None = None,
        mmproj: Projector = True,
        image_min_tokens: int | None = None,
        image_max_tokens: int | None = None,
        pooling: str | None = None,
        embd_normalize: int | None = None,
        lora: Lora | None = None,
    ) -> Self:
        """Load a GGUF file, a Hugging Face folder or a hub name.

        `device` is a name, a `Device` or several that share the model; by default the best GPU,
        or else the CPU. `quant` converts the matrices to that type as they load. The manual has
        the rest: `context` to `checkpoints` in engine.md, `split_mode` to `cpu_ffn` in devices.md,
        `rope` in architectures.md, `drafting` in drafting.md, `mmproj` to `image_max_tokens` in
        images.md, `pooling` and `embd_normalize` in embeddings.md, and `lora` in lora.md.
        """
        placement = Placement(
            split_mode=split_mode,
            tensor_split=tensor_split,
            gpu_layers=gpu_layers,
            override_tensor=override_tensor or {},
            cpu_moe=cpu_moe,
            cpu_ffn=cpu_ffn,
        )
        limits = Limits(
            context=context,
            state_budget=state_budget,
            fit=fit,
            cache_ram=cache_ram,
            parallel=parallel,
            chunk=chunk,
            checkpoints=checkpoints,
            image_min_tokens=image_min_tokens,
            image_max_tokens=image_max_tokens,
        )
        planned = PlannedModel(
            path,
            device,
            kv_type=kv_type,
            quant=quant,
            threads=threads,
            placement=placement,
            rope=rope,
            drafting=drafting,
            mmproj=mmproj,
            limits=limits,
            pooling=pooling,
            embd_normalize=embd_normalize,
            lora=lora,
        )
        with ExitStack() as stack:
            model = cls(stack.enter_context(planned))
            stack.pop_all()
            return model

    @property
    def engine(self) -> Engine:
        """The engine, which takes prompts as tokens and runs many requests at once."""
        return self._engine

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.prompter.vocabulary)

    @property
    def vocab_size(self) -> int:
        """The length of a row of logits, which may be more than the tokenizer's."""
        return self.planned.parts.architecture.vocab_size

    @property
    def context_length(self) -> int:
        """The context that the model's file states. `engine.context_length` is what fits."""
        return self.planned.parts.architecture.context_length

    @property
    def has_chat_template(self) -> bool:
        return self.prompter.template is not None

    def image(self, source: Source) -> Image:
        """An image to put among a prompt's tokens, from a path, a file's bytes or Pillow."""
        return self.prompter.viewer.read([source])[0]

    def encode_chat(
        self, messages: abc.Sequence[Message], *, prefill_assistant: bool = True
    ) -> list[int | Image]:
        """The prompt for the reply to a chat, as `logits` and `engine.submit` take it."""
        return self.prompter.chat(messages, prefill_assistant=prefill_assistant).tokens

    def logits(self, tokens: Prompt, *, lora: Choice | None = None) -> NDArray[np.float32]:
        """The logits after each token or image, as `[len(tokens), vocab_size]`."""
        return self._engine.logits(tokens, lora=lora)

    def embed(
        self,
        inputs: Text | abc.Sequence[Text],
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        lora: Choice | None = None,
    ) -> NDArray[np.float32]:
        """A vector for each input, which is text or token ids, as `[len(inputs), size]`.

        `dimensions` keeps a vector's first values, before it is normalized. An input that is too
        long is an error, unless `truncate` is set.
        """
        return self.embedder.embed(inputs, dimensions=dimensions, truncate=truncate, lora=lora)

    def rerank(
        self,
        query: str,
        documents: abc.Sequence[str],
        *,
        truncate: bool = False,
        lora: Choice | None = None,
    ) -> NDArray[np.float32]:
        """A reranker's score for each document, in their order. The best match has the highest."""
        return self.embedder.rerank(query, documents, truncate=truncate, lora=lora)

    def generate(
        self,
        prompt: str | abc.Sequence[Message],
        *,
        images: abc.Sequence[Source | Image] = (),
        max_tokens: int | None = None,
        raw: bool = False,
        prefill_assistant: bool = True,
        lora: Choice | None = None,
        grammar: str | None = None,
        reasoning_budget: int = -1,
        reasoning_budget_message: str = "",
        **settings: Any,
    ) -> abc.Generator[str, None, None]:
        """The reply, piece by piece, up to an end token, `max_tokens` or the end of the context.

        `prompt` is a chat's messages, or the text of one from the user. Text is continued as it
        stands if `raw` is set or the model has no chat template. So is a last message that is the
        assistant's, unless `prefill_assistant` is false. `images` come before the text of the last
        message that is not continued. `lora` has the adapters' scales for this reply. Closing the
        generator ends the reply.

        The content matches any `grammar`, which is in GBNF. A chat's thought is closed after
        `reasoning_budget` tokens, with the message as its last words.

        `settings` are those of sampling.md, such as `temperature`, and `seed` and `logit_bias`. One
        that is absent or None has the value that the model's files recommend, or opdock's default.
        """
        check_generates(self.planned.parts.architecture)
        known = [each.name for each in fields(Sampling)]
        if unknown := sorted(settings.keys() - known):
            names = ", ".join(["max_tokens", *known])
            raise TypeError(f"generate() has no setting {unknown[0]!r}, only {names}")
        sampling = self.planned.sampling_defaults.under(settings)
        if not all(id in range(self.vocab_size) for id in sampling.logit_bias):
            raise InputError(f"logit_bias has a token outside the vocabulary of {self.vocab_size}")
        shaping = Shaping(
            grammar=None if grammar is None else Gbnf.parse(grammar),
            reasoning_budget=reasoning_budget,
            reasoning_budget_message=reasoning_budget_message,
        )
        prompter, continued = self.prompter, raw or not self.has_chat_template
        if isinstance(prompt, str) and continued:
            tokens = prompter.viewer.text(prompter.vocabulary, prompt, images, parse_special=raw)
            form = prompter.text_form(shaping)
        elif raw:
            raise InputError("`raw` skips the chat template, so the prompt must be text")
        else:
            chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            encoded = prompter.chat(chat, images, prefill_assistant=prefill_assistant)
            tokens, continued = encoded.tokens, bool(encoded.prefill)
            form = prompter.chat_form(encoded, shaping)
        request = self._engine.submit(
            tokens,
            max_tokens=max_tokens,
            sampler=Sampler(
                sampling,
                text_ids(tokens),
                prompter.suppressed,
                form.constraint,
                spell=self.tokenizer.piece,
            ),
            stop_ids=form.tokens.end_ids,
            lora=lora,
        )
        strip_space = prompter.vocabulary.space_prefix and not continued
        pieces = self._pieces(request, TextStream(form.tokens.shown, strip_space=strip_space))
        weakref.finalize(pieces, request.cancel).atexit = False  # It may never be started.
        return pieces

    def close(self) -> None:
        with self.planned:
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pieces(self, request: Request, text: TextStream) -> abc.Generator[str, None, None]:
        try:
            yield from filter(None, map(text.push, request))
            if piece := text.flush():
                yield piece
        finally:
            request.cancel()
