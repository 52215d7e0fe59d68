import os
from pathlib import Path

import gguf
import pytest

from opdock import InputError
from opdock_llm.files import locate

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def shared():
    """The folder of outside reference data beside the repository. Its tests are extras."""
    folder = Path(__file__).resolve().parents[3] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no reference data beside the repository")
    return folder


@pytest.fixture(scope="session")
def smollm():
    """The folder of a small real model. CI must not pass by skipping it."""
    try:
        return locate(SMOLLM)
    except InputError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def write_gguf(tmp_path_factory):
    """Writes a GGUF file into a new folder with the `gguf` package, and gives its path.

    A tensor is an array, or a pair of quantized bytes and their type. A split model gives the
    path of its first shard.
    """

    def write(metadata=(), tensors=(), *, architecture="llama", alignment=None, **options):
        folder = tmp_path_factory.mktemp("gguf")
        writer = gguf.GGUFWriter(folder / "model.gguf", architecture, **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in dict(metadata).items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in dict(tensors).items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return min(folder.iterdir())

    return write


@pytest.fixture(scope="session")
def byte_level_metadata():
    """Makes the GGUF keys of a byte-level vocabulary: 256 bytes, the merges, then added tokens."""

    def make(merges=("h e", "Ġ t", "Ġt he"), controls=("<s>", "</s>"), user_defined=(), **keys):
        alphabet = gguf.vocab.bytes_to_unicode()
        normal = [alphabet[byte] for byte in range(256)] + [m.replace(" ", "") for m in merges]
        kinds = [1] * len(normal) + [3] * len(controls) + [4] * len(user_defined)
        keys = {
            "model": "gpt2",
            "pre": "gpt-2",
            "tokens": [*normal, *controls, *user_defined],
            "token_type": kinds,
            "merges": list(merges),
            "bos_token_id": len(normal),
            "eos_token_id": len(normal) + 1,
        } | keys
        return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None}

    return make
