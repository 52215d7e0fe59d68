"""A digest of the code behind a backend, so that a verdict does not outlive a change to it."""

import hashlib
import importlib.util
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import Distribution, PackageNotFoundError, version
from pathlib import Path

_CORE = "opdock"
_SIBLING_IMPORT = re.compile(rb"^\s*(?:from|import) (opdock_\w+)", re.MULTILINE)
_LARGEST_READ = 16 << 20
"""A larger file is a vendor's library, for which its size and date stand in."""


def fingerprint(module: str, distribution: Distribution | None) -> str:
    """It covers each file of the package that holds `module`, and of the `opdock_*` packages that
    this imports, such as shared kernels. Other dependencies count by their installed versions."""
    digest, packages = hashlib.sha256(), [module.partition(".")[0]]
    for package in packages:  # The list grows as imports are found.
        for name, content in _files(package):
            digest.update(hashlib.sha256(name.encode()).digest() + hashlib.sha256(content).digest())
            if name.endswith(".py"):
                imported = {match.decode() for match in _SIBLING_IMPORT.findall(content)}
                packages += sorted(imported.difference(packages))
    # The built-in devices share a distribution with the server, whose libraries run no kernel.
    if distribution and distribution.name != _CORE:
        digest.update(repr(sorted(set(_requirements(distribution)))).encode())
    return digest.hexdigest()[:24]


def _files(package: str) -> Iterator[tuple[str, bytes]]:
    """The name within `package` and the content of each of its files."""
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # It was made in memory, as `__main__` may be.
        return
    paths: dict[str, Path] = {}
    if spec and spec.submodule_search_locations:
        for root in map(Path, spec.submodule_search_locations):
            paths |= {path.relative_to(root).as_posix(): path for path in root.rglob("*")}
    elif spec and spec.origin:
        paths[Path(spec.origin).name] = Path(spec.origin)
    for name, path in sorted(paths.items()):
        if "__pycache__" not in name and path.is_file():
            with suppress(OSError):  # What cannot be read cannot run either.
                yield name, _content(path)


def _content(path: Path) -> bytes:
    status = path.stat()
    if status.st_size > _LARGEST_READ:
        return f"{status.st_size} {status.st_mtime_ns}".encode()
    return path.read_bytes()


def _requirements(distribution: Distribution) -> Iterator[tuple[str, str]]:
    """The name and version of each that is installed, those of its extras too."""
    for requirement in distribution.requires or ():
        if (name := re.split(r"[^\w.-]", requirement)[0]) != _CORE:
            with suppress(PackageNotFoundError):
                yield name, version(name)
