"""Downloading a large file into the hub's cache, so that a later run resumes it.

The hub's client throws a partial file away when its process ends, and checks no hash. So here it
fills a file that stays. It then finds the result among its blobs, and does its own bookkeeping.
"""

import hashlib
import re
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.file_download import http_get, repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

from opdock import InputError
from opdock_llm.files.new_file import check_room

_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


def download(repo: str, file: str, commit: str | None, token: str | None) -> Path | None:
    """Put a file among the cache's blobs, and give the new blob. None leaves it to the client."""
    url = hf_hub_url(repo, file, revision=commit)
    metadata = get_hf_file_metadata(url, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    etag, size = metadata.etag or "", metadata.size
    if not _HASH.fullmatch(etag) or not size or size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return None
    cache, folder = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=repo, repo_type="model")
    blob, lock = cache / folder / "blobs" / etag, cache / ".locks" / folder / f"{etag}.lock"
    partial = blob.with_name(f"{etag}.opdock.incomplete")
    for path in blob, lock:
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if blob.exists():
            return None
        # What an earlier run left may be damaged, so then a second try starts from nothing.
        for _ in range(2 if partial.exists() else 1):
            if not _fill(partial, size, url, token, f"{repo}/{file}"):
                partial.unlink()
                return None
            if _has_hash(partial, etag):
                return partial.replace(blob)
            partial.unlink()
    raise InputError(
        f"{repo}: the download of {file} does not have the hash that the hub gives for it, "
        "and was discarded; try again, or check any proxy or mirror"
    )


def _fill(partial: Path, size: int, url: str, token: str | None, name: str) -> bool:
    """Append the rest of the file. False if no byte came, as the client has other ways to it."""
    kept = partial.stat().st_size if partial.exists() else 0
    check_room(partial.parent, size - kept, f"cannot download {name} to {partial.parent}")
    try:
        with partial.open("ab") as stream:
            http_get(
                url,
                stream,
                resume_size=kept,
                headers=build_hf_headers(token=token) | {"Accept-Encoding": "identity"},
                expected_size=size,
                displayed_filename=name,
            )
    except Exception as error:
        if 0 < (have := partial.stat().st_size) < size:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise InputError(
                f"the download of {name} stopped at {have:,} of {size:,} bytes ({cause}); "
                "the same command resumes it"
            ) from error
        return have > 0
    return True


def _has_hash(path: Path, etag: str) -> bool:
    """A large file's tag is its SHA-256, and a small one's is its name in git."""
    in_git = len(etag) == 40
    start = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if in_git else hashlib.sha256()
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: start).hexdigest() == etag
