"""Short templates, each with the marks and the habits of one family's published one."""

_TURN = "{{ '<|im_start|>' + m.role + '\\n' + m.content }}"
_TOOLS = "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"

QWEN3 = (
    _TOOLS + "{% for m in messages %}" + _TURN + "{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n'
    "</tool_call>{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)
QWEN35 = (
    _TOOLS + "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late system') }}{% endif %}"
    + _TURN
    + "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>\n{{ v }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '<think>\\n' }}{{ '\\n</think>\\n\\n' if not enable_thinking }}"
)
LLAMA3 = (
    "{{ bos_token }}{{ tools | tojson if tools is not none }}{% for m in messages %}"
    "<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}:"
    "{% if 'tool_calls' in m %}{% set f = m.tool_calls[0].function %}"
    '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% else %}{{ m.content | trim }}{% endif %}<|im_end|>{% endfor %}<|start_header_id|>assistant:"
)
GEMMA4 = (
    "{{ tools | tojson if tools }}{% for m in messages %}" + _TURN + "{% for c in m.tool_calls %}"
    "<|tool_call>call:{{ c.function.name + '{' }}{% for k, v in c.function.arguments | dictsort %}"
    '{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>{% endfor %}'
    "{% for r in m.tool_responses %}response:{{ r.name }}={{ r.response }}{% endfor %}<|im_end|>"
    "{% endfor %}<|im_start|>model\n{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}"
)
PLAIN = "{% for m in messages %}" + _TURN + "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"

TEMPLATES = {"qwen3": QWEN3, "qwen35": QWEN35, "llama3": LLAMA3, "gemma4": GEMMA4, "plain": PLAIN}


def _calling(each, before="", between="", after="", thought="<think>{}</think>"):
    """A template that writes `each` call. `f` is its function, and `arguments` their JSON."""
    thought = thought.format("{{ m.reasoning_content }}")
    return (
        f"{_TOOLS}{{% for m in messages %}}<|im_start|>{{{{ m.role }}}}:"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{{{ m.content }}}}"
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        "{% set arguments = f.arguments | tojson %}"
        f"{{{{ {before!r} if loop.first else {between!r} }}}}{each}{{{{ {after!r} if loop.last }}}}"
        "{% endfor %}<|im_end|>{% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}"
    )


SIGN = "\N{FULLWIDTH VERTICAL LINE}ML\N{FULLWIDTH VERTICAL LINE}"
"""A token that is only a part of each marker."""
LISTING = "{{ 'List of tools: ' + tools | tojson if tools }}" + PLAIN
"""As LFM2's first templates do, it writes no calls."""
_EACH_ARGUMENT = "{% for k, v in f.arguments.items() %}"
HARMONY = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
    "{% endif %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions."
    "{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}{% else %}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
NOTATIONS = {
    "harmony": HARMONY,
    "ids": _calling(
        "{{ raise_exception('bad id') if c.id | length != 9 }}"
        "[RUN]{{ f.name }}[ID]{{ c.id }}[WITH]{{ arguments }}",
        thought="[MUSE]{}[/MUSE]",
    ),
    "list": _calling(
        '{"n": {{ loop.index0 }}, "tool": "{{ f.name }}", "with": {{ arguments }}}',
        *("<acts>[", ", ", "]</acts>"),
    ),
    "python": _calling(
        "{{ f.name }}(" + _EACH_ARGUMENT + "{{ k }}={{ [v] | string | replace('[', '', 1)"
        " | reverse | replace(']', '', 1) | reverse }}{{ ', ' if not loop.last }}{% endfor %})",
        *("<|py|>[", ", ", "]<|yp|>"),
    ),
    "typed": _calling(
        '<do name="{{ f.name }}">' + _EACH_ARGUMENT + '<arg name="{{ k }}" raw="{{ v is string }}">'
        "{{ v if v is string else v | tojson }}</arg>{% endfor %}</do>",
        *("<calls>", "\n", "</calls>"),
    ),
    "pairs": _calling(
        "<use>{{ f.name }}" + _EACH_ARGUMENT + "<key>{{ k }}</key><value>{{ v }}</value>"
        "{% endfor %}</use>"
    ),
    "spaced": _calling(
        f'<{SIGN} do name="{{{{ f.name }}}}">{_EACH_ARGUMENT}\n<{SIGN} arg name="{{{{ k }}}}">'
        f"{{{{ v }}}}</{SIGN} arg>{{% endfor %}}</{SIGN} do>",
        *(f"<{SIGN} all>", "\n", f"</{SIGN} all>"),
    ),
    "lines": _calling(
        "{{ f.name }}(" + _EACH_ARGUMENT + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}"
        "{% endfor %})",
        *("<run>", "\n", "</run>"),
    ),
}
"""Notations with marks that no model has, so they can only be learned."""
