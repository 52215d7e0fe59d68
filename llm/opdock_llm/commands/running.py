"""`opdock run`."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Annotated

from typer import Option

from opdock import InputError
from opdock_llm.commands.groups import note, with_groups
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.commands.moot import MootFlags
from opdock_llm.commands.reply_flags import SamplingFlags, TemplateFlags

Generate = Callable[..., Iterable[str]]


@with_groups
def run(
    flags: ModelFlags,
    sampling: SamplingFlags,
    template: TemplateFlags,
    _moot: MootFlags,
    prompt: Annotated[
        str | None,
        Option("--prompt", "-p", metavar="TEXT", help="Answer this and exit. Without it, chat."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        Option("--max-tokens", "-n", metavar="N", min=0, help="The most tokens in a reply."),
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

    settings, choice = asdict(sampling.sampling(seed)), template.read()
    with (flags if images else flags.for_text()).open() as parts:
        model = Model(parts)
        if not raw:
            choice.apply(model._prompter)
        shown = model._prompter.viewer.read(images or [])
        parts.load()
        generate: Generate = functools.partial(
            model.generate, max_tokens=max_tokens, raw=raw, **settings
        )
        if prompt is not None:
            _show(generate(prompt, images=shown))
        else:
            _chat(generate, shown, remember=not raw and model.has_chat_template)
        if parts.speculator:
            note(
                f"{model.engine.drafted:,} tokens were drafted, and {model.engine.accepted:,} kept"
            )


def _chat(generate: Generate, images: Sequence[object], *, remember: bool) -> None:
    """Answer each line. With no template to hold a history, each is continued on its own."""
    history: list[dict[str, object]] = []
    for line in _lines():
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


def _lines() -> Iterator[str]:
    if sys.stdin is None:
        raise InputError("standard input is closed; give the prompt with -p")
    if interactive := sys.stdin.isatty():
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        print("> " * interactive, end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline()):
            return
        text = line.decode(sys.stdin.encoding, "replace").lstrip("\N{BYTE ORDER MARK}")
        if text.strip():
            yield text.rstrip("\r\n")


def _show(pieces: Iterable[str]) -> str:
    shown = []
    for piece in pieces:
        print(piece, end="", flush=True)
        shown.append(piece)
    print(flush=True)
    return "".join(shown)
