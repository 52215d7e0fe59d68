"""The Ray actor. It is pickled by value, so it starts even on a node with another opdock."""

import hashlib
import importlib.metadata
import importlib.util
from pathlib import Path


def builds() -> dict[str, str]:
    """The installed versions, with a digest of the sources, as installs from git share one."""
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
    """The worker's actor. Ray names its process after this class."""

    def builds(self) -> dict[str, str]:
        return builds()

    def start(self, heartbeat: float) -> None:
        from opdock_ray.worker import Mailbox

        self._mailbox = Mailbox(heartbeat)

    def exchange(self, *pieces: bytes) -> list[object]:
        return self._mailbox.exchange(pieces)
