"""Model files: finding them, and reading their settings and weights."""

import os

from opdock_llm.files.folder import Folder, read_folder
from opdock_llm.files.gguf import GgufFile, read_gguf
from opdock_llm.files.hub import Check, locate

__all__ = ["Folder", "GgufFile", "locate", "open_model", "read_folder", "read_gguf"]


def open_model(
    model: str | os.PathLike[str], *, weights: bool = True, check: Check | None = None
) -> GgufFile | Folder:
    """Open a GGUF file, a Hugging Face folder or a hub name.

    With `weights=False` the weights are not listed or checked, and need not be there.
    `check` may refuse a model on the hub before its weights download.
    """
    path = locate(model, weights=weights, check=check)
    read = read_folder if path.is_dir() else read_gguf
    return read(path, weights=weights)
