"""A Hugging Face folder as the GGUF file that stands for it, with its weights yet to be read."""

import warnings
from typing import Any

import gguf

from opdock import InputError
from opdock_llm.architectures import qwen35_mtp
from opdock_llm.architectures.qwen35 import Qwen35
from opdock_llm.chat.template import template_sources
from opdock_llm.engine.sampling import SETTINGS, Sampling
from opdock_llm.files import Folder, GgufFile
from opdock_llm.model.sampling_defaults import SamplingDefaults
from opdock_llm.modeling.architecture import Architecture, architecture_of, family_of
from opdock_llm.modeling.export import Export, RecordingFile
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.pooling import POOLINGS
from opdock_llm.modeling.pooling_files import read_pooling
from opdock_llm.quantizing.differences import first_difference
from opdock_llm.tokenizer.to_gguf import tokenizer_keys

_TOWERS = {"vision_config": "vision tower", "audio_config": "audio tower"}


def check_convertible(settings: GgufFile | Folder) -> None:
    """Refuse a folder of an unknown family, which its settings tell without its weights."""
    if isinstance(settings, Folder):
        file = ModelFile(settings)
        if file.is_assistant:
            file.fail(f"opdock cannot write a drafter, such as this {file.kind}, as a GGUF file")
        family_of(file)


def gguf_of(folder: Folder) -> GgufFile:
    check_convertible(folder)
    family = family_of(ModelFile(folder))
    export = Export(family.names[0])
    file = RecordingFile(folder, dialect=family.dialect, export=export)
    model = family(file)
    _add_pooling(file, model, export)
    file.refuse_unused()
    has_head = any(name.startswith(("mtp.", "model.mtp.")) for name in folder.weights)
    if has_head := has_head and isinstance(model, Qwen35):
        qwen35_mtp.head_of(file, model)
    model.export(file, export)
    if export.architecture not in gguf.MODEL_ARCH_NAMES.values():
        file.fail(f"opdock cannot write a {file.architecture} as a GGUF file")
    if has_head:
        export.keys |= {"block_count": model.layer_count + 1, "nextn_predict_layers": 1}

    metadata: dict[str, Any] = {"general.architecture": export.architecture}
    keys = export.keys | {"vocab_size": model.vocab_size}
    metadata |= {f"{export.architecture}.{key}": value for key, value in keys.items()}
    stored = architecture_of(ModelFile(GgufFile(folder.path, metadata, export.tensors)))
    if difference := first_difference(model, stored):
        file.fail(f"a GGUF file of {export.architecture} cannot state its settings: {difference}")
    for tower in (name for key, name in _TOWERS.items() if folder.config.get(key)):
        warnings.warn(f"the {tower} is left out; --mmproj takes the folder itself", stacklevel=2)
    metadata |= _sampling(folder) | _text(folder, export.architecture, model.vocab_size)
    if types := export.tensors.get("token_types.weight"):
        metadata["tokenizer.ggml.token_type_count"] = types.shape[0]
    return GgufFile(folder.path, metadata, export.tensors)


def _add_pooling(file: ModelFile, model: Architecture, export: Export) -> None:
    """Reading the pooling also records the tensors of a reranker's head."""
    if not (pooling := read_pooling(file, model)).stated:
        return
    has_other_mode = len(pooling.modes) > 1 or pooling.modes[0] not in POOLINGS
    if pooling.stages or pooling.scores_by_head or has_other_mode:
        file.fail("a GGUF file cannot hold the modules of its modules.json")
    if pooling.prefix or pooling.dimensions or pooling.lower_case:
        cause = "a GGUF file has no default prompt, truncate_dim or do_lower_case"
        warnings.warn(f"{cause}, so those of this folder are left out", stacklevel=2)
    export.keys["pooling_type"] = POOLINGS.index(pooling.modes[0])


def _sampling(folder: Folder) -> dict[str, Any]:
    own, usual = SamplingDefaults(folder).under(), Sampling()
    values = {name: getattr(own, name) for name in SETTINGS}
    return {
        f"general.sampling.{SETTINGS[name].gguf_key or name}": value
        for name, value in values.items()
        if value != getattr(usual, name)
    }


def _text(folder: Folder, architecture: str, size: int) -> dict[str, Any]:
    """The keys of the tokenizer and of the chat templates, and the model's name."""
    path = folder.path.resolve()
    # A folder in the hub's cache is `models--OWNER--NAME/snapshots/COMMIT`.
    name = (
        path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
    )
    name = name.encode(errors="replace").decode()
    if not any((path / file).exists() for file in ("tokenizer.json", "vocab.txt")):
        if any((path / file).exists() for file in ("tokenizer.model", "vocab.json", "tekken.json")):
            raise InputError(f"{folder.path}: there is no tokenizer.json to convert")
        warnings.warn(f"{folder.path} has no tokenizer, so neither has the file", stacklevel=2)
        return {"general.name": name, "tokenizer.ggml.model": "none"}
    keys = tokenizer_keys(folder, architecture, name, size)
    default, for_tools = template_sources(folder)
    if default:
        keys["tokenizer.chat_template"] = default
    if default and for_tools:
        keys["tokenizer.chat_templates"] = ["tool_use"]
        keys["tokenizer.chat_template.tool_use"] = for_tools
    return keys
