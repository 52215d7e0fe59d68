"""The model runtime. Only the names here are public."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opdock_llm.engine.engine import Engine
    from opdock_llm.engine.request import Request
    from opdock_llm.model import Model
    from opdock_llm.modeling.images import Image
    from opdock_llm.modeling.rope_overrides import RopeOverrides
    from opdock_llm.planning.drafting import Drafting
    from opdock_llm.tokenizer import TextStream, Tokenizer

__all__ = [
    "Drafting",
    "Engine",
    "Image",
    "Model",
    "Request",
    "RopeOverrides",
    "TextStream",
    "Tokenizer",
]

_MODULES = {
    "Drafting": "planning.drafting",
    "Engine": "engine.engine",
    "Image": "modeling.images",
    "Model": "model",
    "Request": "engine.request",
    "RopeOverrides": "modeling.rope_overrides",
    "TextStream": "tokenizer",
    "Tokenizer": "tokenizer",
}


def __getattr__(name: str) -> object:
    # Every `opdock` command loads this package as a plugin, and most need none of it.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
