"""A repository on the Hugging Face hub, or what the cache holds of it if the hub does not answer.

The hub's client is slow to import, and local models never need it. It lets the errors of its HTTP
library through, and which library that is depends on its version. Hence the broad handlers.
"""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath

from opdock import InputError

_TIMEOUT = 15  # The seconds to wait for the hub, before the cache stands in for it.
_WEIGHTS = (".gguf", ".safetensors")


@dataclass
class Access:
    """What a command's flags say about the hub, beyond the client's own variables."""

    token: str | None = field(default=None, repr=False)
    offline: bool = False


access = Access()


class Repository:
    def __init__(self, name: str) -> None:
        from huggingface_hub import HfApi, snapshot_download

        self.name = name
        self._snapshot: Path | None = None
        """The cache's folder for the commit that all files come from, once that is known."""
        self._outage: Exception | None = None
        """Why the hub gave no list of files, so that the cache stands in for it."""
        try:
            if access.offline:
                raise ConnectionError("--offline is given")
            info = HfApi().model_info(name, timeout=_TIMEOUT, token=access.token)
            names = (x.rfilename for x in info.siblings or ())
            self.files, self._commit = set(filter(_stays_inside, names)), info.sha
        except Exception as error:
            self._outage = error
            try:
                # Asking for no files accepts a partial snapshot, which ours always are.
                folder = snapshot_download(name, local_files_only=True, allow_patterns=[])
                self._snapshot = cache = Path(folder)
                self.files = {path.relative_to(cache).as_posix() for path in cache.rglob("*")}
            except (OSError, ValueError):
                raise self._explain(error) from error

    def error(self, cause: str) -> InputError:
        """An error about its list of files. The cache's list is partial, so that blames the hub."""
        return self._explain(self._outage) if self._outage else InputError(f"{self.name}: {cause}")

    def fetch(self, file: str) -> Path:
        """The local path of one of `files`, which is downloaded unless the cache has it."""
        from huggingface_hub import hf_hub_download

        from opdock_llm.files.download import download

        if self._outage and self._snapshot:
            return self._snapshot / file
        # The first download resolves the branch. The rest come from the same commit.
        revision = self._snapshot.name if self._snapshot else None
        try:
            blob = None
            if file.endswith(_WEIGHTS) and not self._is_cached(file):
                blob = download(self.name, file, revision or self._commit, access.token)
            path = Path(hf_hub_download(self.name, file, revision=revision, token=access.token))
            if blob and not path.is_symlink():  # With no links, as on Windows, it has been copied.
                blob.unlink(missing_ok=True)
        except InputError:
            raise
        except Exception as error:
            raise self._explain(error) from error
        self._snapshot = path.parents[file.count("/")]
        return path

    def peek(self, file: str, size: int) -> bytes:
        """The start of a file that is yet to be downloaded. Any failure is left to `fetch`."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        if self._outage or self._is_cached(file):
            return b""
        url = hf_hub_url(self.name, file, revision=self._commit)
        headers = build_hf_headers(token=access.token) | {"Range": f"bytes=0-{size - 1}"}
        with (
            contextlib.suppress(Exception),
            get_session().stream(
                "GET", url, headers=headers, timeout=_TIMEOUT, follow_redirects=True
            ) as response,
        ):
            return next(response.raise_for_status().iter_bytes(size))  # A mirror may send it all.
        return b""

    def _is_cached(self, file: str) -> bool:
        from huggingface_hub import try_to_load_from_cache

        return isinstance(try_to_load_from_cache(self.name, file, revision=self._commit), str)

    def _explain(self, error: Exception) -> InputError:
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

        if isinstance(error, GatedRepoError):
            cause = "the repository is gated; accept its terms on the hub, then run `hf auth login`"
        elif isinstance(error, RepositoryNotFoundError):
            cause = "no such folder, and no such model on the hub (if private: `hf auth login`)"
        else:
            reason = str(error).strip().partition("\n")[0] or type(error).__name__
            cause = f"no such folder or cached model; its download from the hub failed: {reason}"
        return InputError(f"{self.name}: {cause}")


def _stays_inside(name: str) -> bool:
    """Whether a file's name stays within a folder, under either kind of separator."""
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts
