"""The metrics that an instance publishes. Each also has the labels `model` and `process`."""

from typing import NamedTuple

PREFIX = "loraplex_"

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]


class Family(NamedTuple):
    kind: str
    meaning: str
    labels: tuple[str, ...] = ()
    buckets: list[float] | None = None


FAMILIES = {
    "requests_running": Family("GAUGE", "Requests in the batch"),
    "requests_waiting": Family("GAUGE", "Requests that are accepted and not in the batch"),
    "kv_cache_usage": Family("GAUGE", "The part of the pool that running requests hold, 0 to 1"),
    "lora_requests_info": Family(
        "GAUGE",
        "The adapters of running and waiting requests. The value is the time of the last change",
        ("max_lora", "running_lora_adapters", "waiting_lora_adapters"),
    ),
    "pool_bytes": Family("GAUGE", "The pool by use: kv, cached, adapter or free", ("use",)),
    "adapters_resident": Family("GAUGE", "Adapters in the pool"),
    "host_cache_bytes": Family("GAUGE", "Adapters in host memory"),
    "requests_total": Family("COUNTER", "Requests that have ended", ("adapter", "outcome")),
    "prompt_tokens_total": Family("COUNTER", "Prompt tokens of ended requests", ("adapter",)),
    "output_tokens_total": Family("COUNTER", "Output tokens of ended requests", ("adapter",)),
    "prefix_hit_tokens_total": Family("COUNTER", "Prompt tokens that came from the prefix cache"),
    "preemptions_total": Family("COUNTER", "Sequences that lost their place in the batch"),
    "adapter_loads_total": Family("COUNTER", "Adapters read from disk"),
    "adapter_evictions_total": Family("COUNTER", "Adapters that left the pool or host", ("tier",)),
    "step_adapters": Family(
        "HISTOGRAM", "Distinct adapters in a step", (), [0.0, *(2.0**i for i in range(10))]
    ),
    "step_seconds": Family("HISTOGRAM", "The length of a step", (), _SECONDS),
    "first_token_seconds": Family("HISTOGRAM", "From arrival to the first token", (), _SECONDS),
    "between_tokens_seconds": Family("HISTOGRAM", "A request's mean gap", (), _SECONDS),
    "request_seconds": Family("HISTOGRAM", "From arrival to a good end", (), _SECONDS),
}
