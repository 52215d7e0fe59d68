"""The prompt on which each tiny model is compared with transformers, and the record of that."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
import PIL.Image

from opdock_llm import Model
from opdock_testing.running import TOKENS

from .models import CLOSING, OPENING, picture, saved

RECORD = Path(__file__).with_name("logits.json")
"""The `summary` of each model's logits for `mixed`, by transformers in float64."""


def turned(image, orientation=6, kind="PNG", **options):
    """A file whose EXIF says how it lies."""
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return saved(image, kind, exif=exif, **options)


def blank_png(width, height, animated=False):
    """The header of a PNG file, with no pixels after it. An animation's frames clear the canvas."""
    frames = b"acTL" + struct.pack(">II", 2, 0)
    first = b"fcTL" + struct.pack(">5I2H2B", 0, width, height, 0, 0, 1, 1, 1, 0)
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    chunks = header, *(frames, first) * animated, b"IDAT"
    framed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def around(*files):
    """Tokens, with these images among them."""
    prompt = TOKENS[:5]
    for at, file in enumerate(files):
        prompt += OPENING, file, CLOSING, *TOKENS[at : 3 * at]
    return prompt + TOKENS


def mixed(name):
    """Images that are scaled down and up: one on its side, one with alpha, and a grey one."""
    if name == "gemma4unified":  # Its only processor is torchvision's, so nothing is resized.
        return around(turned(picture(0, 84, 120)), saved(picture(1, 60, 168)))
    veiled = picture(1, 61, 90)
    veiled.putalpha(picture(2, 61, 90).convert("L"))
    return around(turned(picture(0, 131, 203)), saved(veiled), saved(picture(3, 9, 5).convert("L")))


def read(model, prompt):
    return [model.image(item) if isinstance(item, bytes) else item for item in prompt]


def logits_of(path, prompt, device="cpu", **options):
    with Model.load(path, device, threads=1, **{"kv_type": "f32"} | options) as model:
        return model.logits(read(model, prompt))


def recorded(name):
    return np.array(json.loads(RECORD.read_text())[name])
