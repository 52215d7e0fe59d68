"""The models that a router offers. A request's `model` is only ever looked up here."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from opdock import InputError

STOP_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    arguments: Sequence[str]
    """Those of `opdock serve`."""
    environment: Mapping[str, str] = field(repr=False)
    source: Literal["models_dir", "preset"]
    aliases: Sequence[str] = ()
    tags: Sequence[str] = ()
    sees_images: bool = False
    generates: bool = True
    embeds: bool = False
    load_on_startup: bool = False
    stop_seconds: int = STOP_SECONDS
    """How long its process has to end, once it is idle and told to, before it is killed."""
    idle_seconds: float | None = None
    """How long it may go unused before it sleeps."""

    @property
    def names(self) -> list[str]:
        return [*dict.fromkeys([self.name, *self.aliases])]


class Catalog:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries = sorted(entries, key=lambda entry: entry.name)
        self._by_name: dict[str, Entry] = {}
        for entry in self.entries:
            for name in entry.names:
                if (other := self._by_name.setdefault(name, entry)) is not entry:
                    both = f"[{other.name}] and [{entry.name}]"
                    raise InputError(f"{both} are both called {name!r}; change an alias")

    def find(self, name: str) -> Entry | None:
        """The model with this name or alias."""
        return self._by_name.get(name)
