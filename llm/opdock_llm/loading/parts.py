"""A model's parts: its decoder, and what runs beside that on the same devices."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from opdock import InputError
from opdock_llm.drafting import Drafting
from opdock_llm.drafting.loading import DrafterLoader
from opdock_llm.drafting.speculator import Speculator
from opdock_llm.engine.decoder import Decoder
from opdock_llm.files import Folder, GgufFile
from opdock_llm.loading.devices import Devices
from opdock_llm.loading.opening import open_decoder, type_among
from opdock_llm.modeling.checkpoint import QUANT_TYPES


class Parts(NamedTuple):
    decoder: Decoder
    file: GgufFile | Folder
    speculator: Speculator | None = None

    def load(self) -> None:
        """Load the weights of all."""
        self.decoder.load()
        if self.speculator:
            self.speculator.load()

    def warm_up(self) -> None:
        """Build the plans that a server's first requests would wait for."""
        self.decoder.warm_up()
        if self.speculator:
            self.speculator.warm_up()


@contextlib.contextmanager
def open_parts(
    model: str | os.PathLike[str],
    device: Devices = None,
    *,
    quant: str | None = None,
    drafting: Drafting | None = None,
    **options: Any,
) -> Iterator[Parts]:
    """Parts that match and that fit together, not loaded yet. `options` are `open_decoder`'s."""
    if not isinstance(drafting, Drafting | None):
        raise InputError(f"drafting must be a Drafting, not {drafting!r:.40}")
    weights = None if quant is None else type_among("quant", quant, QUANT_TYPES)
    loader = DrafterLoader(drafting or Drafting(), weights)
    with open_decoder(model, device, quant=quant, equip=loader.equip, **options) as (decoder, file):
        yield Parts(decoder, file, loader.speculator(file, decoder.architecture.vocab_size))
