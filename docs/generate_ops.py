"""Print ops.md from the ops' declarations: `python docs/generate_ops.py > docs/ops.md`."""

import inspect
import re
import textwrap

from opdock import ops
from opdock.ops import signatures

HEAD = """\
# Ops

Generated from the declarations by `python docs/generate_ops.py > docs/ops.md`.
[backends.md](backends.md#what-every-op-must-do) has the rules that hold for all of them.

Every backend runs the primitives. A fused op is optional: where a device declines it, the core
decomposes it into primitives. Each call returns a new tensor, or writes to the view given as `out`.

Each section starts with the call that builds a graph, and ends with the step that a backend sees:
its tables, each a list of segments, then its inputs and outputs, and its attributes by name. All of
those are always there, with defaults filled in and number operands turned into tensors. The one
exception is attention's `sinks`.
"""


def step(op: ops.Op) -> str:
    parts = signatures.arguments(op).items()
    return "; ".join(f"{part} `{', '.join(names)}`" for part, names in parts)


def section(op: ops.Op) -> str:
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(op.__call__).parameters.values()
    ]
    facts = ["Primitive." if op.primitive else "Fused."]
    if aliases := signatures.aliases(op):
        facts.append(f"`out` may be `{'` or `'.join(aliases)}`.")
    if kinds := op.choices.get("kind"):
        facts.append(f"Kinds: {', '.join(f'`{kind}`' for kind in kinds)}.")
    for added, (major, minor) in op.additions.items():
        facts.append(f"`{added if isinstance(added, str) else added[1]}` is since {major}.{minor}.")
    # A docstring lists operands line by line, which Markdown would run together.
    text = re.sub(r"^(?=[a-z, ]+: )", "- ", inspect.getdoc(op) or "", flags=re.MULTILINE)
    call = f"`ops.{op.name}{inspect.Signature(parameters)}`"
    notes = textwrap.fill(" ".join(facts), 100)
    return f"\n## {op.name}\n\n{call}\n\n{text}\n\n{notes}\n\nA kernel gets: {step(op)}.\n"


if __name__ == "__main__":
    print(HEAD + "".join(map(section, ops.ALL)), end="")
