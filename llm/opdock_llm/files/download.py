"""Downloading a large file into the hub's cache, so that a later run resumes it.

The hub's client throws a partial file away when its process ends. So the bytes are fetched here,
and the client, which finds them among its blobs, does the rest of its bookkeeping.
"""

import hashlib
import re
import time
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import WeakFileLock, build_hf_headers, tqdm  # type: ignore[attr-defined]

from opdock import InputError

_ATTEMPTS = 3
"""How many times in a row a connection may bring nothing."""
_PAUSE = 0.5
_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


def download(repo: str, file: str, commit: str | None, token: str | None) -> None:
    """Put a file among the cache's blobs. If no byte of it comes, it is left to the client."""
    url = hf_hub_url(repo, file, revision=commit)
    metadata = get_hf_file_metadata(url, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    etag, size = metadata.etag or "", metadata.size
    if not _HASH.fullmatch(etag) or not size or size > constants.MAX_HTTP_DOWNLOAD_SIZE:
        return
    cache, folder = Path(constants.HF_HUB_CACHE), repo_folder_name(repo_id=repo, repo_type="model")
    blob, lock = cache / folder / "blobs" / etag, cache / ".locks" / folder / f"{etag}.lock"
    partial = blob.with_name(f"{etag}.opdock.incomplete")
    for path in blob, lock:
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if blob.exists():
            return
        with partial.open("ab") as stream:
            kept = stream.tell()
            headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"}
            cause = _fill(stream, size, url, headers, Path(file).name)
            have = stream.tell()
        if 0 < have < size:
            raise InputError(
                f"{repo}: the download of {file} stopped at {have:,} of {size:,} bytes ({cause}); "
                "the same command resumes it"
            )
        if have == size and (not kept or _has_hash(partial, etag)):
            partial.replace(blob)
        else:
            partial.unlink()


def _fill(stream: BinaryIO, size: int, url: str, headers: dict[str, str], name: str) -> str:
    """Append the rest of the file, over as many connections as it takes. Gives the last fault."""
    cause, failures, furthest = "the connection closed", 0, stream.tell()
    bar: Any = tqdm
    with bar(total=size, initial=furthest, desc=name, unit="B", unit_scale=True) as progress:
        while stream.tell() < size and failures < _ATTEMPTS:
            time.sleep(_PAUSE * failures)
            try:
                _receive(stream, size, url, headers, progress)
            except Exception as error:
                cause = str(error).partition("\n")[0] or type(error).__name__
            failures = 0 if stream.tell() > furthest else failures + 1
            furthest = max(furthest, stream.tell())
    return cause


def _receive(stream: BinaryIO, size: int, url: str, headers: dict[str, str], progress: Any) -> None:
    wanted = {"Range": f"bytes={stream.tell()}-"} if stream.tell() else {}
    options: dict[str, Any] = {"timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    with get_session().stream(
        "GET", url, headers=headers | wanted, follow_redirects=True, **options
    ) as response:
        if response.raise_for_status().status_code != HTTPStatus.PARTIAL_CONTENT:
            stream.seek(0)  # A mirror may send the whole file.
            stream.truncate()
            progress.reset()
        for chunk in response.iter_bytes():
            progress.update(stream.write(chunk))
            if stream.tell() > size:
                return


def _has_hash(path: Path, etag: str) -> bool:
    """A large file's tag is its SHA-256, and a small one's is its name in git."""
    in_git = len(etag) == 40
    start = hashlib.sha1(b"blob %d\0" % path.stat().st_size) if in_git else hashlib.sha256()
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, lambda: start).hexdigest() == etag
