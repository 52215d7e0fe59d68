"""`opdock quantize`."""

import math
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from opdock import DType, InputError, format_bytes
from opdock_llm.commands.flags import FlagGroup, flag, with_flags

if TYPE_CHECKING:
    from opdock_llm.quantizing.mixes import Mix


class QuantizeFlags(FlagGroup):
    words: list[str] | None = flag("WORDS", metavar="IN [OUT] TYPE [THREADS]")
    """IN is a GGUF file, a Hugging Face folder or a hub name. TYPE is such as Q4_K_M or F16."""
    pure: bool = flag("--pure", False)
    """Give all matrices the one type, and not llama.cpp's mix."""
    requantize: bool = flag("--allow-requantize", False)
    """Take tensors that are quantized already, at a cost in quality."""
    leave_output: bool = flag("--leave-output-tensor", False)
    """Keep output.weight as it is."""
    output_type: str | None = flag("--output-tensor-type TYPE")
    """The type of the head, such as q8_0."""
    embedding_type: str | None = flag("--token-embedding-type TYPE")
    """The type of the embedding."""
    tensor_types: list[str] | None = flag("--tensor-type REGEX=TYPE")
    """The type of the matrices whose names match. Repeatable."""
    dry_run: bool = flag("--dry-run", False)
    """List the types and the size, and write nothing."""
    overwrite: bool = flag("--overwrite", False)
    """Replace OUT if it exists."""

    def mix(self, file_type: str) -> "Mix":
        from opdock_llm.quantizing.mixes import Mix

        output, embedding = self.output_type, self.embedding_type
        return Mix(
            file_type=file_type,
            pure=self.pure,
            leave_output=self.leave_output,
            output=_type("--output-tensor-type", output) if output else None,
            embedding=_type("--token-embedding-type", embedding) if embedding else None,
            by_pattern=[_override(text) for text in self.tensor_types or ()],
        )


@with_flags
def quantize(flags: QuantizeFlags) -> None:
    """Write a model as a GGUF file in a smaller type. It takes llama-quantize's arguments."""
    from opdock.backend import host_cpus
    from opdock_llm.files import Folder, open_model
    from opdock_llm.quantizing.conversion import check_convertible
    from opdock_llm.quantizing.quantize import check_not_input, quantized

    source, target, file_type, threads = _arguments(flags.words or [])
    mix, file = flags.mix(file_type), open_model(source, check=check_convertible)
    beside = file.path if isinstance(file, Folder) else file.path.parent
    folder = beside if os.path.lexists(Path(source).expanduser()) else Path()
    path = Path(target).expanduser() if target else folder / f"ggml-model-{file_type}.gguf"
    check_not_input(file, path)
    result = quantized(file, mix, requantize=flags.requantize, threads=threads or host_cpus())

    def show(at: int) -> None:
        old, new = result.sources[at], result.tensors[at]
        change = f"{old.dtype} -> {new.dtype}" if old.dtype is not new.dtype else old.dtype
        name, shape = ascii(new.name)[1:-1], " x ".join(map(str, new.shape))
        print(f"[{at + 1:4}/{len(result.tensors)}] {name:40} {shape:20} {change}", file=sys.stderr)

    if flags.dry_run:
        for at in range(len(result.tensors)):
            show(at)
    else:
        result.write(path, show, overwrite=flags.overwrite)
    before, after = (sum(x.nbytes for x in each) for each in (result.sources, result.tensors))
    bits = 8 * after / sum(math.prod(x.shape) for x in result.tensors)
    sizes = f"{format_bytes(after)} from {format_bytes(before)}, at {bits:.2f} bits a weight"
    print(f"{'It would take' if flags.dry_run else f'{path}:'} {sizes}")


def _arguments(words: list[str]) -> tuple[str, str | None, str, int]:
    """The input, the output, the file type, and the threads or 0."""
    from opdock_llm.quantizing.mixes import FILE_TYPES, file_type_named

    usage = f"give IN [OUT] TYPE [THREADS], where TYPE is one of {', '.join(FILE_TYPES)}"
    if len(words) < 2:
        raise InputError(usage)
    source, *rest = words
    target = rest.pop(0) if len(rest) > 1 and not file_type_named(rest[0]) else None
    if not (file_type := file_type_named(rest[0])):
        raise InputError(f"opdock cannot write the type {rest[0]!r}; {usage}")
    if not re.fullmatch(r"\d{0,4}", threads := " ".join(rest[1:])):
        raise InputError(f"{threads!r} is no number of threads; {usage}")
    return source, target, file_type, int(threads or 0)


def _type(option: str, name: str) -> DType:
    from opdock_llm.files.encoders import TYPES
    from opdock_llm.planning.parts import type_among

    return type_among(option, name, TYPES)


def _override(text: str) -> tuple[re.Pattern[str], DType]:
    pattern, _, name = text.rpartition("=")
    try:
        if pattern:
            return re.compile(pattern, re.IGNORECASE), _type("--tensor-type", name)
    except re.error as error:
        raise InputError(f"--tensor-type: {pattern!r} is no regex: {error}") from None
    raise InputError(f"--tensor-type takes REGEX=TYPE, not {text!r}")
