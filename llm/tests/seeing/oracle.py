"""Runs transformers from image files to logits. Each line of input is a call, and gets a line."""

import contextlib
import json
import sys
import traceback
from pathlib import Path

import torch
import transformers
from transformers.image_utils import load_image


def logits(folder, prompt, settings):
    """Those after each item of `prompt`: a token, or the path of an image."""
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder,
        dtype=torch.float64,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report  # No tensor was left out, or made up.
    kind = json.loads(Path(folder, "config.json").read_text())["model_type"]
    images = [load_image(item) for item in prompt if isinstance(item, str)]
    inputs = dict(processor(kind, settings)(images, return_tensors="pt"))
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


def processor(kind, settings):
    """Pillow's, where there is one: torchvision rounds some resized pixels the other way."""
    if kind == "gemma4_unified":
        return transformers.Gemma4UnifiedImageProcessor(**settings)
    name = "Gemma4ImageProcessorPil" if kind == "gemma4" else "Qwen2VLImageProcessorPil"
    return getattr(transformers, name)(**settings)


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
                answer = {"result": globals()[name](*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
