"""SmolLM3: Llama with no RoPE in every fourth layer."""

from opdock_llm.architectures.llama import Llama
from opdock_llm.modeling.export import Export
from opdock_llm.modeling.hugging_face import Dialect
from opdock_llm.modeling.layers import Attention, Scope
from opdock_llm.modeling.model_file import ModelFile
from opdock_llm.modeling.windows import all_but_every

_PERIOD = 4
"""That of the layers without RoPE. A GGUF file cannot state another."""


class SmolLm3(Llama):
    names = ("smollm3",)
    dialect = Dialect(
        {"hidden_size": 2048, "num_hidden_layers": 36, "max_position_embeddings": 32768}
        | {"num_attention_heads": 16, "num_key_value_heads": 4, "rope_theta": 2e6}
    )

    def __init__(self, file: ModelFile) -> None:
        period = file.count(None, "no_rope_layer_interval", default=_PERIOD)
        # In spite of its name, this list has a 1 for each layer with RoPE.
        listed = file.kinds(None, "no_rope_layers", among=(0, 1))
        self.rotates = [*map(bool, listed)] or all_but_every(period, file.layers)
        super().__init__(file)

    def sliding(self, file: ModelFile) -> list[bool]:
        if not file.flag(None, "use_sliding_window"):
            return [False] * file.layers
        listed = file.setting(None, "layer_types")
        return super().sliding(file) if listed else [not each for each in self.rotates]

    def attention(self, scope: Scope) -> Attention:
        pairs = self.pairs if self.rotates[scope.index] else None
        return Attention(scope, pairs=pairs, window=self.windows[scope.index])

    def export(self, file: ModelFile, export: Export) -> None:
        super().export(file, export)
        export.architecture = "smollm3"
