"""A plugin of a released interface is sent only the ops, attributes, kinds and types of its day."""

import os
import subprocess
import sys

from compatibility import ROOT

LIST_INTERFACE = """
import inspect, sys
from opdock import backend, dtypes, ops

interface = eval(sys.argv[1]) or backend.INTERFACE
print(interface)
for x in dtypes.ALL:
    if x.since <= interface:
        print("type", x.name, x.block, x.block_bytes)
for op in ops.ALL:
    if op.since > interface:
        continue
    later = {x if isinstance(x, str) else x[1] for x, at in op.additions.items() if at > interface}
    names = {*inspect.signature(op).parameters, *inspect.signature(op.reference).parameters}
    names |= {x for name in ("kinds", "orders", "pairings") for x in getattr(op, name, ())}
    print("op", op.name, op.primitive, op.in_place, *sorted(names - later))
"""


def listed(tree, interface=None):
    # Without `site`, an editable install cannot redirect the import to the checkout.
    path = os.pathsep.join([str(tree / "framework"), *sys.path])
    command = [sys.executable, "-S", "-c", LIST_INTERFACE, str(interface)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}, text=True)
    return output.splitlines()


def test_whatever_is_new_is_dated_after_the_release(released):
    interface, *then = listed(released)
    assert sorted(listed(ROOT, interface)[1:]) == sorted(then)
