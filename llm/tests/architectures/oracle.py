"""Runs transformers for the tests. Each line of input is a call, and gets one line in answer."""

import contextlib
import importlib
import json
import sys
import traceback
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image, ImageOps


def _load(folder, loader, dtype=torch.float64):
    model, report = getattr(transformers, loader).from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report  # No tensor was left out, or made up.
    return model


def logits(folder, tokens, loader):
    model = _load(folder, loader)
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].tolist()


def save_logits(folder, text, path):
    """Saves a published model's logits in f32, which are too many for JSON. Gives the tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"]
    np.save(path, model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy())
    return tokens


def assistant_logits(target, assistant, tokens, drafted):
    """The assistant's logits for each of `drafted`, after the target has read `tokens`."""
    target, assistant = (_load(each, "AutoModelForCausalLM") for each in (target, assistant))
    read = target(
        input_ids=torch.tensor([tokens]), output_hidden_states=True, return_shared_kv_states=True
    )
    hidden, rows = read.hidden_states[-1][:, -1:], []
    for token in drafted:
        embedded = target.get_input_embeddings()(torch.tensor([[token]]))
        outputs = assistant(
            inputs_embeds=torch.cat([embedded, hidden], dim=-1),
            position_ids=torch.tensor([[len(tokens)]]),
            attention_mask=torch.ones(1, len(tokens), dtype=torch.long),
            shared_kv_states=read.shared_kv_states,
        )
        hidden = outputs.last_hidden_state
        rows.append(outputs.logits[0, 0].tolist())
    return rows


def mtp_logits(target, head, tokens, drafted):
    """The logits of Qwen3.5's MTP head for each of `drafted`, after the target has read `tokens`.

    transformers has no such head, so `head` is a model of just that layer and its last norm.
    """
    own = safetensors.torch.load_file(f"{target}/model.safetensors")
    target, head = (_load(each, "AutoModelForCausalLM") for each in (target, head))

    def norm(name, x):
        weight, eps = own[f"mtp.pre_fc_norm_{name}.weight"].double(), target.config.rms_norm_eps
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + weight, eps)

    hidden = target.model(input_ids=torch.tensor([tokens])).last_hidden_state
    hidden, rows = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], dim=1), []
    for token in drafted:
        embedded = target.get_input_embeddings()(torch.tensor([tokens := [*tokens, token]]))
        both = torch.cat([norm("embedding", embedded), norm("hidden", hidden)], dim=-1)
        x = both @ own["mtp.fc.weight"].double().T
        last = head.model(inputs_embeds=x, use_cache=False).last_hidden_state[:, -1:]
        hidden = torch.cat([hidden, last], dim=1)
        rows.append(target.lm_head(last)[0, 0].tolist())
    return rows


def save_random(folder, model_type, settings, loader):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = getattr(transformers, loader).from_config(config)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def outputs(folder, loader, name, inputs):
    """One output of the model for each input: its token ids, a text, or a pair of texts."""
    model = getattr(transformers, loader).from_pretrained(folder, dtype=torch.float64)
    if isinstance(inputs[0][0], int):
        batches = [{"input_ids": torch.tensor([each])} for each in inputs]
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        texts = ([each] if isinstance(each, str) else each for each in inputs)
        batches = [tokenizer(*each, return_tensors="pt") for each in texts]
    return [model(**each)[name][0].tolist() for each in batches]


def next_logits(folder, chats):
    """The logits after each chat, as its template renders it with no generation prompt."""
    model = _load(folder, "AutoModelForCausalLM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = (tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in chats)
    return [model(**each).logits[0, -1].tolist() for each in prompts]


def save_adapter(base, folder, settings, loader="AutoModelForCausalLM"):
    import peft

    torch.manual_seed(len(json.dumps(settings)))
    model = getattr(transformers, loader).from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)


def adapted(base, scales, tokens, loader="AutoModelForCausalLM"):
    """The logits, or a bare model's hidden states, with each adapter's folder at its scale."""
    import peft

    model, names = _load(base, loader), [f"adapter{at}" for at in range(len(scales))]
    first, *others = scales
    model = peft.PeftModel.from_pretrained(model, first, names[0])
    for name, folder in zip(names[1:], others, strict=True):
        model.load_adapter(folder, name)
    model.base_model.set_adapter(names)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            for name, scale in zip(names, scales.values(), strict=True):
                module.set_scale(name, scale)
    return model.double()(input_ids=torch.tensor([tokens]))[0][0].tolist()


def _image_processor(folder, config):
    """The Pillow backend, as in opdock. torchvision would round some resized pixels differently."""
    if config.model_type != "gemma4_unified":
        return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    # Its own processor needs torchvision. That merges each pooled square of patches into one patch,
    # which is what Gemma 4's processor gives for larger patches and no pooling.
    side = config.vision_config.patch_size * config.vision_config.pooling_kernel_size
    return transformers.Gemma4ImageProcessorPil.from_pretrained(
        folder, patch_size=side, pooling_kernel_size=1
    )


def seen_logits(folder, prompt, adapter=None):
    """The logits after each item of `prompt`, which is a token or the path of an image."""
    model = _load(folder, "AutoModelForImageTextToText")
    if adapter:
        model = importlib.import_module("peft").PeftModel.from_pretrained(model, adapter).double()
    images = [ImageOps.exif_transpose(Image.open(item)) for item in prompt if isinstance(item, str)]
    inputs = dict(_image_processor(folder, model.config)(images, return_tensors="pt"))
    inputs["pixel_values"] = inputs["pixel_values"].double()
    if "image_grid_thw" in inputs:
        counts = iter(inputs["image_grid_thw"].prod(-1) // 4)
    else:
        counts = iter(inputs.pop("num_soft_tokens_per_image"))
    ids, ends, placeholder = [], [], model.config.image_token_id
    for item in prompt:
        ids += [placeholder] * int(next(counts)) if isinstance(item, str) else [item]
        ends.append(len(ids) - 1)
    ids = torch.tensor([ids])
    kinds = (ids == placeholder).int()
    outputs = model(input_ids=ids, mm_token_type_ids=kinds, use_cache=False, **inputs)
    return outputs.logits[0, ends].tolist()


def _lfm2_processor(folder):
    """LFM2-VL's processor needs torchvision. Here its own tiling gets Pillow's resizing."""
    backends = importlib.import_module("transformers.image_processing_backends")

    class OnTensors(backends.PilBackend):
        def process_image(self, *args, **kwargs):
            return torch.from_numpy(super().process_image(*args, **kwargs).copy())

        def resize(self, images, size, resample, **_):
            resize = super().resize
            return torch.stack([torch.tensor(resize(x.numpy(), size, resample)) for x in images])

        def rescale_and_normalize(self, images, _, factor, __, mean, std):
            mean, std = (torch.tensor(x)[:, None, None] for x in (mean, std))
            return (images * factor - mean) / std

    absent = dict.fromkeys(["torchvision", "torchvision.transforms.v2"], mock.Mock())
    with (
        mock.patch.dict(sys.modules, absent),
        mock.patch.object(backends, "TorchvisionBackend", OnTensors),
    ):
        module = importlib.import_module("transformers.models.lfm2_vl.image_processing_lfm2_vl")
    images = module.Lfm2VlImageProcessor.from_pretrained(folder)
    template = transformers.Lfm2VlProcessor.get_processor_dict(folder)[0]["chat_template"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return transformers.Lfm2VlProcessor(images, tokenizer, chat_template=template)


def _processor(folder, config):
    if config.model_type == "lfm2_vl":
        return _lfm2_processor(folder)
    return transformers.AutoProcessor.from_pretrained(folder, backend="pil")


def chat_logits(folder, chat, rows, dtype="float64", image_settings=None):
    """The processor's ids for a chat, with -1 for each embedding of an image, and some logits."""
    model = _load(folder, "AutoModelForImageTextToText", getattr(torch, dtype))
    processor = _processor(folder, model.config)
    paths = [part["image"] for each in chat for part in each["content"] if "image" in part]
    images = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(images=[images], text=[text], return_tensors="pt", **image_settings or {})
    ids = [-1 if x == model.config.image_token_id else x for x in inputs["input_ids"][0].tolist()]
    logits = model(**inputs.to(model.dtype), use_cache=False).logits[0]
    return ids, logits[[row for row in rows if row < len(ids)]].tolist()


def save_again(folder, target, original):
    model = _load(folder, "AutoModelForImageTextToText", torch.float32)
    model.save_pretrained(target, save_original_format=original)
    _processor(folder, model.config).save_pretrained(target)


def save_multimodal(folder, model_type, settings, original):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_original_format=original)


if __name__ == "__main__":
    torch.set_num_threads(1)  # The models are tiny, and the tests run side by side.
    transformers.logging.disable_progress_bar()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
                answer = {"result": globals()[name](*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
