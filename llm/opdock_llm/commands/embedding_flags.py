"""The flags that say how a model embeds and reranks."""

from opdock import InputError
from opdock_llm.commands.flags import FlagGroup, among, flag, switch

_POOLINGS = ("none", "mean", "cls", "last", "rank")


class EmbeddingFlags(FlagGroup, title="Embeddings"):
    embeddings: bool = switch("--embeddings --embedding", False, env="EMBEDDINGS")
    """Serve embeddings, even from a model whose files name no pooling."""
    reranking: bool = switch("--reranking --rerank", False, env="RERANKING")
    """Require a reranker. It is --pooling rank."""
    pooling: str | None = flag("--pooling TYPE", env="POOLING", callback=among(_POOLINGS))
    """none, mean, cls, last or rank. By default, the model's."""
    embd_normalize: int | None = flag("--embd-normalize N", min=-1)
    """-1 is none, 0 the range of int16, and any other a p-norm. By default, the model's or 2."""

    def chosen_pooling(self) -> str | None:
        if self.reranking and self.pooling not in (None, "rank"):
            raise InputError(f"--reranking conflicts with --pooling {self.pooling}")
        return "rank" if self.reranking else self.pooling
