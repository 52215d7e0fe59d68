"""Models for the server's tests: random ones, and one that recites scripts."""

import gguf
import numpy as np

from opdock_testing.cases import FAMILIES
from opdock_testing.conversion import convert
from opdock_testing.folders import random_tensors

CONTROLS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|python_tag|>"]
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>", '<|"|>']
MARKS += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"]
FILE_SEPARATOR = "<|file_sep|>"
"""A control token that no reply shows, and that does not end one."""
FIRST_ADDED = 259
END = FIRST_ADDED + CONTROLS.index("<|im_end|>")
"""It ends a turn, and is not the file's EOS."""


def random_model(write_gguf, byte_level_metadata, family, template=None, **keys):
    """It has no token for a thought's marks, so a grammar lets it start none."""
    metadata = byte_level_metadata(controls=CONTROLS, user_defined=MARKS[2:5], **keys)
    size = len(metadata["tokenizer.ggml.tokens"])
    config = FAMILIES[family] | {"vocab_size": size, "max_position_embeddings": 4096}
    config |= {"vocab_size_per_layer_input": size}
    architecture, settings, tensors = convert(config, random_tensors(config))
    metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= {"tokenizer.chat_template": template} if template else {}
    tensors = {name: np.ascontiguousarray(x) for name, x in tensors.items()}
    return write_gguf(metadata, tensors, architecture=architecture)


class Reciter:
    """Each token of a script predicts the next, and the last one `END`. A bias picks the script.

    A piece is text or bytes. `FILE_SEPARATOR` is a control token, and so are `MARKS`, as in some
    files.
    """

    WIDTH = 128

    def __init__(self, write_gguf, byte_level_metadata, scripts, controls=()):
        metadata = byte_level_metadata(controls=[*CONTROLS, *MARKS, *controls])
        tokens, kinds = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
        alphabet, follows, self._firsts = gguf.vocab.bytes_to_unicode(), {}, {}
        for name, script in scripts.items():
            self._firsts[name] = len(tokens)
            for piece in script:
                follows[len(tokens)] = len(tokens) + 1
                data = piece if isinstance(piece, bytes) else piece.encode()
                control = piece in (*MARKS, FILE_SEPARATOR, *controls)
                tokens.append(piece if control else "".join(map(alphabet.get, data)))
                kinds.append(3 if control else 1)
            follows[len(tokens) - 1] = END
        width = self.WIDTH
        embedding, head = np.zeros((2, len(tokens), width), np.float32)
        embedding[:, 0] = 1
        for row, (token, successor) in enumerate(follows.items(), 1):
            embedding[token], head[successor, row] = np.eye(width)[row], 20
        names = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
        tensors = {f"blk.0.{name}": np.zeros((width, width), np.float32) for name in names}
        norms = "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"
        tensors |= dict.fromkeys(norms, np.ones(width, np.float32))
        tensors |= {"token_embd": embedding, "output": head}
        settings = {"block_count": 1, "context_length": 2048, "embedding_length": width}
        metadata |= {f"llama.{k}": x for k, x in (settings | {"attention.head_count": 4}).items()}
        self.path = write_gguf(metadata, {f"{name}.weight": x for name, x in tensors.items()})

    def token(self, name, position):
        return self._firsts[name] + position

    def cue(self, name):
        return {"logit_bias": {str(self._firsts[name]): 50}}
