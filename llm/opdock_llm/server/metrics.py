"""What `/metrics` shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from opdock_llm.engine.engine import Engine
from opdock_llm.server.generation import Generation


class Metrics(Collector):
    """The server's Prometheus collector. Only the event loop uses it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ended = dict.fromkeys(("stop", "length", "cancelled", "failed"), 0)
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = self._decoded = 0
        self._prompt_seconds = self._reply_seconds = 0.0
        self.embedded_tokens = 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def record(self, generation: Generation, finish: str) -> None:
        self._ended[finish] += 1
        if generation.sampled:
            self._prompt_tokens += generation.prompt_tokens
            self._cached_tokens += generation.cached_tokens
            self._generated_tokens += generation.sampled
            self._decoded += generation.sampled - 1  # The first token comes with the prompt.
            self._prompt_seconds += generation.prompt_seconds
            self._reply_seconds += generation.reply_seconds

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        ended = CounterMetricFamily("opdock_requests", "Choices that ended.", labels=["finish"])
        for finish, count in self._ended.items():
            ended.add_metric([finish], count)
        yield ended

        engine, prefilled = self._engine, self._prompt_tokens - self._cached_tokens
        counters = {
            "prompt_tokens": (self._prompt_tokens, "Tokens in prompts."),
            "cached_tokens": (self._cached_tokens, "Tokens in prompts that came from the cache."),
            "generated_tokens": (self._generated_tokens, "Tokens in replies."),
            "embedded_tokens": (self.embedded_tokens, "Tokens that were embedded or reranked."),
            "prompt_seconds": (self._prompt_seconds, "From leaving the queue to the first token."),
            "generation_seconds": (self._reply_seconds, "From the first token to the last."),
            "draft_tokens": (engine.drafted, "Tokens that were drafted."),
            "draft_tokens_accepted": (engine.accepted, "Drafted tokens that were kept."),
            "failed_steps": (engine.failed_steps, "Steps that a device failed."),
        }
        prefill_rate = prefilled / (self._prompt_seconds or 1)
        decode_rate = self._decoded / (self._reply_seconds or 1)
        gauges = {
            "requests_running": (engine.running, "Choices in the batch."),
            "requests_waiting": (engine.waiting, "Choices in the queue."),
            "prompt_tokens_per_second": (prefill_rate, "A request's mean rate of prefill."),
            "generated_tokens_per_second": (decode_rate, "A request's mean rate of decoding."),
            "cache_used_bytes": (engine.state_used, "State that requests and idle prefixes hold."),
            "cache_allocated_bytes": (engine.state_allocated, "State that is allocated."),
            "cache_budget_bytes": (engine.state_budget, "The most state that may be allocated."),
            "host_cache_used_bytes": (engine.cache_ram_used, "Idle prefixes in host memory."),
            "host_cache_budget_bytes": (engine.cache_ram, "The most host memory for prefixes."),
        }
        for family, table in (CounterMetricFamily, counters), (GaugeMetricFamily, gauges):
            yield from (family(f"opdock_{name}", text, x) for name, (x, text) in table.items())
