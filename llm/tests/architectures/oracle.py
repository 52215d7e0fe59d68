"""Runs transformers for the tests. Each line of input is a call, and gets one line in answer."""

import contextlib
import json
import sys
import traceback

import torch
import transformers


def logits(folder, tokens, loader):
    model, report = getattr(transformers, loader).from_pretrained(
        folder,
        dtype=torch.float64,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report  # No tensor was left out, or made up.
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].tolist()


def save_multimodal(folder, model_type, settings, original):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_original_format=original)


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
                answer = {"result": globals()[name](*arguments)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), flush=True)
