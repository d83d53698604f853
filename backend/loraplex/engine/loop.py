"""The engine's loop: take messages, schedule, run, emit. It owns all that changes."""

import contextlib
import math
import queue
import time
from collections.abc import Iterable
from types import TracebackType
from typing import Any, NamedTuple, Self

from loraplex.adapters.selection import Selection
from loraplex.engine.assembly import assemble, make_scheduler
from loraplex.engine.door import Door
from loraplex.engine.inspector import Inspector
from loraplex.engine.intake import Intake, Prepared, read_sampling
from loraplex.engine.isolation import Pieces, compute
from loraplex.engine.job import Job
from loraplex.engine.request import Output, Request, Update
from loraplex.engine.residents import Residents, needs_of
from loraplex.engine.sample import Sample
from loraplex.errors import (
    CancelledError,
    InvalidArgumentError,
    LoraplexError,
    UnavailableError,
    as_loraplex_error,
    shown,
)
from loraplex.models.runner import Result, run_step
from loraplex.scheduling.scheduler import Piece, Plan, Sequence
from loraplex.settings import Settings


class _Ready(NamedTuple):
    job: Job
    outcome: Prepared | Exception


class _Abort(NamedTuple):
    request: Request
    error: LoraplexError | None = None  # to end it with, if it is not its caller who left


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
        self._inbox: queue.SimpleQueue[Job | _Ready | _Abort | _Dropped] = queue.SimpleQueue()
        self._door = Door(settings.max_queue, settings.weight)
        self._jobs: dict[Request, Job] = {}
        self._samples: dict[Sequence, Sample] = {}  # those in the scheduler
        self._residents = Residents(parts.forward)
        self._updates: list[Update] = []
        self._next_deadline = math.inf
        # For the server, and no part of the public API.
        self.inspector = Inspector(
            parts, self._intake, self._scheduler, self._residents, self._jobs, self._door
        )
        self._tally = self.inspector.tally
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
        name = self._parts.adapters.canonical(name, request.adapter_patterns)
        tenant = self._door.tenant_of(name)
        running = self._scheduler.running_requests
        try:
            if name and self._door.is_full(running):  # or a misspelt name could shed a request
                self._parts.adapters.require(name, request.adapter_patterns)
            shed = self._door.enter(request, tenant, running)
        except LoraplexError as error:
            self._tally.note_refusal(error.code)
            raise
        if shed:
            self._inbox.put(_Abort(shed, self._door.full_error()))
        job = Job(request, name, tenant, sampling.get("timeout_s", self._settings.timeout))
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
        self._run(self._scheduler.schedule())
        updates, self._updates = self._updates, []
        return updates

    def generate(self, requests: Iterable[Request]) -> list[list[Output]]:
        """Runs the requests together, and returns each one's samples. Raises the first error."""
        samples: dict[Request, dict[int, Output]] = {request: {} for request in requests}
        unfinished, unsent = set(samples), list(reversed(samples))
        try:
            while unfinished:
                while unsent and not self._door.is_full(self._scheduler.running_requests):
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
        return self.inspector.adapters()

    def info(self) -> dict[str, Any]:
        return self.inspector.info()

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

    def _read_inbox(self, wait: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                message, wait = self._inbox.get(timeout=wait), 0
                if isinstance(message, Job):
                    self._jobs[message.request] = message
                    self._next_deadline = min(self._next_deadline, message.deadline)
                elif isinstance(message, _Abort):
                    job = self._jobs.get(message.request)
                    if job and message.error:
                        self._fail(job, message.error)
                    elif job:
                        self._drop(job, CancelledError.code)
                elif isinstance(message, _Dropped):
                    self._scheduler.pages.discard(message.digest)
                elif self._jobs.get(message.job.request) is message.job:
                    self._start(message.job, message.outcome)

    def _start(self, job: Job, outcome: Prepared | Exception) -> None:
        if isinstance(outcome, Exception):
            self._fail(job, outcome)
            return
        try:
            job.samples = [
                Sample(outcome, index, self._settings, job.tenant)
                for index in range(outcome.params.n)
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
        start = time.monotonic()
        for sequence in plan.early:
            if selection := self._samples[sequence].prepared.selection:
                with contextlib.suppress(RuntimeError):  # its own step will try again, and fail
                    self._residents.place_ahead(selection, sequence.adapter_pages)
        outcomes = compute(plan, self._compute, self._scheduler, self._parts.forward)
        for piece, outcome in zip(plan.pieces, outcomes, strict=True):
            if (sample := self._samples.get(piece.sequence)) is None:
                continue  # another sample of its request failed
            if outcome is None:
                self._scheduler.preempt(piece.sequence)
            elif isinstance(outcome, Exception):
                self._fail(self._jobs[sample.prepared.request], outcome)
            else:
                self._advance(sample, piece, outcome)
        num_adapters = len({piece.sequence.adapters for piece in plan.pieces} - {()})
        self._tally.note_step(time.monotonic() - start, num_adapters)

    def _compute(self, pieces: Pieces) -> list[list[Result]]:
        works = [self._samples[piece.sequence].works(piece, self._residents) for piece in pieces]
        results = iter(run_step(self._parts.forward, [work for own in works for work in own]))
        return [[next(results) for _ in own] for own in works]

    def _advance(self, sample: Sample, piece: Piece, results: list[Result]) -> None:
        job, known = self._jobs[sample.prepared.request], results[: len(results) - len(piece.draft)]
        if not all(result.sound for result in known):
            self._scheduler.distrust(piece, wholly=True)
            source = f"adapter {shown(job.adapter_name)}" if job.adapter_name else "the model"
            self._fail(job, LoraplexError(f"{source} gave logits that are not finite"))
            return
        try:
            num_right = sample.advance(results, piece.draft)
        except Exception as error:  # its grammar or its adapter's tokenizer, and no other's
            self._fail(job, error)
            return
        if num_right:
            self._scheduler.accept(piece.sequence, num_right)
        self._tally.drafted_tokens += len(piece.draft)
        self._tally.accepted_tokens += num_right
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

    def _emit(self, job: Job, sample: Sample) -> None:
        if job.first_token is None:
            job.first_token = time.monotonic()
            self._door.spare(job.request)
        if sample.finished:
            self._retire(sample)
        final = all(sibling.finished for sibling in job.samples)
        if final:
            self._drop(job, "ok")
        if job.request.stream or final:
            samples = [sample] if job.request.stream else job.samples
            self._updates.append(Update(job.request, [s.take_output() for s in samples], final))

    def _fail(self, job: Job, error: Exception) -> None:
        failure = as_loraplex_error(error)
        self._drop(job, failure.code)
        self._updates.append(Update(job.request, (), True, failure))

    def _drop(self, job: Job, outcome: str) -> None:
        self._tally.events.append(job.ended(outcome))
        del self._jobs[job.request]
        self._door.leave(job.request)
        for sample in job.samples:
            self._retire(sample)
        self._intake.release(job.claim)

    def _retire(self, sample: Sample) -> None:
        if self._samples.pop(sample.sequence, None):
            self._scheduler.remove(sample.sequence)
