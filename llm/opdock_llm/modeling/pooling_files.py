"""What a model's files say of its pooling: GGUF's keys, or sentence-transformers' modules."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, NoReturn

import numpy as np

from opdock import InputError
from opdock.backend import Array
from opdock_llm.files import Folder, GgufFile, read_folder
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
_NO_POOLER = (
    "it lacks cls.weight, the pooler that llama.cpp's converter leaves out of a BERT reranker, "
    "so its scores are not the original's; use its folder"
)


def read_pooling(
    file: ModelFile,
    architecture: Architecture,
    mode: str | None = None,
    normalize: int | None = None,
) -> Pooling:
    """The model's own pooling, with the user's choices in its place."""
    if architecture.causal:
        _check_causal(file)
    own = _own_pooling(file, architecture, _classifier(file, architecture, mode))
    pooling = own.as_asked(mode, normalize, architecture.width)
    if mode == "rank" and not pooling.classifier:
        raise InputError(
            f"{file.file.path} is no reranker: it has no classifier that gives one score"
        )
    return pooling


def _check_causal(file: ModelFile) -> None:
    """Many embedders have a decoder's tensors and its name, but attend in both directions."""
    file.require(None, "use_bidirectional_attention", among=(False, "vision"))
    if file.architecture == "gemma3" and file.setting("pooling_type"):
        file.fail("this is ollama's EmbeddingGemma, whose bidirectional attention opdock lacks")
    if not isinstance(file.file, Folder):
        return
    config = file.file.config
    if "bidirectional" in (classes := str(config.get("architectures"))).lower():
        file.fail(f"opdock lacks the bidirectional attention of {classes:.80}")
    if file.is_backbone and config.get("auto_map") and not file.flag(None, "is_causal"):
        file.fail(
            "it embeds by code of its own (auto_map in config.json), which may attend in both "
            "directions; if it does not, set is_causal to true there"
        )


def _own_pooling(
    file: ModelFile, architecture: Architecture, classifier: tuple[Stage, ...]
) -> Pooling:
    """A model that states no pooling gets its last token's state, or the mean."""
    mode = "rank" if classifier else "last" if architecture.causal else "mean"
    stated = bool(classifier) or not architecture.generates
    usual = Pooling((mode,), architecture.width, stated=stated, classifier=classifier)
    if isinstance(file.file, Folder):
        modules = _modules(file.file)
        if [kind for kind, _ in modules] == ["Transformer", "LogitScore"] and architecture.causal:
            return _by_logits(file, file.file, f"{modules[1][1]}/config.json", usual)
        return _from_modules(file.file, modules, usual) if modules else usual
    if (number := file.require("pooling_type", among=range(len(POOLINGS)))) is not None:
        usual = replace(usual, modes=(POOLINGS[int(number)],), stated=True)
    for name in (name for name in ("dense_2", "dense_3") if f"{name}.weight" in file):
        dense = Dense.named(file, name, usual.size, ACTIVATIONS["identity"])
        usual = replace(usual, size=len(dense.weight), stages=(*usual.stages, dense))
    return replace(usual, per_token=True)


def _classifier(file: ModelFile, architecture: Architecture, mode: str | None) -> tuple[Stage, ...]:
    """The layers that give one score, or none if the model has no such head."""
    if "cls.output.weight" not in file:
        return ()
    width, stages = architecture.width, list[Stage]()
    if "cls.weight" in file:
        keys = "classifier.activation", "classifier_activation"
        activation = file.require(*keys, among=ACTIVATIONS) or _usual_activation(file)
        stages.append(inner := Dense.named(file, "cls", width, ACTIVATIONS[activation]))
        width = len(inner.weight)
    output = Dense.named(file, "cls.output", width, ACTIVATIONS["identity"])
    if architecture.causal and len(output.weight) == 2:
        return *stages, output, _chance_of_the_first
    if len(output.weight) != 1 or not (stages or file.is_gguf):
        return ()  # It labels texts or tokens, and does not rank them.
    if not stages and not architecture.causal:
        if mode is None:
            file.fail(f"{_NO_POOLER}, or pass --reranking to score without it, as llama.cpp does")
        if mode != "rank":
            return ()
        warnings.warn(f"{file.file.path}: {_NO_POOLER}", stacklevel=2)
    return *stages, output


def _usual_activation(file: ModelFile) -> str:
    """GGUF does not state DistilBERT's. Only that model has WordPiece and no token types."""
    keys = file.file.metadata if isinstance(file.file, GgufFile) else {}
    is_word_piece = keys.get("tokenizer.ggml.model") == "bert"
    return "relu" if is_word_piece and "token_types.weight" not in file else "tanh"


def _chance_of_the_first(logits: Array) -> Array:
    """Qwen3's rerankers have a logit for "yes" and one for "no"."""
    return ACTIVATIONS["sigmoid"](np.subtract(logits[:1], logits[1:]))


def _by_logits(file: ModelFile, folder: Folder, name: str, usual: Pooling) -> Pooling:
    """The module `LogitScore` scores by the head's rows for "yes" and perhaps for "no"."""
    file.require(None, "final_logit_softcapping", among=(0,))
    config, tied = folder.read_json(name), file.flag(None, "tie_word_embeddings", default=True)
    source = "token_embd" if tied and "output.weight" not in file else "output"
    head = file.weight(f"{source}.weight", None, usual.size, exact=True)
    ids = [config.get("true_token_id"), config.get("false_token_id")]
    ids = ids[: 1 if ids[1] is None else 2]
    tokens = [id for id in ids if type(id) is int and 0 <= id < head.shape[0]]
    if tokens != ids:
        _fail(folder, name, f"true_token_id and false_token_id must be tokens, not {ids!r:.40}")
    bias = file.weight("output.bias", head.shape[0]) if "output.bias" in file else None
    rows = Dense.of_rows(head, bias, tokens)
    return replace(
        _with_text_settings(folder, usual, ["text-generation"], is_chat=True),
        modes=("rank",),
        stated=True,
        classifier=(rows, _chance_of_the_first)[: len(tokens)],
        scores_by_head=True,
    )


def _from_modules(folder: Folder, modules: list[tuple[str, str]], usual: Pooling) -> Pooling:
    (kind, path), *later = modules
    if (kind, path) != ("Transformer", ""):
        first = f"its first module is {kind} in {path or '.'!r}"
        _fail(folder, "modules.json", f"{first}, and only a Transformer in '.' is supported")
    pooling = _with_text_settings(folder, replace(usual, normalize=NO_NORM, stated=True), _TASKS)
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


def _with_text_settings(
    folder: Folder, pooling: Pooling, tasks: Sequence[str | None], *, is_chat: bool = False
) -> Pooling:
    """With the `Transformer` module's settings. It `is_chat` if inputs go through a template."""
    found = (name for name in _TRANSFORMER_CONFIGS if folder.read_json(name))
    config = folder.read_json(name := next(found, _TRANSFORMER_CONFIGS[0]))
    if (task := config.get("transformer_task")) not in tasks:
        _fail(folder, name, f"transformer_task: {task!r:.40} is not supported")
    modalities = config.get("modality_config")
    if is_chat != (isinstance(modalities, dict) and "message" in modalities):
        _fail(folder, name, "modality_config must have message for LogitScore, and only for that")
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
