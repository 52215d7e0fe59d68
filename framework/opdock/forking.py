"""Frees, in a forked child, the locks that Python 3.11 hides in each `cached_property`.

One such lock serves all instances of a class. If another thread is computing the property at the
fork, as when it reads a model's vocabulary, the child would wait for that thread for ever.
"""

import functools
import os
import sys
import threading


def _renew_locks() -> None:
    modules = [x for name, x in list(sys.modules.items()) if x and name.startswith("opdock")]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    for member in (member for each in classes for member in vars(each).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


def protect_children() -> None:
    if sys.version_info < (3, 12) and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_renew_locks)
