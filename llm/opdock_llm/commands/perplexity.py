"""`opdock perplexity`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from opdock import InputError
from opdock_llm.commands.flags import flag, note, with_flags
from opdock_llm.commands.placement_flags import PlacementFlags
from opdock_llm.commands.text_input import file_pieces
from opdock_llm.planning.limits import Limits

if TYPE_CHECKING:
    from opdock_llm.measuring.perplexity.runs import Scorer

_BASE = "--kl-divergence-base"
_CONTEXT = 512


class PerplexityFlags(PlacementFlags):
    text_file: Path | None = flag("--file -f FILE")
    """The text."""
    context: int | None = flag("--ctx-size -c N", min=3)
    """The tokens in a chunk, whose second half is scored. By default, 512."""
    chunks: int = flag("--chunks N", -1, min=-1)
    """The most chunks. -1 is all."""
    chunk: int = flag("--ubatch-size -ub N", Limits.chunk, min=1)
    """The most tokens in a step."""
    batch: int = flag("--batch-size -b N", 2048, min=1)
    """Caps -ub."""
    base: str | None = flag("--kl-divergence-base --save-all-logits BASE")
    """A model to compare with, or a file of logits: to write, or with --kl-divergence to read."""
    compare: bool = flag("--kl-divergence", False)
    """Compare the model's predictions with those of the base."""
    overwrite: bool = flag("--overwrite", False)
    """Replace a file of logits that exists."""

    def scorer(self, stack: ExitStack, path: str, context: int, quant: str | None) -> "Scorer":
        from opdock_llm.measuring.perplexity.runs import Scorer
        from opdock_llm.model import open_runner

        opened = open_runner(
            path,
            self.devices,
            kv_type=self.kv_type,
            quant=quant,
            threads=self.threads,
            placement=self.placement,
            limits=Limits(context=context, parallel=1, chunk=min(self.batch, self.chunk)),
        )
        return Scorer(*stack.enter_context(opened), context)


@with_flags
def perplexity(flags: PerplexityFlags) -> None:
    """Measure a model's perplexity on a text, or its KL divergence from another model."""
    from opdock_llm.measuring.perplexity import runs
    from opdock_llm.measuring.perplexity.logit_files import is_logit_file

    if flags.compare and not flags.base:
        raise InputError(f"--kl-divergence needs a model or a file of logits, as {_BASE}")
    if not flags.chunks:
        raise InputError("--chunks is 0, so there is nothing to measure")
    base, most = Path(flags.base or "").expanduser(), None if flags.chunks < 0 else flags.chunks
    if base.suffix == ".gguf" and not base.exists():  # It must not become a file of logits.
        raise InputError(f"{base}: no such file")
    if flags.compare and is_logit_file(base):
        _compare_with_file(flags, base, most)
        return
    if flags.text_file is None:
        raise InputError("name a file of text, with -f")
    context = flags.context or _CONTEXT
    with ExitStack() as stack:
        text = stack.enter_context(file_pieces(flags.text_file))
        model = flags.scorer(stack, flags.path, context, flags.quant)
        chunks = model.chunks(text, most)
        if not flags.base:
            runs.measure(model, chunks)
        elif flags.compare or (base.exists() and not is_logit_file(base)):
            other = flags.scorer(stack, flags.base, context, None)
            pairs = zip(model.vocabulary.pieces, other.vocabulary.pieces, strict=False)
            if any(ours != theirs and ours and theirs for ours, theirs in pairs):
                raise InputError(f"{flags.base}: its vocabulary is not the model's")
            runs.compare(model, ((chunk, other(chunk)) for chunk in chunks))
        else:
            runs.save(model, chunks, base, overwrite=flags.overwrite)
            note(f"the logits are in {base}")


def _compare_with_file(flags: PerplexityFlags, path: Path, most: int | None) -> None:
    """The file has the tokens, so no text is read."""
    from opdock_llm.measuring.perplexity import runs
    from opdock_llm.measuring.perplexity.logit_files import LogitFile

    shape = (file := LogitFile.at(path)).shape
    if flags.context not in (None, shape.context):
        raise InputError(
            f"{path}: its chunks have {shape.context} tokens, and -c is another number"
        )
    with ExitStack() as stack:
        model = flags.scorer(stack, flags.path, shape.context, flags.quant)
        if model.vocab_size != shape.vocab_size:
            sizes = f"{shape.vocab_size:,} tokens, and the model's has {model.vocab_size:,}"
            raise InputError(f"{path}: its vocabulary has {sizes}")
        chunks = range(shape.chunks)[:most]
        runs.compare(model, ((file.tokens(at), file.predictions(at)) for at in chunks))
