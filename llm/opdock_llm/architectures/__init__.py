"""One file for each family of models."""

from opdock_llm.architectures.gemma3 import Gemma3
from opdock_llm.architectures.gemma4 import Gemma4, Gemma4Unified
from opdock_llm.architectures.lfm2 import Lfm2
from opdock_llm.architectures.llama import Llama
from opdock_llm.architectures.phi2 import Phi2
from opdock_llm.architectures.qwen2 import Qwen2, Qwen2Vl
from opdock_llm.architectures.qwen3 import Qwen3, Qwen3Moe, Qwen3Vl
from opdock_llm.architectures.qwen35 import Qwen35, Qwen35Moe
from opdock_llm.modeling.architecture import Architecture

FAMILIES: tuple[type[Architecture], ...] = (
    *(Gemma3, Gemma4, Gemma4Unified, Lfm2, Llama, Phi2),
    *(Qwen2, Qwen2Vl, Qwen3, Qwen3Moe, Qwen3Vl, Qwen35, Qwen35Moe),
)
