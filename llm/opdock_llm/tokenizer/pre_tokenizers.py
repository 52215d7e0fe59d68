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
_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"  # Ignoring case would take the long s too.
# The group changes no match. It keeps a long run off the regex engine's stack.
_SPACES = r"\s*[\r\n]+|(?:\s{256})*\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_FINNISH_WORDS = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+"
_DEEPSEEK_SCRIPTS = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # Letters that have a case, less the blocks that its own list of them lacks.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{10D0}-\x{10FF}\x{1C89}\x{1C8A}\x{A790}-\x{AB6F}"
    r"\x{10500}-\x{105FF}\x{10D00}-\x{10DFF}\x{16E40}-\x{1DFFF}]]+",
    r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+",
    r"(?<!\s)\s+\z",
    _DEEPSEEK_SCRIPTS,
    r"\p{N}+",
)


def _gpt4_words(number: str, letter: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    word = rf"[^\r\n\p{{L}}\p{{N}}]?[{letter}]+"
    signs = rf" ?[^\s{letter}\p{{N}}]+{after_signs}"
    return "|".join((_CONTRACTION, word, number, signs, _SPACES))


def _cased_words(number: str, ending: str = "") -> str:
    """A word ends where a capital follows a small letter. Uncased letters count as either."""
    lead, caseless = r"[^\r\n\p{L}\p{N}]?", r"\p{Lm}\p{Lo}\p{M}"
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}{caseless}]", rf"[\p{{Ll}}{caseless}]"
    words = f"{lead}{upper}*{lower}+{ending}", f"{lead}{upper}+{lower}*{ending}"
    return "|".join((*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES))


_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4 "
    "roberta-bpe modern-bert jina-v1-en jina-v2-code jina-v2-de jina-v2-es jina-de "
    "jina-es": PreTokenizer((_GPT2_WORDS,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (_DIGIT, _GPT2_WORDS)
    ),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano": PreTokenizer(
        (_gpt4_words(_THREE_DIGITS),), whole_words=True, add_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_gpt4_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 hunyuan solar-open": PreTokenizer(
        (_gpt4_words(_DIGIT),)
    ),
    "qwen35": PreTokenizer((_gpt4_words(_DIGIT, letter=r"\p{L}\p{M}"),)),
    "seed-coder": PreTokenizer((_gpt4_words(_DIGIT, after_signs=""),)),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _gpt4_words(r"\p{N}+")), whole_words=True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, add_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer(
        (_cased_words(_THREE_DIGITS, f"(?:{_CONTRACTION})?"),)
    ),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2_WORDS, "[0-9]{3}")),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)
    ),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_FINNISH_WORDS,)),
    "viking": PreTokenizer((_FINNISH_WORDS, _DIGIT)),
}

PRE_TOKENIZERS = {name: pre for names, pre in _FAMILIES.items() for name in names.split()}

_ONLY_ONE = {
    "phi2": "phi-2",
    "gpt2": "gpt-2",
    "gptneox": "olmo",
    "mistral3": "tekken",
    **dict.fromkeys(("qwen2", "qwen2moe", "qwen3", "qwen3moe"), "qwen2"),
    **dict.fromkeys(("qwen35", "qwen35moe"), "qwen35"),
    **dict.fromkeys(("lfm2", "lfm2moe"), "lfm2"),
    **dict.fromkeys(("gpt-oss", "gptoss"), "gpt-4o"),
}
"""The architectures whose models all have the same pre-tokenizer."""

_BY_MERGES = {
    "llama": {
        280_147: "llama-bpe",
        269_443: "tekken",
        48_900: "smollm",
        31_757: "deepseek-coder",
        99_757: "deepseek-llm",
        99_743: "gpt-2",  # Aquila.
    },
    "phi3": {100_000: "dbrx", 199_742: "gpt-4o"},
}
"""The published vocabularies of the architectures that have several, by their number of merges."""


def only_label(architecture: str) -> str | None:
    return _ONLY_ONE.get(architecture)


def label_by_merges(architecture: str, merges: int) -> str | None:
    """A guess: a vocabulary of someone's own may have as many merges as a published one."""
    return _BY_MERGES.get(architecture, {}).get(merges)
