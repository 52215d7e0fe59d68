"""One file for each family of models. A new file here needs no entry anywhere else."""

import importlib
import pkgutil

from opdock_llm.modeling.architecture import Architecture, DraftHead


def families() -> list[type[Architecture]]:
    """Each architecture in this folder that sets its own `names`, except for drafting heads."""
    modules = (
        importlib.import_module(x.name) for x in pkgutil.iter_modules(__path__, f"{__name__}.")
    )
    classes = {x: None for module in modules for x in vars(module).values() if isinstance(x, type)}
    models = (x for x in classes if issubclass(x, Architecture) and not issubclass(x, DraftHead))
    return [model for model in models if "names" in vars(model)]
