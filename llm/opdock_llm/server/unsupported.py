"""The request fields of llama-server, OpenAI, Anthropic and vLLM that are refused, not ignored.

To ignore one would be to answer another request than the one that was made. But clients send many
of them by default, so each field maps to a test of whether its value is neutral.

Two kinds of field are left out on purpose, and so accepted: those that cannot change the answer,
such as `user` and `store`, and those that only tune a refused feature, such as `mirostat_tau`.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

IsNeutral: TypeAlias = Callable[[Any, Mapping[str, Any]], bool]
"""Takes a field's value, which may be any JSON but null, and the object that it is in."""
Table: TypeAlias = Mapping[str, IsNeutral]


def _never(value: Any, fields: Mapping[str, Any]) -> bool:
    return False


def _unless_empty(*names: str) -> Table:
    """Fields that are neutral when they are false, 0, or an empty string, list or object."""
    return dict.fromkeys(names, lambda value, _: not value)


def _one_of(*neutral: Any) -> IsNeutral:
    return lambda value, _: value in neutral


def _number(holds: Callable[[float], bool]) -> IsNeutral:
    return lambda value, _: isinstance(value, int | float) and holds(value)


def _same_as(name: str, default: Any) -> IsNeutral:
    return lambda value, fields: bool(value == fields.get(name, default))


SAMPLERS: Table = {
    "adaptive_target": _number(lambda target: target < 0),
    "dynatemp_range": _number(lambda spread: spread <= 0),
    "mirostat": lambda version, _: not version,
    "tfs_z": _number(lambda z: z >= 1),
}
"""llama-server's samplers. One that becomes a field of `Sampling` is no longer refused."""

GENERATION: Table = {
    **SAMPLERS,
    # Some routes take these, and the others do not.
    **_unless_empty("logprobs", "n_probs", "n_indent", "response_fields", "return_tokens"),
    "n": _one_of(1),
    "t_max_predict_ms": _number(lambda limit: limit <= 0),
    **_unless_empty("prompt", "echo", "add_special_tokens", "messages", "tools", "top_logprobs"),
    **_unless_empty("reasoning_effort", "chat_template_kwargs", "continue_final_message"),
    "tool_choice": _one_of("none", "auto"),
    "add_generation_prompt": _one_of(True),
    "reasoning_format": _one_of("auto", "deepseek", "none"),
    **dict.fromkeys(("reasoning_budget_tokens", "thinking_budget_tokens"), _one_of(-1)),
    "thinking_token_budget": _one_of(-1),
    # OpenAI
    **_unless_empty("audio", "functions", "suffix"),
    "best_of": _same_as("n", 1),
    "function_call": _one_of("", "none", "auto"),
    "modalities": _one_of([], ["text"]),
    "moderation": _never,
    "verbosity": _one_of("medium"),
    "web_search_options": _never,
    # llama-server
    **_unless_empty("chat_format", "chat_parser", "generation_prompt", "preserved_tokens"),
    **_unless_empty("grammar_lazy"),
    **_unless_empty("post_sampling_probs", "verbose"),
    "n_cmpl": _same_as("n", 1),
    "parse_tool_calls": lambda parse, fields: bool(parse) or not fields.get("tools"),
    # vLLM
    **_unless_empty("allowed_token_ids", "bad_words", "logits_processors", "repetition_detection"),
    **_unless_empty("use_beam_search", "watermarking", "priority", "vllm_xargs"),
    **_unless_empty("guided_whitespace_pattern", "structural_tag"),
    **_unless_empty("chat_template", "documents", "prompt_embeds"),
    **_unless_empty("media_io_kwargs", "mm_processor_kwargs"),
    **_unless_empty("ec_transfer_params", "kv_transfer_params", "logprob_token_ids"),
    **_unless_empty("return_prompt_text", "return_token_ids", "return_tokens_as_token_ids"),
    "include_reasoning": _one_of(True),
    "prompt_logprobs": _never,
}
RESPONSES: Table = {
    **GENERATION,
    **_unless_empty("background", "context_management", "personality"),
}
REASONING: Table = {"mode": _one_of("standard"), **_unless_empty("experimental")}
CONFIGURATION_UPDATE = _unless_empty("text", "tools")
MESSAGES: Table = {
    **GENERATION,
    **_unless_empty("compaction", "container", "mcp_servers", "resumption", "thread"),
}
OUTPUT_CONFIG = _unless_empty("task_budget")
CITED: Table = {"citations": _one_of({}, {"enabled": False})}
STRUCTURED_OUTPUTS = _unless_empty("structural_tag", "whitespace_pattern")
MESSAGE = _unless_empty("audio", "function_call", "task", "tools")
TOKENIZE: Table = {
    **_unless_empty("messages", "return_token_strs"),
    "prompt": _same_as("content", None),
    "add_special_tokens": _same_as("add_special", False),
}
EMBEDDING: Table = {
    **_unless_empty("messages", "truncate_prompt_tokens", "prompt_name"),
    "add_special_tokens": _one_of(True),
    "embed_dtype": _one_of("float32"),
    "endianness": _one_of("native", "little"),
    "normalize": _never,
    "use_activation": _never,
}
RERANK = _unless_empty("truncate_prompt_tokens", "max_tokens_per_doc", "rank_fields", "instruction")
DOCUMENT = _unless_empty("image", "video")
