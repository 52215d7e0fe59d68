"""From what a user calls a model to a local path, downloading from the Hugging Face hub."""

import os
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

from opdock import InputError
from opdock_llm.files.folder import INDEX, SINGLE
from opdock_llm.files.gguf import shard_names

_HUB_NAME = re.compile(r"(?P<repo>(?P<owner>\w[\w.-]*)/\w[\w.-]*(?<!\.gguf))(/(?P<file>.+\.gguf))?")
# A model's vision part, its drafting heads, and the statistics that it was quantized with.
_NO_MODEL = re.compile(r"mmproj|(^|/)mtp-|(^|/)imatrix[^/]*$|\.imatrix\.gguf$")
_LISTING_TIMEOUT = 15  # Seconds. After that the cache is the better bet.
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)


def locate(model: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """The local file or folder for a path, an `owner/name` or an `owner/name/file.gguf`."""
    name = os.path.expanduser(model)  # noqa: PTH111 - `Path` would drop a leading "./".
    if os.path.lexists(name):
        return Path(name)
    hub = _HUB_NAME.fullmatch(name)
    if not hub or os.path.lexists(hub["owner"]):
        raise InputError(
            f"{name or repr(name)}: no such file or folder "
            "(a model on the hub is named owner/name, or owner/name/file.gguf)"
        )

    snapshot, files = _fetch(hub["repo"], hub["file"], weights)
    return snapshot / files[0] if files[0].endswith(".gguf") else snapshot


def _fetch(repo: str, gguf: str | None, weights: bool) -> tuple[Path, list[str]]:
    """The cache's folder for the repository, and the names of the model's files in it."""
    import huggingface_hub  # Slow to import, and local models never need it.

    # The client lets the errors of its HTTP library through, and which that is depends on its
    # version. Hence the broad handlers.
    try:
        info = huggingface_hub.HfApi().model_info(repo, timeout=_LISTING_TIMEOUT)
    except Exception as error:
        try:
            # Asking for no files accepts a partial snapshot, which ours always are.
            cache = huggingface_hub.snapshot_download(
                repo, local_files_only=True, allow_patterns=[]
            )
            cached = [path.relative_to(cache).as_posix() for path in Path(cache).rglob("*")]
            return Path(cache), _choose(repo, cached, gguf, weights)
        except (OSError, ValueError):
            raise _explain(repo, error) from error

    files = _choose(repo, [file.rfilename for file in info.siblings or ()], gguf, weights)
    try:
        # The first download resolves the branch. The rest come from the same commit.
        snapshot = Path(huggingface_hub.hf_hub_download(repo, files[0]))
        snapshot = snapshot.parents[files[0].count("/")]
        for name in files[1:]:
            huggingface_hub.hf_hub_download(repo, name, revision=snapshot.name)
    except Exception as error:
        raise _explain(repo, error) from error
    return snapshot, files


def _choose(repo: str, files: Collection[str], gguf: str | None, weights: bool) -> list[str]:
    """The files to fetch. Many repositories hold the same weights in several forms."""
    if gguf is None and (needed := _choose_folder(files, weights)):
        return needed
    # One name for each model: its first shard.
    ggufs = [name for name in files if name.endswith(".gguf") and not _NO_MODEL.search(name)]
    models = sorted({shard_names(name)[0] for name in ggufs})
    choices = "".join(f"\n  {repo}/{model}" for model in models)
    if gguf is None:
        if not models:
            lack = "safetensors weights" if weights else "tokenizer.json"
            raise InputError(f"{repo}: the repository has no {lack} and no GGUF file")
        if len(models) > 1:
            raise InputError(f"{repo}: the repository has several models; name one:{choices}")
        gguf = models[0]
    needed = shard_names(gguf)[: None if weights else 1]
    if missing := [name for name in needed if name not in files]:
        raise InputError(f"{repo}: there is no {missing[0]}{choices and '; it has:'}{choices}")
    return needed


def _choose_folder(files: Collection[str], weights: bool) -> list[str]:
    settings = [name for name in _SETTINGS if name in files]
    if not weights:
        return settings if {"tokenizer.json", SINGLE, INDEX} & set(files) else []
    if SINGLE in files:
        return [*settings, SINGLE]
    shards = [name for name in files if fnmatchcase(name, "model*.safetensors") and "/" not in name]
    return [*settings, INDEX, *sorted(shards)] if INDEX in files else []


def _explain(repo: str, error: Exception) -> InputError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        cause = "the repository is gated; accept its terms on the hub, then run `hf auth login`"
    elif isinstance(error, RepositoryNotFoundError):
        cause = "no such folder, and no such model on the hub (if it is private: `hf auth login`)"
    else:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        cause = f"no such folder or cached model, and its download from the hub failed: {reason}"
    return InputError(f"{repo}: {cause}")
