"""Tokens that are known by their text, because files do not say what they are for."""

END_OF_TURN = frozenset(
    {
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end|>",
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


def ends_reply(control: str) -> bool:
    """Whether a control token ends a reply. In Gemma `</s>` is none: it is an HTML tag."""
    return control in END_OF_TURN or control == "</s>"
