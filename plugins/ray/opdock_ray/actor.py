"""The Ray actor. It is sent by value, so that it can report on a node whose opdock is not ours."""

import hashlib
import importlib.metadata
import importlib.util
from pathlib import Path


def builds() -> dict[str, str]:
    """What is installed here. Installs from git share a version, so a digest tells them apart."""
    found = {}
    for distribution in "opdock", "opdock-ray":
        spec = importlib.util.find_spec(distribution.replace("-", "_"))
        if spec is None or spec.origin is None:
            found[distribution] = "not installed"
            continue
        sources = (path.read_text("utf-8") for path in Path(spec.origin).parent.rglob("*.py"))
        digest = hashlib.sha256("".join(sorted(sources)).encode()).hexdigest()
        found[distribution] = f"{importlib.metadata.version(distribution)} (sources {digest[:8]})"
    return found


class OpdockWorker:
    """Ray names the process after this class."""

    def builds(self) -> dict[str, str]:
        return builds()

    def start(self, beat: float) -> None:
        from opdock_ray.worker import Mailbox

        self._mailbox = Mailbox(beat)

    def exchange(self, *pieces: bytes) -> list[object]:
        return self._mailbox.exchange(pieces)
