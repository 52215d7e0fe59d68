"""The program that runs chat templates for `sandbox`, in transformers' dialect of Jinja.

It answers each line of JSON on its standard input with one on its standard output, until the input
ends. It imports nothing of opdock's, so that it starts quickly.
"""

import faulthandler
import json
import signal
import sys
import time
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

_LONGEST_ERROR = 1000


class _TemplateError(Exception):
    """An error whose message completes a sentence that starts with "the chat template"."""


def main() -> None:
    for line in sys.stdin.buffer:
        (seconds, memory, length), source, variables = json.loads(line)
        start = time.process_time()
        with _time_limit(seconds):
            try:
                with _memory_limit(memory):
                    answer = _answer(source, variables, length)
            except MemoryError:
                answer = {"exceeded": "memory"}
        sys.stdout.buffer.write(
            json.dumps({**answer, "seconds": time.process_time() - start}).encode() + b"\n"
        )
        sys.stdout.buffer.flush()


def _answer(source: str, variables: dict[str, Any] | None, max_length: int) -> dict[str, str]:
    """The template's output, or why there is none. With no `variables` it is only compiled."""
    today = {"datetime": datetime.now().strftime("%b %d %Y")}  # As llama.cpp gives it.
    try:
        template, pieces, length = _compile(source), [], 0
        for piece in () if variables is None else template.generate(today | variables):
            pieces.append(piece)
            if (length := length + len(piece)) > max_length:
                return {"exceeded": "length"}
        return {"text": "".join(pieces)}
    except MemoryError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        cause = error if isinstance(error, _TemplateError) else f"failed on these messages: {error}"
        return {"error": str(cause)[:_LONGEST_ERROR]}


@lru_cache(maxsize=4)
def _compile(source: str) -> Template:
    # A template may change its variables, as each run has a copy of its own.
    environment = SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    try:
        return environment.from_string(source)
    except TemplateSyntaxError as error:
        cause = f"has a syntax error in line {error.lineno}: {error.message}"
        raise _TemplateError(cause) from None
    except (RecursionError, SyntaxError):
        raise _TemplateError("is nested too deeply") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only passes it on."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance variable.

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Jinja's own would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, default=_listed, **options)


def _listed(value: Any) -> list[Any]:
    """Filters such as `map` give generators, which llama.cpp's Jinja treats as lists."""
    if not isinstance(value, Iterator | KeysView | ValuesView | ItemsView):
        raise TypeError(f"JSON has no {type(value).__name__}")
    return list(value)


def _refuse(reason: str) -> NoReturn:
    raise _TemplateError(f"refuses these messages: {reason}")


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Ends this process when the time is up, even in a call to C, and even if its parent died."""
    if sys.platform == "win32":  # Windows has no timer of CPU time, so the clock has to do.
        faulthandler.dump_traceback_later(seconds, exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()
    else:
        # The parent may have ignored or blocked the signal, and a child inherits both.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
        signal.setitimer(signal.ITIMER_PROF, seconds)
        yield
        signal.setitimer(signal.ITIMER_PROF, 0)


@contextmanager
def _memory_limit(size: int) -> Iterator[None]:
    """Makes allocations beyond `size` more bytes fail. Only Linux enforces such a limit."""
    if sys.platform != "linux":
        yield
        return
    import resource

    mapped = int(Path("/proc/self/statm").read_bytes().split()[0]) * resource.getpagesize()
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = mapped + size if soft == resource.RLIM_INFINITY else min(mapped + size, soft)
    resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


if __name__ == "__main__":
    main()
