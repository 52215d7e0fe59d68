"""Prompts with images: where each goes among the tokens, with its family's markers around it."""

import itertools
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from opdock import InputError
from opdock_llm.architectures.vision.encoder import Encoder
from opdock_llm.chat import ChatTemplate, Message
from opdock_llm.model.pictures import MAX_PIXELS, Picture, Source
from opdock_llm.modeling.images import Image
from opdock_llm.tokenizer import Vocabulary

MAX_PROMPT_PIXELS = 4 * MAX_PIXELS
"""The most pixels in a prompt's images. Each counts as resized, or as it came if larger."""

_PLACE = -1
"""Stands among a prompt's parts in the place of each image."""


class TooLongError(InputError):
    """A prompt's images alone, or a text to embed, take more than the context."""


def text_ids(prompt: Sequence[int | Image]) -> list[int]:
    return [item for item in prompt if not isinstance(item, Image)]


def length_of(prompt: Sequence[int | Image]) -> int:
    """The length of a prompt in tokens."""
    return sum(len(item) if isinstance(item, Image) else 1 for item in prompt)


class Viewer:
    """Prepares images for one model, in the caller's thread. With no `encoder` it refuses them."""

    def __init__(
        self, encoder: Encoder | None, context: int, vocabulary: Callable[[], Vocabulary]
    ) -> None:
        """It asks for the vocabulary only when an image has markers between its tiles."""
        self.encoder, self._context, self._vocabulary = encoder, context, vocabulary

    def read(self, sources: Sequence[Source | Picture | Image]) -> list[Image]:
        """Decodes and resizes images, once their headers show that all are within the limits."""
        if not isinstance(sources, list | tuple):
            raise InputError(f"images must be a list, not {sources!r:.40}")
        opened = [x if isinstance(x, Picture | Image) else Picture(x) for x in sources]
        self.measure(opened)
        return [
            x if isinstance(x, Image) else x.resized_for(self._encoder, self._marker_ids)
            for x in opened
        ]

    def measure(self, images: Sequence[Picture | Image]) -> int:
        """The bytes that one prompt's images take once resized, if they are within its limits."""
        tokens = resized = counted = 0
        for image in images:
            encoder = self._encoder
            if isinstance(image, Image):
                count, pixels, own = len(image), sum(x.size for x in image._tiles) // 3, 0
            else:
                count, pixels = image.tokens(encoder), image.resized_pixels(encoder)
                own = image.width * image.height
            tokens, resized, counted = tokens + count, resized + pixels, counted + max(own, pixels)
            if tokens > self._context:
                raise TooLongError(
                    f"images of at least {tokens:,} tokens exceed the context of "
                    f"{self._context:,}; --image-max-tokens makes each smaller"
                )
        if counted > MAX_PROMPT_PIXELS:
            raise InputError(f"a prompt's images may have {MAX_PROMPT_PIXELS:,} pixels in all")
        return 3 * resized

    def text(
        self,
        vocabulary: Vocabulary,
        text: str,
        sources: Sequence[Source | Image],
        parse_special: bool,
    ) -> Sequence[int | Image]:
        """A prompt with no template. Its images come first."""
        parts = vocabulary.controls.split(text) if parse_special else [text]
        if not (images := self.read(sources)):
            return vocabulary.encode(parts, add_bos=True, add_eos=True)
        return self._encoded(vocabulary, [*[_PLACE] * len(images), *parts], images)

    def interleaved(
        self, vocabulary: Vocabulary, parts: Sequence[str | int | Picture]
    ) -> Sequence[int | Image]:
        """A prompt with no template, from its text, ids and images in their order."""
        images = self.read([part for part in parts if isinstance(part, Picture)])
        places = [_PLACE if isinstance(part, Picture) else part for part in parts]
        return self._encoded(vocabulary, places, images)

    def chat(
        self,
        template: ChatTemplate,
        messages: Sequence[Message],
        more: Sequence[Source | Image] = (),
        variables: Mapping[str, Any] = MappingProxyType({}),
    ) -> Sequence[int | Image]:
        """A chat's prompt. The images in `more` go in the last message that is not a prefill."""
        end = len(messages) - variables.get("continue_final_message", False) or 1
        messages = [*_with_first(self.read(more), messages[:end]), *messages[end:]]
        if not (images := self.read(image_sources(messages))):
            return template.encode(messages, **variables)
        parts = self._as_template_places(template, messages, variables)
        if parts.count(_PLACE) != len(images):
            parts = _placed_as_text(template, messages, variables, len(images))
        return self._encoded(template.vocabulary, parts, images)

    @property
    def _encoder(self) -> Encoder:
        if not self.encoder:
            cause = "no projector is loaded; --mmproj names one"
            raise InputError(f"this model takes no images, as {cause}")
        return self.encoder

    def _marker_ids(self, text: str) -> list[int]:
        """The ids of text within an image, which gets no space that starts an input."""
        vocabulary = self._vocabulary()
        parts = [_PLACE, *vocabulary.controls.split(text)]
        return vocabulary.encode(parts, add_bos=False, add_eos=False)[1:]

    def _as_template_places(
        self, template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> list[str | int]:
        """The prompt's parts, if the template writes a placeholder token for each image."""
        placeholder = self._encoder.markers.placeholder
        token, *_ = template.vocabulary.controls.split(placeholder)
        if isinstance(token, str) or placeholder not in template.source_for(variables.get("tools")):
            return []
        bare = _with_images_as(itertools.repeat({"type": "image"}), messages)
        return [_PLACE if part == token else part for part in template.parts(bare, **variables)]

    def _encoded(
        self, vocabulary: Vocabulary, parts: list[str | int], images: list[Image]
    ) -> list[int | Image]:
        opening, _, closing = map(vocabulary.controls.split, self._encoder.markers)
        marked: list[str | int] = []
        for before, part in itertools.pairwise(["", *parts]):
            bare = part == _PLACE and [before] != opening  # Qwen's template writes the markers.
            first, *rest = [*opening, part, *closing] if bare else [part]
            # The newlines in Gemma 3's markers are encoded with the text that they touch.
            touches = _PLACE in (before, part) and marked and isinstance(marked[-1], str)
            if touches and isinstance(first, str):
                first = f"{marked.pop()}{first}"
            marked += first, *rest
        ids, left = vocabulary.encode(marked, add_bos=True, add_eos=False), iter(images)
        return [next(left) if id == _PLACE else id for id in ids]


def _placed_as_text(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any], count: int
) -> list[str | int]:
    """The prompt's parts, with each image sent through the template as an unguessable number."""
    key = str(10**30 + secrets.randbelow(10**30))
    texts = ({"type": "text", "text": f"{key}{number:07}"} for number in range(count))
    parts: list[str | int] = []
    numbers: list[int] = []
    for part in template.parts(_with_images_as(texts, messages), **variables):
        runs: list[Any] = re.split(key + "([0-9]{7})", part) if isinstance(part, str) else [part]
        numbers += map(int, runs[1::2])
        parts += (_PLACE if at % 2 else run for at, run in enumerate(runs) if run != "")
    if numbers != list(range(count)):
        raise InputError("the chat template drops, repeats or reorders this chat's images")
    return parts


def _parts(message: object) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _is_image(part: object) -> bool:
    """Whether any template might take this part for an image, and write markers for it."""
    fields = part if isinstance(part, Mapping) else {}
    return any(x == fields.get("type") or fields.get(x) is not None for x in ("image", "image_url"))


def _source_of(part: Mapping[str, Any]) -> Any:
    if not (url := part.get("image_url")):
        return part.get("image")
    return Picture.from_url(url.get("url") if isinstance(url, Mapping) else url)


def image_sources(messages: Sequence[Message]) -> list[Any]:
    return [_source_of(part) for message in messages for part in _parts(message) if _is_image(part)]


def _with_images_as(others: Iterator[Any], messages: Sequence[Message]) -> list[Message]:
    return [
        {**message, "content": [next(others) if _is_image(x) else x for x in _parts(message)]}
        if _parts(message)
        else message
        for message in messages
    ]


def _with_first(images: list[Image], messages: Sequence[Message]) -> Sequence[Message]:
    if not images or not isinstance(last := messages[-1], Mapping):
        return messages
    own = _parts(last) or [{"type": "text", "text": last.get("content") or ""}]
    content = [*({"type": "image", "image": image} for image in images), *own]
    return [*messages[:-1], {**last, "content": content}]
