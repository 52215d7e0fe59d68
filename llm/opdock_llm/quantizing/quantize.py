"""From a model's files and a mix of types to a new GGUF file, a few rows at a time."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from opdock import InputError, Weight, dtypes
from opdock_llm.files import Folder, GgufFile
from opdock_llm.files.disk import DiskFile
from opdock_llm.files.gguf import shard_names
from opdock_llm.files.gguf_header import stored_metadata
from opdock_llm.files.gguf_writer import header, padding, stored_value
from opdock_llm.files.new_file import new_file
from opdock_llm.modeling.weights import converted
from opdock_llm.quantizing.conversion import gguf_of
from opdock_llm.quantizing.mixes import FILE_TYPES, Mix, in_layer_order, layout_of

_VALUES_AT_ONCE = 1 << 23
_QUANTIZATION_VERSION = 2
_OUTDATED = ("split.", "general.alignment")


@dataclass(frozen=True)
class Quantized:
    """A GGUF file that is yet to be written. Its tensors are converted as they are read."""

    metadata: Mapping[str, bytes]
    sources: list[Weight]
    tensors: list[Weight]

    def write(self, path: Path, done: Callable[[int], object], *, overwrite: bool) -> None:
        """`done` gets the index of each tensor that has been written."""
        head = header(self.metadata, self.tensors)
        size = len(head) + sum(x.nbytes + len(padding(x.nbytes)) for x in self.tensors)
        with new_file(path, size, replace=overwrite) as stream:
            stream.write(head)
            for at, tensor in enumerate(self.tensors):
                for start, stop in _spans(tensor):
                    stream.write(tensor.read(start, stop).tobytes())
                stream.write(padding(tensor.nbytes))
                done(at)


def quantized(file: GgufFile | Folder, mix: Mix, *, requantize: bool, threads: int) -> Quantized:
    if isinstance(file, GgufFile):
        model, metadata = file, stored_metadata(DiskFile.at(file.path))
    else:
        model = gguf_of(file)
        metadata = {key: stored_value(value) for key, value in model.metadata.items()}
    metadata = {key: value for key, value in metadata.items() if not key.startswith(_OUTDATED)}
    metadata["general.quantization_version"] = stored_value(_QUANTIZATION_VERSION)
    metadata["general.file_type"] = stored_value(FILE_TYPES[mix.file_type])

    sources = in_layer_order([replace(x, name=name) for name, x in model.weights.items()])
    if not (types := mix.types(sources, layout_of(model.metadata))):
        raise InputError(f"{file.path}: it has no matrix of a model to quantize")
    for source in sources:
        if source.dtype.block == 1 or types.get(source.name, source.dtype) is source.dtype:
            continue
        if isinstance(file, Folder) and not requantize:
            del types[source.name]  # It was trained in that type, as gpt-oss's experts are.
        elif not requantize:
            raise InputError(
                f"{file.path}: {source.name} is {source.dtype} already, and quantizing it again "
                "loses more; start from the original, or give --allow-requantize"
            )
    if isinstance(file, Folder):  # llama.cpp takes the other floats only as f32.
        types = {x.name: dtypes.f32 for x in sources if x.dtype in dtypes.FLOATS} | types
    tensors = [converted(x, types.get(x.name, x.dtype), threads, "type") for x in sources]
    return Quantized(metadata, sources, tensors)


def check_not_input(file: GgufFile | Folder, output: Path) -> None:
    """Refuse an output that is one of the model's files, under any name."""
    if isinstance(file, GgufFile):
        inputs = list(map(file.path.with_name, shard_names(file.path.name)))
    else:
        inputs = [x for x in file.path.rglob("*") if x.suffix != ".gguf"]
    if os.path.exists(output) and any(x.exists() and x.samefile(output) for x in inputs):  # noqa: PTH110
        raise InputError(f"{output} is a file of the input; name another output")


def _spans(tensor: Weight) -> Iterator[tuple[int, int]]:
    rows, *rest = tensor.shape
    step = max(1, _VALUES_AT_ONCE // max(1, math.prod(rest)))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))
