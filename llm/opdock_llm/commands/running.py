"""`opdock run`."""

import functools
import io
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from opdock import InputError
from opdock_llm.commands.groups import note, with_groups
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.moot import MootFlags
from opdock_llm.commands.reply_flags import SamplingFlags, TemplateFlags
from opdock_llm.commands.text_input import argument_text, input_lines, piped_text
from opdock_llm.commands.unsupported import MODEL_RULES, check_variables

Generate = Callable[..., Iterable[str]]

_CHARACTERS_PER_TOKEN = 32
"""Input with more, for each token of the context, is refused without being read to its end."""


@with_groups
def run(
    flags: ModelFlags,
    sampling: SamplingFlags,
    template: TemplateFlags,
    _moot: MootFlags,
    prompt: Annotated[
        str | None,
        Option(
            "--prompt",
            "-p",
            metavar="TEXT",
            callback=argument_text,
            help="Answer this, after any text that is piped in, and exit. Without it, chat.",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None,
        Option(
            "--max-tokens",
            "-n",
            envvar="LLAMA_ARG_N_PREDICT",
            metavar="N",
            min=-1,
            help="The most tokens in a reply. -1 is no limit.",
        ),
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    images: Annotated[
        list[str] | None,
        Option("--image", metavar="FILE", help="An image before the first prompt. Repeatable."),
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes sampling repeatable.")] = None,
) -> None:
    """Generate text to standard output. It takes llama-server's usual flags."""
    from opdock_llm.model import Model

    check_variables(run, MODEL_RULES)
    given, choice = sampling.read(seed), template.read()
    _write_utf8_unless_on_a_terminal()
    with (flags if images else flags.for_text()).plan() as planned, ExitStack() as stack:
        if not raw:
            choice.apply(planned.prompter)
        shown = planned.prompter.viewer.read(images or [])
        settings = asdict(planned.sampling_defaults.under(**given))
        limit = _CHARACTERS_PER_TOKEN * planned.plan.model.budget.longest
        files = [template.chat_template_file, *map(Path, images or [])]
        if prompt is not None and Path("/dev/stdin") not in files:
            prompt = _joined(piped_text(limit), prompt)
        model = stack.enter_context(Model(planned))
        generate: Generate = functools.partial(
            model.generate, max_tokens=None if max_tokens == -1 else max_tokens, raw=raw, **settings
        )
        if prompt is not None:
            _show(generate(prompt, images=shown))
        else:
            _chat(generate, input_lines(limit), shown, remember=not raw and model.has_chat_template)
        if planned.plan.draft_rows:
            note(
                f"{model.engine.drafted:,} tokens were drafted, and {model.engine.accepted:,} kept"
            )


def _write_utf8_unless_on_a_terminal() -> None:
    """A narrow locale, such as that of a pipe on Windows, would turn much of a reply into "?"."""
    chosen = "PYTHONIOENCODING" in os.environ
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty() and not chosen:
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")


def _joined(piped: str, prompt: str) -> str:
    if not piped.strip():
        return prompt
    return piped.rstrip("\n") + "\n\n" + prompt if prompt else piped


def _chat(
    generate: Generate, lines: Iterable[str], images: Sequence[object], *, remember: bool
) -> None:
    """Answer each line. With no template to hold a history, each is continued on its own."""
    history: list[dict[str, object]] = []
    for line in lines:
        parts = [{"type": "image", "image": image} for image in images if not history]
        content = [*parts, {"type": "text", "text": line}] if parts else line
        turn: list[dict[str, object]] = [*history, {"role": "user", "content": content}]
        try:
            reply = _show(generate(turn) if remember else generate(line, images=images))
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print(f"opdock: {error}", file=sys.stderr)
        else:
            history = [*turn, {"role": "assistant", "content": reply}]


def _show(pieces: Iterable[str]) -> str:
    shown = []
    for piece in pieces:
        print(piece, end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)
