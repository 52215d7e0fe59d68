"""The folder in which runs add up. Each device has files of its own there, with a name a line."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from opdock.backend import DeviceInfo

List = Literal["ran", "planned", "shipped"]


@dataclass(frozen=True)
class Log:
    folder: Path
    device: str

    @classmethod
    def of(cls, folder: Path, info: DeviceInfo) -> Self:
        """Another driver, or other features, make it another device."""
        identity = repr((info.description, info.driver, info.features))
        name = re.sub(r"[^\w.]+", "-", f"{info.name.partition(':')[0]} {info.description}")
        return cls(folder, f"{name.strip('-')}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}")

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        return [cls(folder, path.stem) for path in sorted(folder.glob("*.planned"))]

    def read(self, kind: List) -> set[str]:
        path = self._path(kind)
        return set(path.read_text("utf-8").splitlines()) if path.exists() else set()

    def write(self, kind: List, names: Iterable[str]) -> None:
        self._path(kind).write_text("".join(f"{name}\n" for name in sorted(names)), "utf-8")

    def add(self, names: Iterable[str]) -> None:
        """Note that these ran. Each line is one write, since other processes append too."""
        with self._path("ran").open("ab", buffering=0) as file:
            for name in names:
                file.write(f"{name}\n".encode())

    def _path(self, kind: List) -> Path:
        return self.folder / f"{self.device}.{kind}"
