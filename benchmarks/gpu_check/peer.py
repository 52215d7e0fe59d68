"""The generated model in eager PyTorch, timed as `opdock bench` times it."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import gguf
import numpy as np
import torch
from torch.nn import functional

from generated import CONTINUATION, PROMPT, WANTED


class Llama:
    def __init__(self, path: str, device: Any, cells: int) -> None:
        reader = gguf.GGUFReader(path)
        self.layers, self.heads, kv_heads, self.eps, base = (
            reader.fields[f"llama.{key}"].contents()
            for key in (
                "block_count",
                "attention.head_count",
                "attention.head_count_kv",
                "attention.layer_norm_rms_epsilon",
                "rope.freq_base",
            )
        )
        self.device = device
        self.dtype = torch.float32 if device.type == "cpu" else torch.float16
        self.weights = {
            x.name.removesuffix(".weight"): torch.tensor(_floats(x)).to(device, self.dtype)
            for x in reader.tensors
        }
        self.size = self.weights["token_embd"].shape[1] // self.heads
        shape = self.layers, 2, 1, kv_heads, cells, self.size
        self.cache = torch.zeros(shape, dtype=self.dtype, device=device)
        angles = torch.outer(
            torch.arange(cells), base ** -(torch.arange(0, self.size, 2) / self.size)
        )
        self.cos, self.sin = (x.to(device, self.dtype) for x in (angles.cos(), angles.sin()))

    def logits(self, tokens: list[int], start: int, wanted: int = 1) -> Any:
        """Of the last `wanted`, on the host. After the start, tokens come one at a time."""
        x = self.weights["token_embd"][torch.tensor(tokens, device=self.device)]
        for at in range(self.layers):
            x = x + self._attend(self._norm(x, f"blk.{at}.attn_norm"), at, start)
            y = self._norm(x, f"blk.{at}.ffn_norm")
            gate, up = (self._linear(y, f"blk.{at}.ffn_{name}") for name in ("gate", "up"))
            x = x + self._linear(functional.silu(gate) * up, f"blk.{at}.ffn_down")
        return self._linear(self._norm(x[-wanted:], "output_norm"), "token_embd").float().cpu()

    def _attend(self, x: Any, at: int, start: int) -> Any:
        (keys, values), stop = self.cache[at], start + len(x)
        q, k, v = (
            self._linear(x, f"blk.{at}.attn_{name}").view(1, len(x), -1, self.size).transpose(1, 2)
            for name in "qkv"
        )
        keys[:, :, start:stop], values[:, :, start:stop] = self._turn(k, start, stop), v
        mixed = functional.scaled_dot_product_attention(
            self._turn(q, start, stop),
            keys[:, :, :stop],
            values[:, :, :stop],
            is_causal=start == 0,
            enable_gqa=True,
        )
        return self._linear(mixed.transpose(1, 2).reshape(len(x), -1), f"blk.{at}.attn_output")

    def _turn(self, x: Any, start: int, stop: int) -> Any:
        a, b, cos, sin = x[..., ::2], x[..., 1::2], self.cos[start:stop], self.sin[start:stop]
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)

    def _norm(self, x: Any, name: str) -> Any:
        return functional.rms_norm(x, x.shape[-1:], self.weights[name], self.eps)

    def _linear(self, x: Any, name: str) -> Any:
        return functional.linear(x, self.weights[name])


def _floats(tensor: gguf.ReaderTensor) -> Any:
    plain = tensor.data.dtype.kind == "f"
    return tensor.data if plain else gguf.dequantize(tensor.data, tensor.tensor_type)


def _compared(model: Llama) -> Any:
    rows = [model.logits(PROMPT, 0, WANTED)]
    rows += (model.logits([token], at) for at, token in enumerate(CONTINUATION, len(PROMPT)))
    return torch.cat(rows).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logits", help="where to save those of the compared tokens")
    parser.add_argument("bytes", type=int, help="the size of a timed copy")
    parser.add_argument("models", nargs="+", help="the last one is timed")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for name, default in ("prompt", 512), ("gen", 64), ("runs", 3):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    device, copies = torch.device(options.device), 8

    def rate(count: int, work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(1 + options.runs):
            began = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - began)
        return count / statistics.median(seconds[1:])

    def copy() -> None:
        for _ in range(copies):
            target.copy_(source)
        target[0].item()

    with torch.inference_mode():
        cells = max(options.prompt, options.gen, len(PROMPT) + len(CONTINUATION))
        others = [_compared(Llama(path, device, cells)) for path in options.models[:-1]]
        model = Llama(options.models[-1], device, cells)
        np.save(options.logits, [*others, _compared(model)])
        source, target = torch.zeros((2, options.bytes // 4), device=device)
        place = torch.cuda.get_device_name(device) if device.type == "cuda" else device
        figures = {
            "name": f"PyTorch {torch.__version__}, eager, {model.dtype}, on {place}",
            "prefill": rate(options.prompt, lambda: model.logits([1] * options.prompt, 0)),
            "decode": rate(options.gen, lambda: [model.logits([1], x) for x in range(options.gen)]),
            "copy": rate(2 * copies * options.bytes, copy),
        }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
