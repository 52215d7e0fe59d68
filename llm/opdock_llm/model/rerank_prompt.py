"""How a decoder that reranks is asked about a query and a document."""

import re
import secrets
from collections.abc import Callable

from opdock import InputError
from opdock_llm.chat import ChatTemplate, Message
from opdock_llm.files import Folder, GgufFile
from opdock_llm.tokenizer import Vocabulary

_Parts = list[str | int]
_SLOTS = re.compile(r"(\{query\}|\{document\})")


class RerankPrompt:
    """GGUF's `rerank` template, or a folder's chat template with the roles `query` and `document`.

    Only the template's own text may have control tokens.
    """

    def __init__(self, file: GgufFile | Folder, vocabulary: Vocabulary, instruction: str) -> None:
        self._vocabulary, self._mark = vocabulary, str(secrets.randbits(128))
        self._parts: Callable[[str, str], _Parts]
        if isinstance(file, GgufFile):
            template = file.metadata.get("tokenizer.chat_template.rerank")
            if not isinstance(template, str):
                raise InputError(f"{file.path.name} has no rerank template")
            self._parts = lambda *pair: _filled(template, vocabulary, *pair)
        elif chat := ChatTemplate.from_file(file, vocabulary):
            self._parts = lambda *pair: _rendered(chat, instruction, *pair)
        else:
            raise InputError(f"{file.path.name} has no chat template to rerank with")
        query = str(secrets.randbits(128))
        text = "".join(part for part in self._parts(query, self._mark) if isinstance(part, str))
        if query not in text or text.count(self._mark) != 1:
            raise InputError(f"{file.path.name}: its template must take a query and one document")

    def whole(self, query: str, document: str) -> list[int]:
        return self._encode(self._parts(query, document))

    def around(self, query: str) -> tuple[list[int], list[int]]:
        """The tokens before the document, and those after it."""
        parts = self._parts(query, self._mark)
        at = next(at for at, part in enumerate(parts) if self._mark in str(part))
        before, _, after = str(parts[at]).partition(self._mark)
        return self._encode([*parts[:at], before]), self._encode([after, *parts[at + 1 :]])

    def _encode(self, parts: _Parts) -> list[int]:
        return self._vocabulary.encode(parts, add_bos=False, add_eos=False)


def _filled(template: str, vocabulary: Vocabulary, query: str, document: str) -> _Parts:
    parts: _Parts = []
    for piece in _SLOTS.split(template):
        given = {"{query}": query, "{document}": document}.get(piece)
        for part in vocabulary.controls.split(piece) if given is None else [given]:
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                part = f"{parts.pop()}{part}"
            parts.append(part)
    return parts


def _rendered(template: ChatTemplate, instruction: str, query: str, document: str) -> _Parts:
    texts = ({"system": instruction} if instruction else {}) | {
        "query": query,
        "document": document,
    }
    messages: list[Message] = [{"role": role, "content": text} for role, text in texts.items()]
    return template.parts(messages, add_generation_prompt=False)
