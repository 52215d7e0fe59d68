"""Text to token ids and back, from a GGUF file's metadata or a folder's tokenizer.json."""

from opdock_llm.tokenizer.pairs import Pair
from opdock_llm.tokenizer.stream import TextStream
from opdock_llm.tokenizer.tokenizer import Tokenizer, list_same_tokens, read_vocabulary
from opdock_llm.tokenizer.vocabulary import Vocabulary

__all__ = ["Pair", "TextStream", "Tokenizer", "Vocabulary", "list_same_tokens", "read_vocabulary"]
