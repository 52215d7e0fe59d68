"""Running a template: in transformers' dialect of Jinja, within limits of time and size."""

import itertools
import json
import threading
import time
from collections.abc import Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from opdock import InputError

MAX_SECONDS = 10
"""Of the processor's time, so a busy machine fails no template."""
MAX_LENGTH = 64 << 20

abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)
"""Whoever sets this event no longer wants what is being rendered in that context."""

_TICKS_PER_LOOK, _ticks = 64, itertools.count()
_MAX_BITS = 1 << 16
_deadline: ContextVar[float] = ContextVar("deadline")


def render(source: str, variables: Mapping[str, Any]) -> str:
    template, pieces, length = compiled(source), [], 0
    _deadline.set(time.thread_time() + MAX_SECONDS)
    try:
        for piece in template.generate(variables):
            pieces.append(piece)
            _check_length(length := length + len(piece))
    except InputError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(f"the chat template failed on these messages: {error}") from error
    return "".join(pieces)


@lru_cache(maxsize=16)
def compiled(source: str) -> Template:
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.now().strftime(form)
    sandbox.filters["_tick"] = pass_context(lambda *_: _tick())
    del sandbox.globals["lipsum"]  # One call of it can run for ever.
    try:
        tree = sandbox.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            tick = nodes.ExprStmt(nodes.Filter(nodes.Const(0), "_tick", [], [], None, None))
            loop.body.insert(0, tick.set_lineno(loop.lineno).set_environment(sandbox))
        return sandbox.from_string(tree)
    except TemplateSyntaxError as error:
        cause = f"the chat template has a syntax error in line {error.lineno}: {error.message}"
        raise InputError(cause) from None
    except (RecursionError, SyntaxError):
        raise InputError("the chat template is nested too deeply") from None


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        _tick()
        return super().call(context, callee, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_BITS:
                raise OverflowError("a number is too large")
        elif isinstance(left, Sized) and isinstance(right, int):
            _check_length(len(left) * right)
        elif isinstance(left, int) and isinstance(right, Sized):
            _check_length(left * len(right))
        return super().call_binop(context, operator, left, right)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only passes it on."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance variable.

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _tick() -> None:
    """For each call, and each pass of a loop."""
    if next(_ticks) % _TICKS_PER_LOOK:
        return
    if time.thread_time() > _deadline.get():
        raise InputError(f"the chat template ran for more than {MAX_SECONDS} s")
    if (event := abandoned.get()) and event.is_set():
        raise InputError("nobody is waiting for this prompt")


def _check_length(length: int) -> None:
    if length > MAX_LENGTH:
        raise InputError(f"the chat template wrote more than {MAX_LENGTH:,} characters")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would sort the keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")
