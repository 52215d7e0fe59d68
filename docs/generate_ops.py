"""Print ops.md from the ops' declarations: `python docs/generate_ops.py > docs/ops.md`."""

import inspect
import re
import textwrap
from typing import get_args

from opdock import Tensor, ops

HEAD = """\
# Ops

Generated from the declarations by `python docs/generate_ops.py > docs/ops.md`.
[backends.md](backends.md#what-every-op-must-do) has the rules that hold for all of them.

Every backend runs the primitives. A fused op is optional: where a device declines it, the core
decomposes it into primitives. Each call returns a new tensor, or writes to the view given as `out`.

Each section starts with the call that builds a graph, and ends with the step that a backend sees:
its tables, each a list of segments, then its inputs and outputs, and its attributes by name. All of
those are always there, with defaults filled in and number operands turned into tensors.
"""


def step(op: ops.Op) -> str:
    hints = inspect.get_annotations(op.__call__)
    results = hints.pop("return")
    hints.pop("out", None)
    tables = [name for name, hint in hints.items() if hint == ops.Table]
    tensors = [name for name, hint in hints.items() if Tensor in (hint, *get_args(hint))]
    attrs = inspect.getfullargspec(op.reference).kwonlyargs
    parts = {
        "tables": tables,
        "inputs": [name for name in tensors if name not in tables],
        "outputs": {None: [], Tensor: ["out"]}.get(results, ["values", "indices"]),
        "attributes": attrs,
    }
    return "; ".join(f"{part} `{', '.join(names)}`" for part, names in parts.items() if names)


def section(op: ops.Op) -> str:
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(op.__call__).parameters.values()
    ]
    inputs = [parameter.name for parameter in parameters if parameter.name != "kind"]
    facts = ["Primitive." if op.primitive else "Fused."]
    if op.in_place:
        facts.append(f"`out` may be {' or '.join(f'`{inputs[at]}`' for at in op.in_place)}.")
    if kinds := getattr(op, "kinds", ()):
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
