"""How byte-level BPE cuts text into words. GGUF stores only a name for it, `tokenizer.ggml.pre`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Regexes that are applied in turn, each to the words that the one before it made."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary skips the merges."""
    add_bos: bool = False
    """Whether a text gets a BOS, if the file does not say."""


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4_words(number: str, letter: str = r"\p{L}") -> str:
    return "|".join(
        (
            r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])",  # Ignoring case would take the long s too.
            rf"[^\r\n\p{{L}}\p{{N}}]?[{letter}]+",
            number,
            rf" ?[^\s{letter}\p{{N}}]+[\r\n]*",
            r"\s*[\r\n]+",
            # The group changes no match. It keeps a long run off the regex engine's stack.
            r"(?:\s{256})*\s+(?!\S)",
            r"\s+",
        )
    )


_FAMILIES = {
    ("gpt-2", "phi-2"): PreTokenizer((_GPT2_WORDS,)),
    ("smollm", "starcoder", "refact", "command-r"): PreTokenizer((r"\p{N}", _GPT2_WORDS)),
    ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"): PreTokenizer(
        (_gpt4_words(r"\p{N}{1,3}"),), whole_words=True, add_bos=True
    ),
    ("smaug-bpe", "dbrx"): PreTokenizer((_gpt4_words(r"\p{N}{1,3}"),)),
    ("qwen2", "deepseek-r1-qwen", "stablelm2"): PreTokenizer((_gpt4_words(r"\p{N}"),)),
    ("qwen35",): PreTokenizer((_gpt4_words(r"\p{N}", letter=r"\p{L}\p{M}"),)),
}

PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names}
