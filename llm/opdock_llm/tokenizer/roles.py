"""Tokens that are known by their text, because files do not say what they are for."""

from collections.abc import Mapping

END_OF_TURN = frozenset(
    {
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
        "<|return|>",
        "<|call|>",
        "<eos>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",  # Gemma 4 writes it after a call, and waits for the result.
        "<end_of_utterance>",
        "<EOT>",
    }
)
"""Control tokens that end a reply. Many files name another EOS, or mark these as ordinary text."""

MARKUP = frozenset(
    {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}
)
"""Gemma 4's marks of thoughts and tool calls. Parsers and templates need to see them as text."""

TAGS = frozenset(
    f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")
)
"""Qwen's marks of thoughts, calls and results, which its files list as added tokens."""


def reply_ends(controls: Mapping[int, str]) -> frozenset[int]:
    """The control tokens that end a reply. In Gemma `</s>` is none: it is an HTML tag."""
    ends = {text: id for id, text in controls.items() if text in END_OF_TURN or text == "</s>"}
    if "<|return|>" in ends and "<|call|>" in ends:
        ends.pop("<|end|>", None)  # In gpt-oss it ends a thought, and the answer follows.
    return frozenset(ends.values())
