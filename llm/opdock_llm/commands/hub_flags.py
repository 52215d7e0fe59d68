"""llama-server's flags for models on the Hugging Face hub."""

from opdock import InputError
from opdock_llm.commands.flags import FlagGroup, flag, switch, yields_to

SCHEME = "hf://"


class HubFlags(FlagGroup, title="The hub"):
    hf_repo: str | None = flag(
        "--hf-repo -hf -hfr USER/REPO[:QUANT]",
        env="HF_REPO",
        callback=yields_to("model", "model_flag"),
    )
    """The GGUF of that type, with its projector. By default, Q4_K_M."""
    hf_file: str | None = flag("--hf-file -hff FILE", env="HF_FILE")
    """A file of the -hf repository, in place of its QUANT."""
    hf_token: str | None = flag("--hf-token -hft TOKEN")
    """For a private or gated model. By default, HF_TOKEN or the one of `hf auth login`."""
    offline: bool = switch("--offline", False, env="OFFLINE")
    """Use only what has been downloaded already."""

    def reach_hub(self) -> None:
        """Have all that this process takes from the hub follow these flags."""
        from opdock_llm.files.repository import access

        access.token, access.offline = self.hf_token or None, self.offline


def hub_name(option: str, repo: str, file: str | None = None) -> str:
    """The name by which `locate` finds what llama.cpp would, whatever local folders there are."""
    from opdock_llm.files.hub import is_hub_name

    bare = repo.partition(":")[0]
    if bare.count("/") != 1 or not is_hub_name(SCHEME + repo):
        raise InputError(f"{option} takes USER/REPO or USER/REPO:QUANT, not {repo!r:.80}")
    if file and not file.endswith(".gguf"):
        raise InputError(f"the file of {option} must be a GGUF file, not {file!r:.80}")
    return f"{SCHEME}{bare}/{file}" if file else SCHEME + repo
