"""The sources and docs of the latest release, read from git's history."""

import functools
import io
import subprocess
import zipfile

from compatibility import ROOT

COMMIT = "ce5fa8880bb57ff9e05ff48acf37266bb2971f97"
"""The latest release, which is 1.0.0."""

MISSING = "this checkout lacks the release's commit; clone it with git, and without --depth"

_PATHS = "README.md", "docs", "framework/opdock", "llm/opdock_llm"


@functools.cache
def archive() -> zipfile.ZipFile | None:
    """The release's files, or None if git or the commit is missing."""
    command = ["git", "archive", "--format=zip", COMMIT, *_PATHS]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return zipfile.ZipFile(io.BytesIO(done.stdout))


def pages() -> list[zipfile.Path]:
    """The release's user docs."""
    if (files := archive()) is None:
        return []
    return [zipfile.Path(files, name) for name in files.namelist() if name.endswith(".md")]
