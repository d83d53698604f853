"""The engine's loop: take messages, schedule, run, emit. It owns all that changes."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, NamedTuple, Self

from loraplex.adapters.selection import Selection
from loraplex.adapters.store import Claim
from loraplex.engine.assembly import assemble, make_scheduler
from loraplex.engine.intake import Intake, Prepared, read_sampling
from loraplex.engine.request import Output, Request, Update
from loraplex.engine.residents import Residents, needs_of
from loraplex.engine.sample import Sample
from loraplex.errors import (
    InvalidArgumentError,
    LoraplexError,
    StoppedError,
    UnavailableError,
    as_loraplex_error,
    shown,
)
from loraplex.models.runner import Result, run_step
from loraplex.scheduling.scheduler import Piece, Plan, Sequence
from loraplex.settings import Settings

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    """A request, from its arrival to its end."""

    request: Request
    adapter_name: str
    timeout: float
    deadline: float
    claim: Claim = field(default_factory=Claim)
    samples: list[Sample] = field(default_factory=list)  # none until it is prepared


class _Ready(NamedTuple):
    job: _Job
    outcome: Prepared | Exception


class _Abort(NamedTuple):
    request: Request


class _Dropped(NamedTuple):
    """That adapter has left the host cache, so no request will use its copy in the pool."""

    digest: str


class Engine:
    """One base model on one device or, with `tensor_parallel`, on a list such as cuda:0,1.

    `submit`, `abort`, `tokenize`, `adapters` and `info` may be called from any thread. Call
    `step` and `generate` from the thread that made the engine. `sharers` is the number of
    engines on the device, among which the settings' memory and threads are shared out.
    """

    def __init__(self, settings: Settings, device: str = "auto", sharers: int = 1) -> None:
        self._settings = settings
        self._parts = parts = assemble(settings, device, sharers)
        self._intake = Intake(parts)
        self._scheduler = make_scheduler(parts)
        self._inbox: queue.SimpleQueue[_Job | _Ready | _Abort | _Dropped] = queue.SimpleQueue()
        self._door = threading.Lock()
        self._accepted: set[Request] = set()  # the jobs, and those still in the inbox
        self._jobs: dict[Request, _Job] = {}
        self._samples: dict[Sequence, Sample] = {}  # those in the scheduler
        self._residents = Residents(parts.forward)
        self._updates: list[Update] = []
        self._next_deadline = math.inf
        self._most_adapters = self._num_drafted = self._num_right = 0
        parts.adapters.store.on_drop = lambda digest: self._inbox.put(_Dropped(digest))
        if parts.encoder:
            parts.encoder.engine_is_busy = lambda: bool(self._samples)
        try:
            for selection in parts.adapters.pin(settings.pin):
                self._pin(selection)
        except BaseException:
            self.close()
            raise

    def submit(self, request: Request) -> None:
        """Raises for bad sampling keys, or when full. Other faults come in the request's update."""
        sampling, name = read_sampling(request)
        name = self._parts.adapters.canonical(name)
        with self._door:
            if request in self._accepted:
                raise InvalidArgumentError("that Request object is already in the engine")
            if self._is_full():
                raise UnavailableError(
                    f"{self._settings.max_queue} requests are waiting: try later"
                )
            self._accepted.add(request)
        timeout = sampling.get("timeout_s", self._settings.timeout)
        job = _Job(request, name, timeout, time.monotonic() + timeout)
        self._inbox.put(job)
        self._intake.start(
            request, sampling, name, job.claim, lambda done: self._inbox.put(_Ready(job, done))
        )

    def abort(self, request: Request) -> None:
        """Frees the request's memory before the next step. It gets no more updates."""
        self._inbox.put(_Abort(request))

    def step(self, wait: float = 0.1) -> list[Update]:
        """One forward pass. With nothing to run, it first waits up to `wait` seconds for work.

        Raises UnavailableError, now and from then on, if a rank has died.
        """
        self._read_inbox(0 if self._samples else wait)
        self._parts.forward.tend()
        self._expire()
        plan = self._scheduler.schedule()
        try:
            self._run(plan)
        except StoppedError:
            raise
        except Exception as error:
            log.exception("a step failed")
            self._scheduler.distrust(plan)
            for piece in plan.pieces:
                if sample := self._samples.get(piece.sequence):
                    self._fail(self._jobs[sample.prepared.request], error)
        updates, self._updates = self._updates, []
        return updates

    def generate(self, requests: Iterable[Request]) -> list[list[Output]]:
        """Runs the requests together, and returns each one's samples. Raises the first error."""
        samples: dict[Request, dict[int, Output]] = {request: {} for request in requests}
        unfinished, unsent = set(samples), list(reversed(samples))
        try:
            while unfinished:
                while unsent and not self._is_full():
                    self.submit(unsent.pop())
                for update in self.step():
                    if update.error:
                        raise update.error
                    for output in update.outputs:
                        whole = samples[update.request].setdefault(output.index, output)
                        if whole is not output:
                            whole.extend(output)
                    if update.final:
                        unfinished.remove(update.request)
        finally:
            for request in unfinished:
                self.abort(request)
            self._read_inbox(0)
        return [[outputs[i] for i in sorted(outputs)] for outputs in samples.values()]

    def tokenize(self, request: Request) -> list[int]:
        return self._intake.tokenize(request)

    def adapters(self) -> list[dict[str, Any]]:
        return self._parts.adapters.describe(self._residents)

    def info(self) -> dict[str, Any]:
        parts, scheduler, pages = self._parts, self._scheduler, self._scheduler.pages
        kernels = parts.forward.decoder.kernels
        adapter_pages, cached_pages = pages.num_adapter_pages, pages.num_cached_pages
        return {
            "model": self._settings.model,
            "family": parts.config.family,
            "context_length": parts.config.context_length,
            "vocab_size": parts.config.vocab_size,
            "has_chat_template": parts.text.can_chat,
            "takes_images": parts.encoder is not None,
            "device": str(kernels.device),
            "ranks": parts.forward.describe(),
            "dtype": str(kernels.dtype).removeprefix("torch."),
            "kernels": kernels.name,
            "cuda_graphs": len(parts.forward.graphs or ()),
            "threads": parts.threads,
            "page_bytes": parts.forward.pool.page.num_bytes,
            "pages": pages.num_pages,
            "kv_pages": pages.num_pages - pages.num_free - adapter_pages - cached_pages,
            "cached_pages": cached_pages,
            "adapter_pages": adapter_pages,
            "host_cache_bytes": parts.adapters.store.num_bytes,
            "adapter_loads": parts.adapters.store.num_loads,
            "image_cache_bytes": parts.encoder.cache.num_bytes if parts.encoder else 0,
            "images_encoded": parts.encoder.num_encoded if parts.encoder else 0,
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting) + len(scheduler.held),
            "held": len(scheduler.held),
            "steps": scheduler.num_steps,
            "preemptions": scheduler.num_preemptions,
            "drafted_tokens": self._num_drafted,
            "accepted_tokens": self._num_right,
            "most_adapters_in_a_step": self._most_adapters,
        }

    def close(self) -> None:
        """Ends the worker threads, and the other ranks."""
        self._intake.close()
        self._parts.forward.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _is_full(self) -> bool:
        return (
            len(self._accepted) - self._scheduler.num_running_requests >= self._settings.max_queue
        )

    def _read_inbox(self, wait: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                message, wait = self._inbox.get(timeout=wait), 0
                if isinstance(message, _Job):
                    self._jobs[message.request] = message
                    self._next_deadline = min(self._next_deadline, message.deadline)
                elif isinstance(message, _Abort):
                    if job := self._jobs.get(message.request):
                        self._drop(job)
                elif isinstance(message, _Dropped):
                    self._scheduler.pages.discard(message.digest)
                elif self._jobs.get(message.job.request) is message.job:
                    self._start(message.job, message.outcome)

    def _start(self, job: _Job, outcome: Prepared | Exception) -> None:
        if isinstance(outcome, Exception):
            self._fail(job, outcome)
            return
        try:
            job.samples = [
                Sample(outcome, index, self._settings) for index in range(outcome.params.n)
            ]
        except Exception as error:  # a sample decodes with a tokenizer that an adapter may bring
            self._fail(job, error)
        for sample in job.samples:
            self._samples[sample.sequence] = sample
            self._scheduler.add(sample.sequence)

    def _expire(self) -> None:
        now = time.monotonic()
        if now < self._next_deadline:
            return
        for job in [job for job in self._jobs.values() if job.deadline <= now]:
            message = f"the request passed its deadline of {job.timeout:g} s (timeout_s)"
            self._fail(job, UnavailableError(message))
        self._next_deadline = min((job.deadline for job in self._jobs.values()), default=math.inf)

    def _run(self, plan: Plan) -> None:
        for digest in plan.evicted:
            self._residents.forget(digest)
        if not plan.pieces:
            return
        works = [self._samples[p.sequence].works(p, self._residents) for p in plan.pieces]
        flat = [work for own in works for work in own]
        for sequence in plan.early:
            if selection := self._samples[sequence].prepared.selection:
                self._residents.place_ahead(selection, sequence.adapter_pages)
        results = iter(run_step(self._parts.forward, flat))
        num_adapters = len({work.run.adapter for work in flat} - {None})
        self._most_adapters = max(self._most_adapters, num_adapters)
        for piece, own in zip(plan.pieces, works, strict=True):
            self._advance(piece, [next(results) for _ in own])

    def _advance(self, piece: Piece, results: list[Result]) -> None:
        if (sample := self._samples.get(piece.sequence)) is None:
            return  # another sample of its request failed
        job, known = self._jobs[sample.prepared.request], results[: len(results) - len(piece.draft)]
        if not all(result.sound for result in known):
            source = f"adapter {shown(job.adapter_name)}" if job.adapter_name else "the model"
            self._fail(job, LoraplexError(f"{source} gave logits that are not finite"))
            return
        if num_right := sample.advance(results, piece.draft):
            self._scheduler.accept(piece.sequence, num_right)
        self._num_drafted += len(piece.draft)
        self._num_right += num_right
        if known[-1].token_id is not None:
            self._emit(job, sample)

    def _pin(self, selection: Selection) -> None:
        pages, needs = self._scheduler.pages, [n._replace(pinned=True) for n in needs_of(selection)]
        if not pages.has_room(1, needs):
            raise InvalidArgumentError(
                "the pinned adapters leave no room in the pool: raise --memory"
            )
        self._residents.get(selection, pages.hold(needs))
        pages.release(needs)

    def _emit(self, job: _Job, sample: Sample) -> None:
        if sample.finished:
            self._retire(sample)
        final = all(sibling.finished for sibling in job.samples)
        if final:
            self._drop(job)
        if job.request.stream or final:
            samples = [sample] if job.request.stream else job.samples
            self._updates.append(Update(job.request, [s.take_output() for s in samples], final))

    def _fail(self, job: _Job, error: Exception) -> None:
        self._drop(job)
        self._updates.append(Update(job.request, (), True, as_loraplex_error(error)))

    def _drop(self, job: _Job) -> None:
        del self._jobs[job.request]
        self._accepted.discard(job.request)
        for sample in job.samples:
            self._retire(sample)
        self._intake.release(job.claim)

    def _retire(self, sample: Sample) -> None:
        if self._samples.pop(sample.sequence, None):
            self._scheduler.remove(sample.sequence)
