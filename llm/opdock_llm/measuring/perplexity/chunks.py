"""A text of any length as chunks of tokens, with only a little of it in memory at a time."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from opdock_llm.tokenizer import Vocabulary

_PIECE = 1 << 16
"""How many characters are encoded at a time."""
_MARGIN = 512
"""How many characters before and after a cut may bear on the tokens there."""
_TRIES = 32
_WORD_END = re.compile(r"(?<=\S) (?=\S)")


def chunks_of(text: Iterable[str], vocabulary: Vocabulary, size: int) -> Iterator[list[int]]:
    """The whole chunks among the ids that the text would have if it were encoded at once."""
    opening = vocabulary.encode([], add_bos=True, add_eos=False)
    ids = itertools.chain(opening, _ids(text, vocabulary.encoder))
    while len(chunk := list(itertools.islice(ids, size))) == size:
        yield chunk


def _ids(text: Iterable[str], encode: Callable[[str], list[int]]) -> Iterator[int]:
    """Each piece is encoded after the end of the one before it, whose tokens are then dropped."""
    held, given, limit = "", 0, _PIECE
    for part in text:
        held += part
        if len(held) < limit:
            continue
        if (cut := _boundary(held, encode)) is None:
            limit *= 2
            continue
        yield from encode(held[:cut])[given:]
        held, limit = held[cut - _MARGIN :], _PIECE
        given = len(encode(held[:_MARGIN]))
    yield from encode(held.removesuffix("\n"))[given:]


def _boundary(text: str, encode: Callable[[str], list[int]]) -> int | None:
    """A place near the end where what follows changes no token before it."""
    last = len(text) - _MARGIN
    spaces = [found.start() for found in _WORD_END.finditer(text, last - _MARGIN, last)]
    for cut in *spaces[:_TRIES], *range(last - _TRIES, last):
        before = encode(text[cut - _MARGIN : cut])
        # In a long run of one character the tokens depend on where the run starts.
        wider = encode(text[cut - 2 * _MARGIN - 1 : cut])
        settled = len(set(before[-4:])) > 1 and wider[-4:] == before[-4:]
        if settled and encode(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before:
            return cut
    return None
