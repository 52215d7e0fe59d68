"""`opdock run`."""

import functools
import io
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from opdock import InputError
from opdock_llm.commands.flags import flag, note, with_flags
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.reply_flags import LengthFlags, SamplingFlags, TemplateFlags
from opdock_llm.commands.text_input import argument_text, input_lines, piped_text
from opdock_llm.commands.unsupported import MODEL_RULES, check_variables

Generate = Callable[..., Iterable[str]]

_CHARACTERS_PER_TOKEN = 32
"""Input with more, for each token of the context, is refused without being read to its end."""


class RunFlags(LengthFlags):
    prompt: str | None = flag("--prompt -p TEXT", callback=argument_text)
    """Answer this, after any text that is piped in, and exit. Without it, chat."""
    raw: bool = flag("--raw", False)
    """Continue the text, with no chat template."""
    images: list[str] | None = flag("--image FILE")
    """An image before the first prompt. Repeatable."""
    seed: int | None = flag("--seed N")
    """Makes sampling repeatable."""


@with_flags
def run(flags: ModelFlags, sampling: SamplingFlags, template: TemplateFlags, own: RunFlags) -> None:
    """Generate text to standard output. It takes llama-server's usual flags."""
    from opdock_llm.model import Model

    check_variables(run, MODEL_RULES, model_is_typed=flags.model_is_typed)
    settings, choice, prompt = sampling.read(own.seed), template.read(), own.prompt
    if not own.images and flags.mmproj is None:
        flags = replace(flags, use_mmproj=False)  # No image will come, so a folder's tower is left.
    _write_utf8_unless_on_a_terminal()
    with flags.plan() as planned:
        if not own.raw:
            choice.apply(planned.prompter)
        images = planned.prompter.viewer.read(own.images or [])
        planned.sampling_defaults.under(settings)  # A damaged value should not wait for weights.
        limit = _CHARACTERS_PER_TOKEN * planned.plan.model.budget.longest
        files = [template.chat_template_file, *map(Path, own.images or [])]
        if prompt is not None and Path("/dev/stdin") not in files:
            prompt = _joined(piped_text(limit), prompt)
        with Model(planned) as model:
            most = None if own.max_tokens == -1 else own.max_tokens
            settings |= {"max_tokens": most, "raw": own.raw}
            generate: Generate = functools.partial(model.generate, **settings)
            if prompt is not None:
                _show(generate(prompt, images=images))
            else:
                remember = not own.raw and model.has_chat_template
                _chat(generate, input_lines(limit), images, remember=remember)
            if planned.plan.draft_rows:
                engine = model.engine
                note(f"{engine.drafted:,} tokens were drafted, and {engine.accepted:,} kept")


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
