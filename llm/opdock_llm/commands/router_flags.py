"""The flags that make `opdock serve` a router."""

from opdock_llm.commands.flags import FlagGroup, flag, switch


class RouterFlags(FlagGroup, title="Router mode (many models, and no MODEL)"):
    models_dir: str | None = flag("--models-dir DIR", env="MODELS_DIR")
    """Serve each model in this folder."""
    models_preset: str | None = flag("--models-preset FILE", env="MODELS_PRESET")
    """An INI file, with a section of flags for each model."""
    models_max: int = flag("--models-max N", 4, env="MODELS_MAX", min=0)
    """The most models that are loaded at once. 0 is no limit."""
    models_autoload: bool = switch(
        "--models-autoload/--no-models-autoload", True, env="MODELS_AUTOLOAD"
    )
    """Load a model when a request names it."""
    sleep_idle_seconds: int = flag("--sleep-idle-seconds N", -1, min=-1, max=1 << 31)
    """Unload a model that has been idle so long, until its next request. -1 is never."""
