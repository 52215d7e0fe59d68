"""The mean KL divergence of quantized files from their F16 original, here and in llama.cpp.

Both run the same tokens of real text: the Python documentation that comes with `pydoc`. The
original runs on `reference`. It needs llama-cpp-python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np

from opdock.backend import Array
from opdock_llm import Model, Tokenizer

LENGTH = 512


def log_probabilities(logits: Array) -> Array:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


def divergence(truth: Array, logits: Array) -> float:
    return float((np.exp(truth) * (truth - log_probabilities(logits))).sum(axis=1).mean())


def peer_logits(peer: llama_cpp.Llama, tokens: list[int]) -> Array:
    peer.reset()
    peer.eval(tokens)
    return np.array(peer.scores[: len(tokens)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", type=Path)
    parser.add_argument("quantized", nargs="+", type=Path)
    parser.add_argument("--passages", type=int, default=4, help=f"each of {LENGTH} tokens")
    args = parser.parse_args()
    encode = Tokenizer.load(args.original).encode
    texts = (encode(topics[name], add_special=False) for name in sorted(topics))
    passages = [tokens[:LENGTH] for tokens in texts if len(tokens) >= LENGTH][: args.passages]
    with Model.load(args.original, "reference", kv_type="f32") as model:
        truths = [log_probabilities(model.logits(tokens)) for tokens in passages]

    print("| File | opdock | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    for path in args.quantized:
        peer = llama_cpp.Llama(str(path), n_ctx=LENGTH, logits_all=True, verbose=False)
        with Model.load(path, "cpu") as model:
            ours, theirs = np.mean(
                [
                    [divergence(truth, model.logits(x)), divergence(truth, peer_logits(peer, x))]
                    for truth, x in zip(truths, passages, strict=True)
                ],
                axis=0,
            )
        print(f"| {path.stem} | {ours:.5f} | {theirs:.5f} | {ours / theirs:.3f} |", flush=True)


if __name__ == "__main__":
    main()
