"""What a model's files say of its pooling: GGUF's keys, or sentence-transformers' modules."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, NoReturn

import numpy as np

from opdock import InputError
from opdock.backend import Array
from opdock_llm.files import Folder, read_folder
from opdock_llm.modeling.architecture import Architecture
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.pooling import (
    ACTIVATIONS,
    EUCLIDEAN,
    NO_NORM,
    POOLINGS,
    Dense,
    Pooling,
    Stage,
    normalized,
)

_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""Older folders have a flag for each mode. Their results are joined in this order."""
_TRANSFORMER_CONFIGS = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "camembert", "xlm-roberta")
]
_TASKS = (None, "feature-extraction", "sequence-classification")


def read_pooling(file: ModelFile, architecture: Architecture) -> Pooling:
    """The model's own pooling. One that states none gets its last token's state, or the mean."""
    classifier = _classifier(file, architecture)
    mode = "rank" if classifier else "last" if architecture.causal else "mean"
    stated = bool(classifier) or not architecture.generates
    usual = Pooling((mode,), architecture.width, stated=stated, classifier=classifier)
    if isinstance(file.file, Folder):
        return _from_modules(file.file, usual)
    if (number := file.require("pooling_type", among=range(len(POOLINGS)))) is not None:
        usual = replace(usual, modes=(POOLINGS[int(number)],), stated=True)
    for name in (name for name in ("dense_2", "dense_3") if f"{name}.weight" in file):
        dense = Dense.named(file, name, usual.size, ACTIVATIONS["identity"])
        usual = replace(usual, size=len(dense.weight), stages=(*usual.stages, dense))
    return usual


def _classifier(file: ModelFile, architecture: Architecture) -> tuple[Stage, ...]:
    """The layers that give one score, or none if the model has no such head."""
    if "cls.output.weight" not in file:
        return ()
    width, stages = architecture.width, list[Stage]()
    if "cls.weight" in file:
        keys = "classifier.activation", "classifier_activation"
        activation = file.require(*keys, among=ACTIVATIONS) or "tanh"
        stages.append(inner := Dense.named(file, "cls", width, ACTIVATIONS[activation]))
        width = len(inner.weight)
    output = Dense.named(file, "cls.output", width, ACTIVATIONS["identity"])
    if architecture.causal and len(output.weight) == 2:
        return *stages, output, _chance_of_the_first
    if len(output.weight) != 1 or not (stages or file.is_gguf):
        return ()  # It labels texts or tokens, and does not rank them.
    if not stages and not architecture.causal:
        warnings.warn(
            f"{file.file.path} lacks cls.weight, the pooler that llama.cpp's converter leaves out "
            "of a BERT classifier, so its scores are not those of the original; use its folder",
            stacklevel=2,
        )
    return *stages, output


def _chance_of_the_first(logits: Array) -> Array:
    """Qwen3's rerankers have a logit for "yes" and one for "no"."""
    return ACTIVATIONS["sigmoid"](np.subtract(logits[:1], logits[1:]))


def _from_modules(folder: Folder, usual: Pooling) -> Pooling:
    if not (modules := _modules(folder)):
        return usual
    (kind, path), *later = modules
    if (kind, path) != ("Transformer", ""):
        first = f"its first module is {kind} in {path or '.'!r}"
        _fail(folder, "modules.json", f"{first}, and only a Transformer in '.' is supported")
    pooling = _with_text_settings(folder, replace(usual, normalize=NO_NORM, stated=True))
    is_pooled, width = False, usual.size
    for kind, path in later:
        config = folder.read_json(name := f"{path}/config.json")
        for key in "module_input_name", "module_output_name":
            if config.get(key) not in (None, "sentence_embedding"):
                _fail(folder, name, f"{key}: {config[key]!r:.40} is not supported")
        if kind == "Pooling" and not is_pooled:
            modes, is_pooled = _modes(folder, name, config), True
            pooling = replace(pooling, modes=modes, size=len(modes) * width)
            if pooling.prefix and not config.get("include_prompt", True):
                _fail(folder, name, "include_prompt: false is not supported with a default prompt")
        elif kind == "Dense" and is_pooled:
            dense = _dense(folder, path, pooling.size)
            pooling = replace(pooling, size=len(dense.weight), stages=(*pooling.stages, dense))
        elif kind == "Normalize" and is_pooled:
            pooling = replace(pooling, stages=(*pooling.stages, normalized))
        else:
            known = "only Transformer, Pooling, and then Dense and Normalize"
            _fail(folder, "modules.json", f"the module {kind} is not supported there, {known}")
    if pooling.stages[-1:] == (normalized,):
        return replace(pooling, stages=pooling.stages[:-1], normalize=EUCLIDEAN)
    return pooling


def _modules(folder: Folder) -> list[tuple[str, str]]:
    """Each module's class and subfolder. Another library's class keeps its whole name."""
    try:
        listed = json.loads(folder.read_text("modules.json") or "[]")
        modules = [(each["type"], each["path"]) for each in listed]
        paths = [PurePosixPath(path) for _, path in modules]
        own = [kind.startswith("sentence_transformers.") for kind, _ in modules]
    except InputError:
        raise
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        _fail(folder, "modules.json", "this must be a JSON list of modules with a type and a path")
    if any(path.is_absolute() or ".." in path.parts or "\0" in str(path) for path in paths):
        _fail(folder, "modules.json", "the path of a module must lie within the folder")
    return [
        (kind.rpartition(".")[2] if is_own else kind, path)
        for (kind, path), is_own in zip(modules, own, strict=True)
    ]


def _with_text_settings(folder: Folder, pooling: Pooling) -> Pooling:
    found = (name for name in _TRANSFORMER_CONFIGS if folder.read_json(name))
    config = folder.read_json(name := next(found, _TRANSFORMER_CONFIGS[0]))
    if (task := config.get("transformer_task")) not in _TASKS:
        _fail(folder, name, f"transformer_task: {task!r:.40} is not supported")
    for key in "processing_kwargs", "config_args", "config_kwargs", "query_expansion":
        if config.get(key):
            _fail(folder, name, f"{key} is not supported")
    length = _count(folder, name, "max_seq_length")
    length = length or _count(folder, "tokenizer_config.json", "model_max_length")

    general = folder.read_json(name := "config_sentence_transformers.json")
    prefix, prompts = "", general.get("prompts")
    if (chosen := general.get("default_prompt_name")) is not None:
        is_listed = isinstance(prompts, dict) and isinstance(chosen, str) and chosen in prompts
        if not is_listed or not isinstance(prefix := general["prompts"][chosen] or "", str):
            _fail(folder, name, f"default_prompt_name: {chosen!r:.40} is not among its prompts")
    return replace(
        pooling,
        max_length=length,
        dimensions=_count(folder, name, "truncate_dim"),
        prefix=prefix,
        lower_case=bool(config.get("do_lower_case")),
    )


def _modes(folder: Folder, name: str, config: Mapping[str, Any]) -> tuple[str, ...]:
    if not config:
        _fail(folder, name, "this is missing or empty, so the pooling is unknown")
    flagged = [_MODES.get(key, key) for key in {**_MODES, **config} if config.get(key) is True]
    flagged = [mode for mode in flagged if mode in _MODES.values() or "pooling_mode" in mode]
    given = config.get("pooling_mode") or flagged or "mean"
    modes = given if isinstance(given, list) else [given]
    for mode in (mode for mode in modes if mode not in _MODES.values()):
        _fail(folder, name, f"the pooling {mode!r:.40} is not supported")
    return tuple("last" if mode == "lasttoken" else mode for mode in modes)


def _dense(folder: Folder, path: str, inputs: int) -> Dense:
    module, name = read_folder(folder.path / path), f"{path}/config.json"
    function = str(module.config.get("activation_function", "torch.nn.Tanh"))
    activation = ACTIVATIONS.get(function.rpartition(".")[2].lower())
    if not activation or not function.startswith("torch."):
        _fail(folder, name, f"activation_function: {function:.80} is not supported")
    if module.config.get("use_residual"):
        _fail(folder, name, "use_residual is not supported")
    weight, bias = (module.weights.get(f"linear.{part}") for part in ("weight", "bias"))
    if not weight or weight.shape[1:] != (inputs,) or not weight.shape[0]:
        _fail(folder, path, f"it needs a tensor linear.weight of [any, {inputs}]")
    if (bias and bias.shape) != (weight.shape[:1] if module.config.get("bias", True) else None):
        _fail(folder, path, "its tensor linear.bias does not match its settings")
    return Dense.read(weight, bias, activation)


def _count(folder: Folder, name: str, key: str) -> int | None:
    if (value := folder.read_json(name).get(key)) is None:
        return None
    if type(value) not in (int, float) or not 1 <= value < np.inf:
        _fail(folder, name, f"{key} must be a positive whole number, not {value!r:.40}")
    return int(value)


def _fail(folder: Folder, name: str, cause: str) -> NoReturn:
    raise InputError(f"{folder.path / name}: {cause}")
