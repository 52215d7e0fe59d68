"""`opdock run`."""

import functools
import io
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from opdock import InputError
from opdock_llm.commands.flags import flag, note, with_flags
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.reply_flags import LengthFlags, SamplingFlags, TemplateFlags
from opdock_llm.commands.text_input import argument_text, input_lines, piped_text, read_prompt
from opdock_llm.commands.unsupported import MODEL_RULES, check_variables

Generate = Callable[..., Iterable[str]]
Message = dict[str, object]

_CHARACTERS_PER_TOKEN = 32
"""Input with more, for each token of the context, is refused without being read to its end."""


class RunFlags(LengthFlags):
    prompt: str | None = flag("--prompt -p TEXT", callback=argument_text)
    """Answer this, after any text that is piped in, and exit. Without it, chat."""
    file: Path | None = flag("--file -f FILE")
    """A file with the prompt. Any -p follows it."""
    system_prompt: str | None = flag("--system-prompt -sys TEXT", callback=argument_text)
    """The system message."""
    system_file: Path | None = flag("--system-prompt-file -sysf FILE")
    """A file with the system message."""
    raw: bool = flag("--raw", False)
    """Continue the text, with no chat template."""
    images: list[str] | None = flag("--image FILE")
    """An image before the first prompt. Repeatable."""

    def read_prompt(self) -> str | None:
        if self.file is None:
            return self.prompt
        return _joined(read_prompt(self.file), self.prompt or "")

    def read_history(self) -> list[Message]:
        """What comes before the first turn."""
        if self.system_file and self.system_prompt is not None:
            raise InputError("-sys and -sysf both give a system prompt; give one")
        text = read_prompt(self.system_file) if self.system_file else self.system_prompt
        if text and self.raw:
            raise InputError("a system prompt needs the chat template, which --raw skips")
        return [{"role": "system", "content": text}] if text else []


@with_flags
def run(flags: ModelFlags, sampling: SamplingFlags, template: TemplateFlags, own: RunFlags) -> None:
    """Generate text to standard output. It takes llama-server's usual flags."""
    from opdock_llm.model import Model
    from opdock_llm.modeling.architecture import check_generates

    check_variables(run, MODEL_RULES, model_is_typed=flags.model_is_typed)
    sampling.read()
    choice, prompt = template.read(), own.read_prompt()
    history = own.read_history()
    if not own.images and flags.mmproj is None:
        flags = replace(flags, use_mmproj=False)  # No image will come, so a folder's tower is left.
    _write_utf8_unless_on_a_terminal()
    with flags.plan() as planned:
        check_generates(planned.parts.architecture)
        if not own.raw:
            choice.apply(planned.prompter)
        templated = not own.raw and planned.prompter.template is not None
        if history and not templated:
            raise InputError("a system prompt needs a chat template; give --chat-template-file")
        images = planned.prompter.viewer.read(own.images or [])
        settings = asdict(sampling.over(planned.sampling_defaults))
        if sampling.ignore_eos and not choice.shaping.grammar:
            size, ends = planned.parts.architecture.vocab_size, planned.prompter.vocabulary.end_ids
            settings["logit_bias"] = {id: -math.inf for id in ends if id < size}
        limit = _CHARACTERS_PER_TOKEN * planned.plan.model.budget.longest
        files = [
            template.chat_template_file,
            template.grammar_file,
            own.file,
            own.system_file,
            *map(Path, own.images or []),
        ]
        if prompt is not None and Path("/dev/stdin") not in files:
            prompt = _joined(piped_text(limit), prompt)
        with Model(planned) as model:
            settings |= {"max_tokens": own.limit, "raw": own.raw}
            settings |= choice.shaping.keywords
            generate: Generate = functools.partial(model.generate, **settings)
            if prompt is not None:
                chat = [*history, {"role": "user", "content": prompt}]
                _show(generate(chat if templated else prompt, images=images))
            else:
                _chat(generate, input_lines(limit), images, history if templated else None)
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
    generate: Generate,
    lines: Iterable[str],
    images: Sequence[object],
    history: list[Message] | None,
) -> None:
    """Answer each line. With no template to hold a history, each is continued on its own."""
    for line in lines:
        parts = [{"type": "image", "image": image} for image in images]
        content = [*parts, {"type": "text", "text": line}] if parts else line
        turn: list[Message] = [*(history or ()), {"role": "user", "content": content}]
        try:
            reply = _show(generate(line, images=images) if history is None else generate(turn))
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print(f"opdock: {error}", file=sys.stderr)
        else:
            if history is not None:
                history, images = [*turn, {"role": "assistant", "content": reply}], ()


def _show(pieces: Iterable[str]) -> str:
    shown = []
    for piece in pieces:
        print(piece, end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)
