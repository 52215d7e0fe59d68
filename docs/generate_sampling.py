"""Print sampling.md from `Sampling`: `python docs/generate_sampling.py > docs/sampling.md`."""

from dataclasses import fields

from opdock_llm.commands.flags import PREFIX, field_docs
from opdock_llm.commands.reply_flags import SamplingFlags
from opdock_llm.engine.sampling import MAX_BREAKER, MAX_BREAKERS, SETTINGS, Sampling
from opdock_llm.server import unsupported

PAGE = """\
# Sampling

Generated from the declarations by `python docs/generate_sampling.py > docs/sampling.md`.

Each setting is a field of a [request](server.md#requests) and a keyword of `Model.generate`.
[The model's own files](models.md#sampling-defaults) may replace its default. As in llama.cpp, the
bias, the penalties and DRY apply first. Then come top-n-sigma, top-k, typical, top-p, min-p and
XTC, and last the temperature. Typical and XTC can remove the likeliest token, so they also change a
reply at temperature 0.

| Setting | Meaning | Values | Default |
|---|---|---|---|
{settings}

`dry_sequence_breakers` is a list of up to {MAX_BREAKERS} texts of up to {MAX_BREAKER} characters.
No repeat reaches back past one, and a token that holds one has no penalty. By default they are a
line end, `:`, `"` and `*`. Give the flag once for each. There `\\n` is a line end, and `none` is
no breaker.

## Flags and keys

`run` and `serve` take these flags, and [their variables](flags.md#environment-variables), which
start with `LLAMA_ARG_`.

| Flag | Variable | In a GGUF's `general.sampling` | In `generation_config.json` |
|---|---|---|---|
{flags}
| `--dry-sequence-breaker` | | | |

## Other samplers

A request gets a 400 if it turns on one of these samplers of llama-server's:

{refused}
"""


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def code(*names: str) -> str:
    return ", ".join(f"`{name}`" for name in names)


def page() -> str:
    docs, settings, flags = field_docs(Sampling), [], []
    declared = {each.name: each.metadata["flag"] for each in fields(SamplingFlags)}
    for name, setting in SETTINGS.items():
        default, flag = getattr(Sampling, name), declared[name]
        settings.append(row(code(name), docs[name], setting.bounds.capitalize(), f"{default:g}"))
        variable = flag.variables[0].removeprefix(PREFIX)
        keys = code(setting.gguf_key or name), code(setting.config_key or name)
        flags.append(row(code(*flag.usage.split()[:-1]), code(variable), *keys))
    refused = code(*(name for name in unsupported.SAMPLERS if name not in SETTINGS))
    tables = {"settings": "\n".join(settings), "flags": "\n".join(flags), "refused": refused}
    return PAGE.format(**tables, MAX_BREAKERS=MAX_BREAKERS, MAX_BREAKER=MAX_BREAKER)


if __name__ == "__main__":
    print(page(), end="")
