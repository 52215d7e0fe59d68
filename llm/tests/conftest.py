import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from .engines import engine_maker


@pytest.fixture(scope="session")
def shared():
    """The folder of outside reference data beside the repository. Its tests are extras."""
    folder = Path(__file__).resolve().parents[3] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no reference data beside the repository")
    return folder


@pytest.fixture(scope="session")
def llama_cpp_tool(lacking):
    """Gives the path of one of llama.cpp's programs, such as `llama-quantize`."""
    return lambda name: shutil.which(name) or lacking(f"llama.cpp's {name} is not on the PATH")


@pytest.fixture(scope="session")
def transformers(lacking):
    """Calls a function of architectures/oracle.py.

    That runs in a process of its own, which keeps torch's threads away from the tests that fork.
    """
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        lacking("torch or transformers is missing; `make oracles` installs them")
    script, pipe = Path(__file__).parent / "architectures" / "oracle.py", subprocess.PIPE
    command = [sys.executable, script]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def call(*arguments):
            print(json.dumps(arguments, default=str), file=process.stdin, flush=True)
            answer = json.loads(process.stdout.readline())
            assert "error" not in answer, answer["error"]
            return answer["result"]

        yield call


@pytest.fixture(scope="module")
def llama_cpp_converts(llama_cpp_source, lacking):
    """Gives the GGUF that llama.cpp's own converter makes of a folder."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        lacking("torch or transformers is missing; `make oracles` installs them")
    script = Path(__file__).parent / "architectures" / "llama_cpp_converter.py"
    command, pipe = [sys.executable, script, llama_cpp_source], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def call(folder, *options):
            arguments = [folder, "--outtype", "f32", "--outfile", folder / "out.gguf", *options]
            print(json.dumps(arguments, default=str), file=process.stdin, flush=True)
            assert not (error := json.loads(process.stdout.readline())), error
            return folder / "out.gguf"

        yield call


@pytest.fixture
def engines():
    with engine_maker() as make:
        yield make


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
            count = type(value) is int and value >= 0  # llama.cpp insists that these are unsigned.
            kind = gguf.GGUFValueType.UINT32 if count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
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


@pytest.fixture(scope="session")
def tiny_llama(write_gguf, byte_level_metadata):
    """Writes a random llama GGUF with some settings or tensors changed. None removes one."""

    def write(settings=(), tensors=(), **options):
        rng, width, vocab = np.random.default_rng(0), 64, 261
        layer = {
            "attn_q": (64, 64),
            "attn_k": (32, 64),
            "attn_v": (32, 64),
            "attn_output": (64, 64),
        }
        layer |= {"ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96)}
        layer |= {"attn_norm": (width,), "ffn_norm": (width,)}
        shapes = {"token_embd": (vocab, width), "output_norm": (width,)}
        shapes |= {f"blk.{at}.{name}": shape for at in range(2) for name, shape in layer.items()}
        weights = {
            f"{name}.weight": rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
            for name, shape in shapes.items()
        } | dict(tensors)
        keys = {
            "block_count": 2,
            "context_length": 2048,
            "embedding_length": width,
            "attention.head_count": 4,
            "attention.head_count_kv": 2,
            "attention.layer_norm_rms_epsilon": 1e-5,
        } | dict(settings)
        metadata = {f"llama.{key}": value for key, value in keys.items() if value is not None}
        metadata |= byte_level_metadata() | options.pop("metadata", {})
        return write_gguf(metadata, {k: v for k, v in weights.items() if v is not None}, **options)

    return write
