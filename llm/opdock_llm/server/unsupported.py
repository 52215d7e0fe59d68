"""The request fields of llama-server, OpenAI and vLLM that are refused rather than ignored.

To ignore one would be to answer another request than the one that was made. But clients send many
of them by default, so each field maps to a test of whether its value is neutral.

Two kinds of field are left out on purpose, and so accepted: those that cannot change the answer,
such as `user` and `id_slot`, and those that only tune a refused feature, such as `dry_base`.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

IsNeutral: TypeAlias = Callable[[Any, Mapping[str, Any]], bool]
"""Takes a field's value, which may be any JSON but null, and the object that it is in."""
Table: TypeAlias = Mapping[str, IsNeutral]

_SAMPLER_ORDER = {"e": "penalties", "k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}
"""The samplers that are applied here, in order, by llama.cpp's letters and names."""
_SAMPLER_ALIASES = {"temp": "temperature", "nucleus": "top_p"}
_PENALTIES = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repeat_penalty": 1,
    "repetition_penalty": 1,
}


def _never(value: Any, fields: Mapping[str, Any]) -> bool:
    return False


def _empty(value: Any, fields: Mapping[str, Any]) -> bool:
    """False, 0, or an empty string, list or object."""
    return not value


def _one_of(*neutral: Any) -> IsNeutral:
    return lambda value, _: value in neutral


def _number(holds: Callable[[float], bool]) -> IsNeutral:
    return lambda value, _: isinstance(value, int | float) and holds(value)


def _same_as(name: str, default: Any) -> IsNeutral:
    return lambda value, fields: bool(value == fields.get(name, default))


def _dry_is_off(multiplier: Any, fields: Mapping[str, Any]) -> bool:
    return not multiplier or fields.get("dry_penalty_last_n") == 0


def _xtc_is_off(probability: Any, fields: Mapping[str, Any]) -> bool:
    threshold = fields.get("xtc_threshold")
    return not probability or (isinstance(threshold, int | float) and threshold > 0.5)


def _no_adapter(adapters: Any, fields: Mapping[str, Any]) -> bool:
    return not adapters or (
        isinstance(adapters, list)
        and all(isinstance(each, dict) and not each.get("scale") for each in adapters)
    )


def _usual_sampler_order(samplers: Any, fields: Mapping[str, Any]) -> bool:
    """Whether it lists our samplers in our order. Any others are off, or refused by their field."""
    if isinstance(samplers, str):
        samplers = [_SAMPLER_ORDER.get(letter) for letter in samplers]
    if not isinstance(samplers, list):
        return False
    usual = list(_SAMPLER_ORDER.values())
    names = (name.replace("-", "_") for name in samplers if isinstance(name, str))
    listed = [name for each in names if (name := _SAMPLER_ALIASES.get(each, each)) in usual]
    penalized = any(fields.get(name, off) != off for name, off in _PENALTIES.items())
    return not samplers or listed == usual or (listed == usual[1:] and not penalized)


GENERATION: Table = {
    # One route takes these, and the other does not.
    "prompt": _empty,
    "echo": _empty,
    "add_special_tokens": _empty,
    "messages": _empty,
    "tools": _empty,
    "tool_choice": _one_of("none", "auto"),
    "top_logprobs": _empty,
    "reasoning_effort": _empty,
    "chat_template_kwargs": _empty,
    "continue_final_message": _empty,
    "add_generation_prompt": _one_of(True),
    # OpenAI
    "audio": _empty,
    "best_of": _same_as("n", 1),
    "function_call": _one_of("", "none", "auto"),
    "functions": _empty,
    "modalities": _one_of([], ["text"]),
    "moderation": _never,
    "store": _empty,
    "suffix": _empty,
    "verbosity": _one_of("medium"),
    "web_search_options": _never,
    # llama-server's samplers
    "adaptive_target": _number(lambda target: target < 0),
    "dry_multiplier": _dry_is_off,
    "dynatemp_range": _number(lambda spread: spread <= 0),
    "min_keep": _one_of(0, 1),
    "mirostat": _empty,
    "samplers": _usual_sampler_order,
    "tfs_z": _number(lambda z: z >= 1),
    "top_n_sigma": _number(lambda sigmas: sigmas <= 0),
    "typical_p": _number(lambda p: p >= 1),
    "xtc_probability": _xtc_is_off,
    # The rest of llama-server
    "chat_format": _empty,
    "chat_parser": _empty,
    "generation_prompt": _empty,
    "grammar": _empty,
    "grammar_lazy": _empty,
    "lora": _no_adapter,
    "n_cmpl": _same_as("n", 1),
    "n_indent": _empty,
    "parse_tool_calls": lambda parse, fields: bool(parse) or not fields.get("tools"),
    "post_sampling_probs": _empty,
    "preserved_tokens": _empty,
    "reasoning_budget_tokens": _one_of(-1),
    "reasoning_format": lambda form, fields: (
        form in ("auto", "deepseek") or (form == "none" and "messages" not in fields)
    ),
    "response_fields": _empty,
    "return_tokens": _empty,
    "t_max_predict_ms": _number(lambda limit: limit <= 0),
    "thinking_budget_tokens": _one_of(-1),
    "verbose": _empty,
    # vLLM
    "allowed_token_ids": _empty,
    "bad_words": _empty,
    "chat_template": _empty,
    "documents": _empty,
    "ec_transfer_params": _empty,
    "guided_grammar": _empty,
    "guided_whitespace_pattern": _empty,
    "include_reasoning": _one_of(True),
    "kv_transfer_params": _empty,
    "logits_processors": _empty,
    "logprob_token_ids": _empty,
    "media_io_kwargs": _empty,
    "mm_processor_kwargs": _empty,
    "priority": _empty,
    "prompt_embeds": _empty,
    "prompt_logprobs": _never,
    "repetition_detection": _empty,
    "return_prompt_text": _empty,
    "return_token_ids": _empty,
    "return_tokens_as_token_ids": _empty,
    "structural_tag": _empty,
    "thinking_token_budget": _one_of(-1),
    "truncate_prompt_tokens": _never,
    "use_beam_search": _empty,
    "vllm_xargs": _empty,
    "watermarking": _empty,
}
STREAM_OPTIONS: Table = {"continuous_usage_stats": _empty}
STRUCTURED_OUTPUTS: Table = dict.fromkeys(
    ["grammar", "structural_tag", "whitespace_pattern"], _empty
)
MESSAGE: Table = dict.fromkeys(["audio", "function_call", "refusal", "task", "tools"], _empty)
TOKENIZE: Table = {
    "prompt": _same_as("content", None),
    "messages": _empty,
    "add_special_tokens": _same_as("add_special", False),
    "return_token_strs": _empty,
}
