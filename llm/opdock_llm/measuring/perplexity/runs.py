"""The three things that the command does: measure a model, save its logits, and compare two."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from opdock import InputError
from opdock.backend import Array
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.files.new_file import new_file
from opdock_llm.measuring.perplexity import logit_files
from opdock_llm.measuring.perplexity.chunks import chunks_of
from opdock_llm.measuring.perplexity.figures import COLUMNS, Comparison, Mean
from opdock_llm.measuring.perplexity.scoring import predictions, scored
from opdock_llm.model import PlannedModel
from opdock_llm.modeling.architecture import check_generates

Chunk: TypeAlias = Sequence[int]


class Scorer:
    """A model, whose weights load when it first predicts."""

    def __init__(self, runner: ModelRunner, planned: PlannedModel, context: int) -> None:
        check_generates(runner.architecture)
        if context > (longest := planned.plan.model.budget.longest):
            raise InputError(f"a chunk of {context:,} tokens exceeds the context of {longest:,}")
        self._runner, self._context = runner, context
        self.vocabulary, self.vocab_size = (
            planned.prompter.vocabulary,
            runner.architecture.vocab_size,
        )

    def chunks(self, text: Iterable[str], most: int | None) -> Iterator[Chunk]:
        chunks = itertools.islice(chunks_of(text, self.vocabulary, self._context), most)
        if (first := next(chunks, None)) is None:
            raise InputError(f"the text has fewer tokens than a chunk of {self._context}; see -c")
        return itertools.chain([first], chunks)

    def __call__(self, chunk: Chunk) -> Iterator[Array]:
        bos = self.vocabulary.bos
        return predictions(self._runner, chunk, bos.id if bos and bos.added else None)


def measure(
    model: Scorer, chunks: Iterable[Chunk], keep: Callable[[Array], object] = lambda row: None
) -> None:
    loss = Mean()
    for number, chunk in enumerate(chunks, 1):
        for token, row in zip(scored(chunk), model(chunk), strict=True):
            loss.add(-float(row[token]))
            keep(row)
        print(f"[{number}]{loss.estimate().exp().value:.4f},", end="", flush=True)
    perplexity = loss.estimate().exp()
    print(f"\nFinal estimate: PPL = {perplexity.value:.4f} +/- {perplexity.error:.5f}")


def save(model: Scorer, chunks: Iterable[Chunk], path: Path, *, overwrite: bool) -> None:
    """The file has all tokens first, so they are held: 4 bytes each."""
    held = [np.array(chunk, np.int32) for chunk in chunks]
    shape = logit_files.Shape(len(held[0]), model.vocab_size, len(held))
    with new_file(path, shape.offset(shape.chunks), replace=overwrite) as stream:
        stream.write(logit_files.stored_header(shape, held))
        measure(
            model, (x.tolist() for x in held), lambda x: stream.write(logit_files.stored_row(x))
        )


def compare(model: Scorer, base: Iterable[tuple[Chunk, Iterable[Array]]]) -> None:
    """`base` gives each chunk with the base model's predictions for it."""
    comparison = Comparison()
    for number, (chunk, rows) in enumerate(base, 1):
        for each in zip(scored(chunk), model(chunk), rows, strict=True):
            comparison.add(*each)
        print(*[COLUMNS] * (number == 1), comparison.row(number), sep="\n", flush=True)
    print("", *comparison.summary(), sep="\n")
