"""The ways in which vocabularies spell a token's bytes as text."""

import codecs

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
"""SentencePiece's stand-in for a space."""

BYTE_LEVEL_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
"""A space in GPT-2's alphabet."""

BYTE_TOKENS = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
"""SentencePiece's tokens for the bytes of characters that it has no token for."""

# GPT-2's alphabet: visible Latin-1 characters stand for themselves, and the other bytes take the
# code points from 256 on, in order.
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTES = {byte: byte for byte in _VISIBLE} | dict(enumerate(sorted({*range(256)} - _VISIBLE), 256))
ALPHABET = "".join(map(chr, _BYTES))


def byte_level_piece(token: str) -> bytes:
    try:
        return codecs.charmap_encode(token, "strict", _BYTES)[0]
    except UnicodeEncodeError:
        return token.encode()  # Added after training, and spelled as plain text.


def sentencepiece_piece(token: str) -> bytes:
    return BYTE_TOKENS.get(token) or token.replace(SPACE, " ").encode()


def word_piece(token: str, continuation: str) -> bytes:
    """WordPiece drops white space, so each word gets one space in front."""
    rest = token.removeprefix(continuation)
    return (rest if rest != token else f" {token}").encode()
