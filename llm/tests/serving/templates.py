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
