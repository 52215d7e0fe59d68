"""The public modules and the hooks, with every class of ours that their annotations mention."""

import functools
import inspect
from abc import ABC
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, get_args, get_origin

import opdock
import opdock_llm
from compatibility.outline import Outline, leaves
from compatibility.surfaces import source
from opdock import hooks, ops

_MADE_BY_OPDOCK = {
    *("DType", "Listing", "Node", "Note", "Plan", "Run", "Schedule", "Storage", "Tensor"),
    *("Engine", "Image", "Model", "Request", "TextStream", "Tokenizer"),
}
"""Their constructors are private."""
_UNPROMISED = {
    *("__init_subclass__", "__post_init__", "__reduce__", "__repr__", "__str__", "__del__"),
    *("__getstate__", "__setstate__"),
}


def describe() -> Outline:
    return _Walk(opdock, opdock_llm).outline()


class _Walk:
    def __init__(self, *packages: ModuleType) -> None:
        self._modules = dict(pair for package in packages for pair in _exports(package))
        values = (value for names in self._modules.values() for value in names.values())
        self._exported = {value for value in values if isinstance(value, type)}
        self._described: dict[type, str] = {}
        self._reached: list[type] = []
        self._aliases: Outline = {}

    def outline(self) -> Outline:
        outline = {
            f"module {module}": dict(self._entry(module, *item) for item in names.items())
            for module, names in self._modules.items()
        }
        specs = [x for x in vars(hooks).values() if hasattr(x, f"{hooks.GROUP}_spec")]
        outline[f"hooks, of the entry-point group {hooks.GROUP}"] = leaves(
            f"hook {spec.__name__}{self._signature(spec)}" for spec in specs
        )
        # Describing one may reach more, which this loop then sees too.
        reached = {f"class {cls.__name__}": self._class(cls) for cls in self._reached}
        others = dict(sorted((reached | self._aliases).items()))
        return outline | {"named by the above, and not for import": others}

    def _entry(self, module: str, name: str, value: Any) -> tuple[str, Outline]:
        if isinstance(value, type):
            if (home := self._described.setdefault(value, module)) != module:
                return f"class {name}, that of {home}", {}
            return f"class {name}", self._class(value)
        if inspect.isfunction(inspect.unwrap(value)):
            return f"def {name}{self._signature(value)}", {}
        if get_origin(value):
            self._reach(value)
            return f"type {name}", leaves(source.alias(module, name))
        return f"{name}: {'Op' if isinstance(value, ops.Op) else type(value).__name__}", {}

    def _class(self, cls: type) -> Outline:
        """What it inherits from a public class is listed there."""
        bases = [x for x in cls.__mro__[1:] if x in self._exported or x.__module__ == "builtins"]
        inherited = {x for base in bases for x in base.__mro__}
        owners = [x for x in cls.__mro__[::-1] if _is_ours(x) and x not in inherited]
        declared = (source.attributes(x) for x in cls.__mro__[::-1] if _is_ours(x))
        fields = {name: text for each in declared for name, text in each.items() if text}
        members: dict[str, str] = {}
        for owner in owners:
            for name in filter(_is_public, source.attributes(owner)):
                members[name] = self._field(cls, owner, name, fields.get(name, ""))
            for name, value in vars(owner).items():
                if _is_public(name) and (line := self._member(cls, name, value)):
                    members[name] = line
                elif not name.startswith("_"):
                    members.setdefault(name, name)
        lines = [f"extends {x.__name__}" for x in bases if x not in (object, BaseException)]
        if cls in self._exported and cls.__name__ not in _MADE_BY_OPDOCK:
            lines.append(f"def __init__{self._constructor(cls, fields)}")
        new = (x for x in sorted(members) if not any(_has(base, x) for base in bases))
        return leaves([*lines, *(members[name] for name in new)])

    def _constructor(self, cls: type, fields: dict[str, str]) -> str:
        """Even an inherited one, since a class that gained its own could break every caller."""
        owner = next(x for x in cls.__mro__ if "__init__" in vars(x))
        if _is_ours(owner):
            return self._signature(vars(owner)["__init__"], fields)
        return "() -> None" if owner is object else "(*args: object) -> None"

    def _field(self, cls: type, owner: type, name: str, annotation: str) -> str:
        self._follow(owner.__module__, annotation)
        if not annotation:
            raise TypeError(f"{cls.__name__}.{name} is public, so it needs an annotation")
        line = f"{name}: {annotation}"
        if not annotation.startswith("ClassVar"):
            return line
        if not hasattr(cls, name):
            return f"abstract {line}"
        return f"{line} = {source.literal(getattr(cls, name)) or '...'}"

    def _member(self, cls: type, name: str, value: Any) -> str:
        abstract = "abstract " * getattr(value, "__isabstractmethod__", False)
        if isinstance(value, property | functools.cached_property):
            getter: Any = value.fget if isinstance(value, property) else value.func
            return f"{abstract}{name}: {self._signature(getter).partition(' -> ')[2]}"
        function = inspect.unwrap(value)
        if not inspect.isfunction(function) or not _is_written(function):
            return ""
        static = "static " * isinstance(value, classmethod | staticmethod)
        for_plugins = any(ABC in x.__bases__ for x in cls.__mro__ if _is_ours(x))
        kind = abstract or "overridable " * for_plugins
        return f"{kind}{static}def {name}{self._signature(function)}"

    def _signature(self, function: Callable[..., Any], fields: dict[str, str] | None = None) -> str:
        signature = source.signature(function, fields)
        self._follow(function.__module__, f"def f{signature}: ...")
        return signature

    def _follow(self, module: str, text: str) -> None:
        for name, value in source.mentioned(module, text):
            if get_origin(value) and not any(name in names for names in self._modules.values()):
                self._aliases[f"type {name}"] = leaves(source.alias(module, name))
            self._reach(value)

    def _reach(self, annotation: object) -> None:
        for cls in _classes(annotation):
            if cls not in self._exported and cls not in self._reached:
                self._reached.append(cls)


def _exports(module: ModuleType) -> Iterator[tuple[str, dict[str, object]]]:
    names = {name: getattr(module, name) for name in sorted(module.__all__)}
    yield module.__name__, {k: x for k, x in names.items() if not isinstance(x, ModuleType)}
    for value in names.values():
        if isinstance(value, ModuleType):
            yield from _exports(value)


def _classes(annotation: object) -> Iterator[type]:
    """Ours, at any depth of an alias."""
    if isinstance(annotation, type) and _is_ours(annotation):
        yield annotation
    for part in annotation if isinstance(annotation, list) else get_args(annotation):
        yield from _classes(part)


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("opdock")


def _is_written(function: Callable[..., Any]) -> bool:
    """And not made by `dataclass` or `NamedTuple`."""
    return function.__module__.startswith("opdock") and function.__code__.co_filename[0] != "<"


def _is_public(name: str) -> bool:
    if name.endswith("__"):
        return name != "__init__" and name not in _UNPROMISED
    return not name.startswith("_")


def _has(cls: type, name: str) -> bool:
    return _is_ours(cls) and (hasattr(cls, name) or name in source.attributes(cls))
