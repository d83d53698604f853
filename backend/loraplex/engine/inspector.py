"""Questions about an engine that change nothing. Any thread may ask, and get a step-old answer."""

from collections.abc import Mapping
from typing import Any

from loraplex.adapters.cache.resolver import Patterns
from loraplex.adapters.peft.reader import refusal
from loraplex.engine.assembly import Assembly
from loraplex.engine.intake import Intake
from loraplex.engine.queue_limiter import QueueLimiter
from loraplex.engine.request_state import RequestState
from loraplex.engine.resident_adapters import ResidentAdapters
from loraplex.engine.stats import EngineStats
from loraplex.inputs.request import Request
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.scheduling.scheduler import Scheduler

_Names = list[tuple[str, ...]]  # of each request's adapters
# Slower than any core that Loraplex runs on.
_SLOW_FLOPS, _LEAST_STEP_TIMEOUT = 1e10, 20.0


class Inspector:
    def __init__(
        self,
        parts: Assembly,
        intake: Intake,
        scheduler: Scheduler,
        residents: ResidentAdapters,
        jobs: Mapping[Request, RequestState],
        limiter: QueueLimiter,
    ) -> None:
        self._parts, self._scheduler, self._residents = parts, scheduler, residents
        self._jobs, self._limiter = jobs, limiter
        self.stats = EngineStats()
        self.tokenize, self.detokenize = intake.tokenize, intake.detokenize

    def adapters(
        self, adapter_id: str | None = None, patterns: Patterns = None
    ) -> list[dict[str, Any]]:
        """Those that match the patterns: all of them, or the ones that an id names."""
        return self._parts.adapters.describe(self._residents, adapter_id, patterns)

    def requests(self) -> tuple[_Names, _Names]:
        """Those that are running, and those that are waiting."""
        running: _Names = []
        waiting: _Names = []
        for job in list(self._jobs.values()):
            names = job.samples[0].prepared.adapter_names if job.samples else ()
            (running if job.request in self._scheduler.running_requests else waiting).append(names)
        return running, waiting

    def is_full(self) -> bool:
        return self._limiter.is_full(self._scheduler.running_requests)

    def pool_usage(self) -> float:
        return self._scheduler.pages.num_in_use / self._scheduler.pages.num_pages

    def check_upload(self, upload: str, name: str) -> dict[str, Any]:
        """Raises unless the adapter in that hidden folder could be served under that name."""
        adapter = self._parts.adapters.check_upload(upload, name)
        if adapter.adaptation.num_pages >= self._scheduler.pages.num_pages:
            raise refusal(name, "it would leave no room in the pool. Raise --memory")
        return {"name": name, "digest": adapter.digest, "warnings": list(adapter.warnings)}

    def step_timeout(self) -> float:
        """Seconds after which a step counts as hung."""
        parts, config = self._parts, self._parts.config
        longest = min(config.context_length, parts.forward.num_pages * PAGE_TOKENS)
        products = sum(m.in_features * m.out_features for m in (*config.projections, config.head))
        products += 2 * longest * config.num_layers * config.num_heads * config.head_dim
        seconds = 2 * products * parts.max_batch_tokens / (_SLOW_FLOPS * parts.threads)
        is_cpu = parts.forward.pool.pages.is_cpu
        return parts.settings.step_timeout or max(_LEAST_STEP_TIMEOUT, is_cpu * seconds)

    def info(self) -> dict[str, Any]:
        parts, scheduler, stats = self._parts, self._scheduler, self.stats
        kernels, pages = parts.forward.decoder.kernels, scheduler.pages
        adapter_pages, cached_pages = pages.num_adapter_pages, pages.num_cached_pages
        processor = parts.text.tokenizer.processor
        return {
            "model": parts.settings.model,
            "family": parts.config.family,
            "context_length": parts.config.context_length,
            "vocab_size": parts.config.vocab_size,
            "has_chat_template": parts.text.can_chat,
            "takes_images": parts.encoder is not None,
            "image_placeholder": processor.placeholder if processor else None,
            "device": str(kernels.device),
            "ranks": parts.forward.describe(),
            "dtype": str(kernels.dtype).removeprefix("torch."),
            "quantize": parts.settings.quantize,
            "kernels": kernels.name,
            "cuda_graphs": len(parts.forward.graphs or ()),
            "threads": parts.threads,
            "page_bytes": parts.forward.pool.page.num_bytes,
            "pages": pages.num_pages,
            "kv_pages": pages.num_pages - pages.num_free - adapter_pages - cached_pages,
            "cached_pages": cached_pages,
            "adapter_pages": adapter_pages,
            "resident_adapters": pages.num_adapters,
            "host_cache_bytes": parts.adapters.cache.num_bytes,
            "adapter_loads": parts.adapters.cache.num_loads,
            "host_evictions": parts.adapters.cache.num_drops,
            "pool_evictions": pages.num_evictions,
            "image_cache_bytes": parts.encoder.cache.num_bytes if parts.encoder else 0,
            "images_encoded": parts.encoder.num_encoded if parts.encoder else 0,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + len(scheduler.held),
            "held": len(scheduler.held),
            "steps": scheduler.num_steps,
            "preemptions": scheduler.num_preemptions,
            "drafted_tokens": stats.drafted_tokens,
            "accepted_tokens": stats.accepted_tokens,
            "most_adapters_in_a_step": stats.most_adapters_in_a_step,
        }
