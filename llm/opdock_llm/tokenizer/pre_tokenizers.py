"""How byte-level BPE cuts text into words. GGUF stores only a name for it, `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each cuts the words that the one before it left."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary skips the merges."""
    add_bos: bool = False
    """The default, for files that do not say."""


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4_words(number: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + number
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_FAMILIES = {
    ("gpt-2", "phi-2"): PreTokenizer((_GPT2_WORDS,)),
    ("smollm", "starcoder", "refact", "command-r"): PreTokenizer((r"\p{N}", _GPT2_WORDS)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): PreTokenizer(
        (_gpt4_words(r"\p{N}{1,3}"),), whole_words=True, add_bos=True
    ),
    ("smaug-bpe", "dbrx"): PreTokenizer((_gpt4_words(r"\p{N}{1,3}"),)),
    ("qwen2", "deepseek-r1-qwen", "stablelm2"): PreTokenizer((_gpt4_words(r"\p{N}"),)),
}

PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names}
