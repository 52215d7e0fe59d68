"""Router mode's list of models, from `--models-dir`, `--models-preset` and the command line."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path

from typer import Context

from opdock import InputError
from opdock_llm.commands.flags import comma_list
from opdock_llm.commands.hub_flags import SCHEME
from opdock_llm.commands.key_flags import KeyFlags
from opdock_llm.commands.preset_keys import (
    BEHIND_ROUTER,
    PresetKeys,
    Setting,
    Settings,
    arguments_of,
    is_on,
)
from opdock_llm.commands.router_flags import RouterFlags
from opdock_llm.commands.text_input import read_file
from opdock_llm.commands.tls_flags import TlsFlags
from opdock_llm.files.hub import is_hub_name
from opdock_llm.server.errors import log
from opdock_llm.server.router import Catalog, Entry, models_dir, preset_file
from opdock_llm.server.router.catalog import STOP_SECONDS
from opdock_llm.server.router.preset_file import SHARED, UNNAMED, Pair

_KEYS, _TLS, _ROUTING = ({x.name for x in fields(y)} for y in (KeyFlags, TlsFlags, RouterFlags))
_ROUTERS_OWN = _KEYS | _TLS | (_ROUTING - {"sleep_idle_seconds"}) | {"host", "port", "chat_page"}
"""No model is given these flags, or their variables."""
_OF_ONE_MODEL = {"model_flag", "hf_repo", "hf_file", "mmproj", "alias"}
"""Only a preset can give these."""
_FILES = "model_flag", "mmproj", "draft_model"
_RIVALS = (
    {"chat_template", "chat_template_file"},
    {"grammar", "grammar_file"},
    {"rope_scale", "rope_freq_scale"},
    {"samplers", "sampler_letters"},
    {"draft_model", "draft_repo"},
)
"""Flags that set one thing, so that each replaces the other where that has less precedence."""
_TAG = re.compile(r"(.*:)(?:[^:]*[-.])?(\w+)")
_UNSET = Setting("")
_MAX_STOP_SECONDS = 86_400


class CatalogReader:
    """`check` takes the flags of one model, and refuses bad ones."""

    def __init__(
        self,
        flags: RouterFlags,
        invocation: Context,
        check: Callable[..., None],
        *,
        has_keys: bool,
        has_tls: bool,
    ) -> None:
        self._flags, self._keys = flags, PresetKeys(invocation, check)
        self._lacking = (set() if has_keys else _KEYS) | (set() if has_tls else _TLS)
        self._typed = {k: x for k, x in self._keys.typed() if k not in _ROUTERS_OWN}
        for name in _OF_ONE_MODEL & self._typed.keys():
            where = self._typed.pop(name).where
            log.warning("note: %s: no effect in router mode, but a preset can set it", where)

    def read(self) -> Catalog:
        folder, file = self._flags.models_dir, self._flags.models_preset
        found = models_dir.scan(Path(folder).expanduser()) if folder else {}
        pairs = preset_file.parse(read_file(Path(file).expanduser()), file) if file else {}
        sections = {name: self._settings(each) for name, each in pairs.items()}
        shared, entries = sections.pop(SHARED, {}), []
        for name in {**found, **sections}:
            files = zip(_FILES, found.get(name, ()), strict=False)
            own = {key: self._keys.setting(key, x, "--models-dir") for key, x in files if x}
            settings = _layered(shared, own, sections.get(name, {}), self._typed)
            entries.append(self._entry(name, settings, in_preset=name in sections))
        return Catalog(_with_short_tags(entries))

    def _settings(self, pairs: Sequence[Pair]) -> Settings:
        settings: Settings = {}
        for name, setting in map(self._keys.read, pairs):
            where = f"{setting.where}: only the router's command line or variables can set this"
            if name in self._lacking:  # To go on would leave the server open.
                raise InputError(where)
            if name in _ROUTERS_OWN:
                log.warning("note: %s, so it has no effect", where)
            elif name in BEHIND_ROUTER:
                log.warning("note: %s: no effect, as clients reach only the router", setting.where)
            else:
                self._keys.check_alone(setting)
                settings[name] = self._keys.added(name, settings.get(name), setting)
        if settings.get("hf_repo", _UNSET).value:  # It replaces any file from --models-dir.
            settings.setdefault("model_flag", _UNSET)
        return settings

    def _entry(self, name: str, settings: Settings, *, in_preset: bool) -> Entry:
        model = settings.get("model_flag", _UNSET).value
        if not (model or settings.get("hf_repo", _UNSET).value):
            settings["hf_repo"] = self._repository(name)
        aliases, tags = (_names(settings.pop(key, _UNSET)) for key in ("alias", "tags"))
        token = settings.pop("hf_token", _UNSET).value  # Arguments show in `ps` and in /models.
        idle = int(settings.pop("sleep_idle_seconds", _UNSET).value or -1)
        self._keys.check_together(settings)
        for where, path, _ in (settings[key] for key in _FILES if key in settings):
            # A disk that is not mounted must not keep the other models from being served.
            if path and not (os.path.lexists(os.path.expanduser(path)) or is_hub_name(path)):  # noqa: PTH111
                log.warning("warning: %s: there is no %s, so %s cannot load", where, path, name)
        replaced = _ROUTERS_OWN | _OF_ONE_MODEL | settings.keys()
        unset = {variable for key in replaced for variable in self._keys.variables.get(key, ())}
        environment = {key: value for key, value in os.environ.items() if key not in unset}
        has_tower, generates = models_dir.traits_of(Path(model)) if model else models_dir.Traits()
        return Entry(
            name=name,
            arguments=arguments_of(settings),
            environment=environment | ({"HF_TOKEN": token} if token else {}),
            source="preset" if in_preset else "models_dir",
            aliases=aliases,
            tags=tags,
            sees_images=bool(has_tower or settings.get("mmproj", _UNSET).value)
            and _switch(settings, "use_mmproj", default=True),
            generates=generates,
            embeds=_switch(settings, "embeddings", default=False) or not generates,
            load_on_startup=_switch(settings, "load-on-startup", default=False),
            stop_seconds=_stop_seconds(settings.get("stop-timeout", _UNSET)),
            idle_seconds=idle if idle > 0 else None,
        )

    def _repository(self, section: str) -> Setting:
        """llama-server's name for a model of its cache is that of its repository."""
        where = f"{self._flags.models_preset}: [{section}]"
        if not is_hub_name(SCHEME + section):
            cause = "has no `model` key, and --models-dir has no model of that name"
            hint = f"; keys for every model go under [{SHARED}]" * (section == UNNAMED)
            raise InputError(f"{where} {cause}{hint}")
        return self._keys.setting("hf_repo", section, where)


def _layered(*layers: Settings) -> Settings:
    """Each layer overrides those before it."""
    settings: Settings = {}
    for layer in layers:
        for rivals in _RIVALS:
            if any(layer.get(name, _UNSET).value for name in rivals):
                settings = {name: x for name, x in settings.items() if name not in rivals}
        settings |= layer
    return settings


def _with_short_tags(entries: list[Entry]) -> list[Entry]:
    """llama-server lists `[o/n:UD-q4_k_xl]` as `o/n:Q4_K_XL`, so its clients ask for that name."""
    taken = {name for entry in entries for name in entry.names}
    for at, entry in enumerate(entries):
        found = _TAG.fullmatch(entry.name)
        if found and (name := found[1] + found[2].upper()) not in taken:
            entries[at] = replace(entry, aliases=[*entry.aliases, name])
            taken.add(name)
    return entries


def _switch(settings: Settings, name: str, *, default: bool) -> bool:
    return is_on(settings[name]) if name in settings else default


def _names(setting: Setting) -> list[str]:
    return comma_list(setting.where, setting.value) if setting.value else []


def _stop_seconds(setting: Setting) -> int:
    value = setting.value or str(STOP_SECONDS)
    if not (value.isdecimal() and float(value) <= _MAX_STOP_SECONDS):
        wanted = f"a whole number of seconds, up to {_MAX_STOP_SECONDS:,}"
        raise InputError(f"{setting.where}: must be {wanted}, not {value!r:.40}")
    return int(float(value))
