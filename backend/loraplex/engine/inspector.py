"""Questions about an engine that change nothing. Any thread may ask, and get a step-old answer."""

from collections.abc import Mapping
from typing import Any

from loraplex.adapters.cache.listing import Listing
from loraplex.adapters.peft.reader import refusal
from loraplex.engine.assembly import Assembly
from loraplex.engine.queue_limiter import QueueLimiter
from loraplex.engine.request_state import RequestState
from loraplex.engine.resident_adapters import ResidentAdapters
from loraplex.engine.stats import EngineStats
from loraplex.inputs.request import Request
from loraplex.registry.names import Patterns

_Names = list[tuple[str, ...]]  # of each request's adapters
# Slower than any core that Loraplex runs on.
_SLOW_FLOPS, _LEAST_STEP_TIMEOUT = 1e10, 20.0


class Inspector:
    def __init__(
        self,
        parts: Assembly,
        residents: ResidentAdapters,
        states: Mapping[Request, RequestState],
        limiter: QueueLimiter,
        stats: EngineStats,
    ) -> None:
        self._parts, self._scheduler, self._residents = parts, parts.scheduler, residents
        self._states, self._limiter, self.stats = states, limiter, stats
        self.tokenize, self.detokenize = parts.intake.tokenize, parts.intake.detokenize
        loader = parts.intake.adapters
        self.listing = Listing(loader.resolver, loader.cache, residents)

    def adapters(
        self, adapter_id: str | None = None, patterns: Patterns = None
    ) -> list[dict[str, Any]]:
        """Describes the adapters that an id names, or all of them. `patterns` hide the others."""
        if adapter_id is None:
            return self.listing.search(patterns)["adapters"]
        return self.listing.named_by(adapter_id, patterns)

    def requests(self) -> tuple[_Names, _Names]:
        """Returns the running requests' adapters, and the waiting requests'."""
        running: _Names = []
        waiting: _Names = []
        for state in list(self._states.values()):
            names = state.samples[0].prepared.adapter_names if state.samples else ()
            (running if state.request in self._scheduler.running_requests else waiting).append(
                names
            )
        return running, waiting

    def is_full(self) -> bool:
        return self._limiter.is_full(self._scheduler.running_requests)

    def pool_usage(self) -> float:
        return self._scheduler.pages.num_in_use / self._scheduler.pages.num_pages

    def check_upload(self, upload: str, name: str) -> dict[str, Any]:
        """Raises unless the adapter in that hidden folder could be served under that name."""
        adapter = self._parts.intake.adapters.check_upload(upload, name)
        if adapter.adaptation.num_pages >= self._scheduler.pages.num_pages:
            raise refusal(name, "it would leave no room in the pool. Raise --memory")
        return {"name": name, "digest": adapter.digest, "warnings": list(adapter.warnings)}

    def step_timeout(self) -> float:
        """Seconds after which a step counts as hung."""
        parts, spec = self._parts, self._parts.spec
        budget, pages = parts.scheduler.max_batch_tokens, parts.runner.num_pages
        longest = parts.scheduler.layout.longest(pages, budget, spec.context_length)
        products = spec.projection_size + spec.vocab_size * spec.hidden_size
        products += 2 * longest * spec.attention_width
        seconds = 2 * products * budget / (_SLOW_FLOPS * parts.threads)
        is_cpu = parts.runner.pool.pages.is_cpu
        return parts.settings.step_timeout or max(_LEAST_STEP_TIMEOUT, is_cpu * seconds)

    def info(self) -> dict[str, Any]:
        parts, scheduler, stats = self._parts, self._scheduler, self.stats
        kernels, pages = parts.runner.rank.kernels, scheduler.pages
        adapter_pages, cached_pages = pages.num_adapter_pages, pages.num_cached_pages
        text, cache, encoder = parts.intake.text, parts.intake.adapters.cache, parts.intake.encoder
        processor = text.tokenizer.processor
        return {
            "model": parts.settings.model,
            "family": parts.spec.family,
            "model_impl": parts.spec.implementation,
            "context_length": parts.spec.context_length,
            "vocab_size": parts.spec.vocab_size,
            "tasks": list(parts.intake.tasks),
            "has_chat_template": text.can_chat,
            "takes_images": encoder is not None,
            "image_placeholder": processor.placeholder if processor else None,
            "device": str(kernels.device),
            "ranks": parts.runner.describe(),
            "dtype": str(kernels.dtype).removeprefix("torch."),
            "quantize": parts.settings.quantize,
            "weight_format": parts.weight_format,
            "kv_cache_dtype": str(kernels.kv_dtype).removeprefix("torch."),
            "kernels": kernels.name,
            "cuda_graphs": len(parts.runner.graphs or ()),
            "threads": parts.threads,
            "page_bytes": parts.runner.pool.page.num_bytes,
            "pages": pages.num_pages,
            "kv_pages": pages.num_pages - pages.num_free - adapter_pages - cached_pages,
            "cached_pages": cached_pages,
            "adapter_pages": adapter_pages,
            "resident_adapters": pages.num_adapters,
            "host_cache_bytes": cache.num_bytes,
            "adapter_loads": cache.num_loads,
            "host_evictions": cache.num_drops,
            "pool_evictions": pages.num_evictions,
            "image_cache_bytes": encoder.cache.num_bytes if encoder else 0,
            "images_encoded": encoder.num_encoded if encoder else 0,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + len(scheduler.held),
            "held": len(scheduler.held),
            "steps": scheduler.num_steps,
            "preemptions": scheduler.num_preemptions,
            "drafted_tokens": stats.drafted_tokens,
            "accepted_tokens": stats.accepted_tokens,
            "most_adapters_in_a_step": stats.most_adapters_in_a_step,
        }
