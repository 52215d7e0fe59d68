"""The tokens of prompts that go through no template."""

from collections.abc import Sequence
from contextlib import ExitStack

from opdock_llm.model.infill import FimTokens
from opdock_llm.model.pictures import Picture
from opdock_llm.modeling.images import Image
from opdock_llm.server.errors import ApiError, ContextError
from opdock_llm.server.images import picture_of
from opdock_llm.server.request import ImageUrl, Infill, RawPrompt, RawPrompts
from opdock_llm.server.service import Service
from opdock_llm.server.wire import MAX_PARTS


def encode_raw(service: Service, given: RawPrompts, held: ExitStack) -> list[Sequence[int | Image]]:
    """Any images count against the server's memory until `held` closes."""
    vocabulary, viewer = service.vocabulary, service.prompter.viewer

    def encoded(prompt: RawPrompt) -> Sequence[int | Image]:
        # Any part but an empty text is a token at least, so millions of ids need no closer look.
        if len(prompt) > MAX_PARTS + (context := service.engine.context_length):
            raise ContextError(len(prompt), "tokens", context, given.param)
        service.check_size(sum(len(x) for x in prompt if isinstance(x, str)), given.param)
        parts: list[str | int | Picture] = []
        for part in prompt:
            if isinstance(part, str):
                parts += vocabulary.controls.split(part)
            else:
                parts.append(picture_of(part) if isinstance(part, ImageUrl) else part)
        if pictures := [part for part in parts if isinstance(part, Picture)]:
            held.enter_context(service.image_memory.holding(viewer.measure(pictures)))
            return viewer.interleaved(vocabulary, parts)
        add = given.add_special and bool(prompt) and isinstance(prompt[0], str)
        plain = (part for part in parts if not isinstance(part, Picture))
        return vocabulary.encode(plain, add_bos=add, add_eos=add)

    return list(map(encoded, given.prompts))


def fim_tokens(service: Service) -> FimTokens:
    if tokens := service.prompter.fim_tokens:
        return tokens
    cause = "its vocabulary has no FIM tokens for a prefix, a suffix and a middle"
    raise ApiError(501, f"this model cannot infill, as {cause}")


def encode_infill(service: Service, given: Infill, max_tokens: int) -> list[int]:
    """It leaves room for `max_tokens` of reply, or for half the context if that is less."""
    gap, context = given.gap, service.engine.context_length
    texts = gap.prefix, gap.suffix, gap.typed, *(x for snippet in gap.snippets for x in snippet)
    service.check_size(sum(map(len, texts)), given.param)
    reply = max(max_tokens, 1) if 0 <= max_tokens < context // 2 else context // 2
    return fim_tokens(service).prompt(gap, context - reply)
