"""The real batches on which `opdock conform --model` and `opdock diff` run a model."""

import itertools
from collections.abc import Iterator

import numpy as np

from opdock import InputError
from opdock_conformance.real_models.runtime import OpenModel
from opdock_llm.engine.building import scheduler_for
from opdock_llm.engine.inputs import Feed
from opdock_llm.engine.model_runner import ModelRunner
from opdock_llm.model import PlannedModel
from opdock_llm.planning.memory_plan import TextPlan
from opdock_llm.planning.workloads import workloads
from opdock_llm.tokenizer import Tokenizer, read_vocabulary

_TEXT = (
    "In 1687 Newton published three laws of motion. The second, F = ma, says that a body's "
    "acceleration is proportional to the force on it. So a 2.5 kg mass pushed with 10 N gains"
)
_RANDOM_TOKENS = 40
_SHORT_PROMPT = 20
_DECODES = 3

Batch = tuple[str, list[int]]
"""What messages call it, and the number of tokens that each sequence gets."""


def prompt_tokens(planned: PlannedModel, prompt: str | None = None) -> list[int]:
    """Those of `prompt`, or else of three sentences, or with no tokenizer, random ones."""
    architecture = planned.parts.architecture
    size, context = architecture.vocab_size, architecture.context_length
    try:
        tokenizer = Tokenizer(read_vocabulary(planned.parts.file))
        tokens = tokenizer.encode(_TEXT if prompt is None else prompt)
    except InputError:
        if prompt is not None:
            raise
        tokens = np.random.default_rng(0).integers(size, size=_RANDOM_TOKENS).tolist()
    if not tokens:
        raise InputError("the prompt is empty")
    if prompt is not None and len(tokens) > context:
        raise InputError(f"{len(tokens)} tokens exceed the model's context of {context}")
    return tokens[:context]


def offer(planned: PlannedModel) -> OpenModel:
    """The model as the suite takes it. A draft model runs the same batches after it."""
    plan = planned.plan
    models = {"": plan.model, " of the draft model": plan.draft_model}
    scripts = [(whose, each, _batches(each)) for whose, each in models.items() if each]

    def run() -> Iterator[None]:
        tokens = itertools.cycle(prompt_tokens(planned))
        with scheduler_for(plan) as scheduler:
            for _, each, batches in scripts:
                runner = ModelRunner(each, scheduler)
                runner.load()
                sequences = [runner.cache.begin(), runner.cache.begin()]
                for _, counts in batches:
                    fed = zip(sequences, counts, strict=False)
                    runner.step([Feed(x, [*itertools.islice(tokens, n)]) for x, n in fed])
                    yield

    names = [name + whose for whose, _, batches in scripts for name, _ in batches]
    return OpenModel([*workloads(planned.parts, plan)], names, run)


def _batches(plan: TextPlan) -> list[Batch]:
    """One of each kind that a server runs, as far as the context and the chunk have room."""
    longest, page = plan.budget.longest, plan.graphs.cache.page_size
    short = min(_SHORT_PROMPT, plan.chunk - 1, page)
    # The second sequence takes a page, and the first may leave most of one unused.
    several = plan.parallel > 1 and short > 1 and longest > 4 * page
    first = max(1, min(plan.chunk, longest - _DECODES - 3 * page * several))
    batches = [(f"a prefill of {first} tokens", [first])]
    if several:
        batches += ("a prompt beside a decode", [1, short]), ("a decode of two sequences", [1, 1])
    return batches + [("a decode", [1])] * (first < longest)
