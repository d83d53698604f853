"""The engine's loop: take messages, schedule, run, emit. It owns all that changes."""

import contextlib
import math
import queue
import time
from collections import deque
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self, overload

import torch

from loraplex.adapters.selection import Selection
from loraplex.engine.answers import Answers
from loraplex.engine.assembly import assemble, make_scheduler
from loraplex.engine.backlog import Backlog
from loraplex.engine.cost_meter import CostMeter, costs_of
from loraplex.engine.inspector import Inspector
from loraplex.engine.intake import Intake, PreparedRequest, read_sampling
from loraplex.engine.mailboxes import Mailbox, Mailboxes
from loraplex.engine.queue_limiter import QueueLimiter
from loraplex.engine.request_state import RequestState
from loraplex.engine.resident_adapters import ResidentAdapters, needs_of
from loraplex.engine.sample import Sample
from loraplex.engine.step_faults import Pieces, compute
from loraplex.inputs.request import Output, Request, Update
from loraplex.runner.step import Result, run_step
from loraplex.runtime.errors import (
    CancelledError,
    InvalidArgumentError,
    LoraplexError,
    UnavailableError,
    as_loraplex_error,
    shown,
)
from loraplex.runtime.settings import Settings
from loraplex.runtime.threads import use_threads
from loraplex.scheduling.scheduler import ScheduledBatch, ScheduledTokens, Sequence
from loraplex.scheduling.shares import Shares

# Between two steps, the most CPU time for making one tenant's samples.
_START_SECONDS = 0.01
_LEAST_MAX_SAMPLES, _BRIEF_TOKENS = 1024, 128


class _Ready(NamedTuple):
    job: RequestState
    outcome: PreparedRequest | Exception


class _Abort(NamedTuple):
    request: Request
    error: LoraplexError | None = None  # to end it with, if it is not its caller who left
    mailbox: Mailbox | None = None  # if given, the request is ended only if it reports there


class _Dropped(NamedTuple):
    """That adapter has left the host cache, so no request will use its copy in the pool."""

    digest: str


class Engine:
    """One base model on one device or, with `tensor_parallel`, on a list such as cuda:0,1.

    Its methods may be called from any thread, and steps run one at a time. `sharers` is the
    number of engines on the device, among which the settings' memory and threads are shared out.
    """

    def __init__(self, settings: Settings, device: str = "auto", sharers: int = 1) -> None:
        self._settings = settings
        self._parts = parts = assemble(settings, device, sharers)
        self._intake = Intake(parts)
        self._scheduler = make_scheduler(parts)
        self._scheduler.shares = Shares(costs_of(parts), parts.max_batch_tokens)
        self._meter = CostMeter(parts.forward, self._scheduler.shares)
        self._backlog = Backlog(max(_LEAST_MAX_SAMPLES, parts.max_batch_tokens))
        self._inbox: queue.SimpleQueue[RequestState | _Ready | _Abort | _Dropped] = (
            queue.SimpleQueue()
        )
        self._limiter = QueueLimiter(settings.max_queue, settings.weight)
        self._jobs: dict[Request, RequestState] = {}
        self._samples: dict[Sequence, Sample] = {}  # those in the scheduler
        self._residents = ResidentAdapters(parts.forward)
        self._mailboxes = Mailboxes(self._prepare_thread)
        self._next_deadline = math.inf
        # For the server, and no part of the public API.
        self.inspector = Inspector(
            parts, self._intake, self._scheduler, self._residents, self._jobs, self._limiter
        )
        self._stats = self.inspector.stats
        parts.adapters.cache.on_drop = lambda digest: self._inbox.put(_Dropped(digest))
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
        self._submit(request, self._mailboxes.submitted)

    def _submit(self, request: Request, mailbox: Mailbox) -> None:
        sampling, name = read_sampling(request)
        name = self._parts.adapters.canonical(name, request.adapter_patterns)
        tenant = self._limiter.tenant_of(name)
        running = self._scheduler.running_requests
        try:
            if name and self._limiter.is_full(running):  # or a misspelt name could shed a request
                self._parts.adapters.require(name, request.adapter_patterns)
            shed = self._limiter.enter(request, tenant, running)
        except LoraplexError as error:
            self._stats.note_refusal(error.code)
            raise
        if shed:
            self._inbox.put(_Abort(shed, self._limiter.full_error()))
        timeout = sampling.get("timeout_s", self._settings.timeout)
        job = RequestState(request, name, tenant, timeout, mailbox)
        job.lease.is_brief = sampling.get("max_tokens", math.inf) <= _BRIEF_TOKENS
        self._inbox.put(job)
        self._intake.start(
            request, sampling, name, job.lease, lambda done: self._inbox.put(_Ready(job, done))
        )

    def abort(self, request: Request) -> None:
        """Frees the request's memory before the next step. It gets no more updates."""
        self._inbox.put(_Abort(request))

    def step(self, wait: float = 0.1) -> list[Update]:
        """One forward pass. With nothing to run, it first waits up to `wait` seconds for work.

        Returns the news of the requests from `submit`, with any that came while `generate` ran.
        Raises UnavailableError, now and from then on, if a rank has died.
        """
        return self._step(self._mailboxes.submitted, wait)

    @overload
    def generate(
        self, requests: Iterable[Request], *, return_exceptions: Literal[False] = False
    ) -> list[list[Output]]: ...

    @overload
    def generate(
        self, requests: Iterable[Request], *, return_exceptions: bool
    ) -> list[list[Output] | LoraplexError]: ...

    def generate(self, requests: Iterable[Request], *, return_exceptions: bool = False) -> Any:
        """Runs the requests together, and returns each one's samples.

        The first error ends them all and is raised. With `return_exceptions`, an error takes the
        place of its request's samples, and the other requests go on.
        """
        requests, mailbox = list(requests), deque[Update]()
        answers = Answers(requests, keeps_errors=return_exceptions)
        unsent = list(reversed(answers.unfinished))
        try:
            while answers.unfinished:
                while unsent and not self._limiter.is_full(self._scheduler.running_requests):
                    try:
                        self._submit(unsent[-1], mailbox)
                    except UnavailableError:  # another thread took the last place
                        break
                    except LoraplexError as error:
                        answers.take(Update(unsent[-1], (), True, error))
                    unsent.pop()
                for update in self._step(mailbox, 0.1) if answers.unfinished else ():
                    answers.take(update)
        finally:
            for request in answers.unfinished:
                self._inbox.put(_Abort(request, mailbox=mailbox))
            # Twice, since the first may only wait out a turn that has already read the inbox.
            for _ in range(2 if answers.unfinished else 0):
                self._mailboxes.take_turn(lambda: self._read_inbox(0))
        return [answers.of(request) for request in requests]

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

    def _prepare_thread(self) -> None:
        """The CUDA device and OpenMP's threads belong to a thread."""
        use_threads(self._parts.threads)
        if (device := self._parts.forward.pool.pages.device).type == "cuda":
            torch.cuda.set_device(device)

    def _step(self, mailbox: Mailbox, wait: float) -> list[Update]:
        def work() -> None:
            self._read_inbox(0 if self._samples or mailbox or self._backlog.tenants() else wait)
            self._parts.forward.tend()
            self._expire()
            self._start_samples()
            self._run(self._scheduler.schedule())

        self._mailboxes.take_turn(work)
        return self._mailboxes.collect(mailbox)

    def _read_inbox(self, wait: float) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                message, wait = self._inbox.get(timeout=wait), 0
                if isinstance(message, RequestState):
                    self._jobs[message.request] = message
                    self._next_deadline = min(self._next_deadline, message.deadline)
                elif isinstance(message, _Abort):
                    self._abort(*message)
                elif isinstance(message, _Dropped):
                    self._scheduler.pages.discard(message.digest)
                elif self._jobs.get(message.job.request) is message.job:
                    self._start(message.job, message.outcome)

    def _abort(self, request: Request, error: Exception | None, mailbox: Mailbox | None) -> None:
        if error is None and mailbox is None:
            self._mailboxes.discard(request)
        job = self._jobs.get(request)
        if job is None or (mailbox is not None and mailbox is not job.mailbox):
            return
        if error:
            self._fail(job, error)
        elif mailbox is None and job.mailbox is not self._mailboxes.submitted:
            self._fail(job, CancelledError("the request was aborted"))  # `generate` waits for it
        else:
            self._drop(job, CancelledError.code)

    def _start(self, job: RequestState, outcome: PreparedRequest | Exception) -> None:
        if isinstance(outcome, Exception):
            self._fail(job, outcome)
        else:
            job.prepared = outcome
            self._backlog.add(job)

    def _start_samples(self) -> None:
        """Each tenant's are made a few at a time, since a grammar's first mask may be slow."""
        clock, ledger = self._meter.clock, self._scheduler.shares.prompts
        for tenant in self._backlog.tenants():
            start = now = clock()
            while now - start < _START_SECONDS and not ledger.is_in_debt(tenant):
                if (due := self._backlog.next_sample(tenant)) is None:
                    break
                self._start_sample(*due)
                before, now = now, clock()
                if due[0].prepared.guide:
                    ledger.charge(tenant, self._meter.in_rows(now - before))

    def _start_sample(self, job: RequestState, index: int) -> None:
        if index == len(job.samples):
            try:
                job.samples.append(Sample(job.prepared, index, self._settings, job.tenant))
            except Exception as error:  # it decodes with a tokenizer that an adapter may bring
                self._fail(job, error)
                return
        sample = job.samples[index]
        if index == 0 and job.prepared.params.prompt_logprobs is not None:
            sample.sequence.num_scored = len(job.prepared.prompt)
        if not sample.finished:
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

    def _run(self, plan: ScheduledBatch) -> None:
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
            self._meter.turn_to(piece.sequence.tenant)
            if outcome is None:
                self._scheduler.preempt(piece.sequence)
            elif isinstance(outcome, Exception):
                self._fail(self._jobs[sample.prepared.request], outcome)
            else:
                self._advance(sample, piece, outcome)
        self._meter.end(self._scheduler.forward_cost(plan))
        num_adapters = len({piece.sequence.adapters for piece in plan.pieces} - {()})
        self._stats.note_step(time.monotonic() - start, num_adapters)

    def _compute(self, pieces: Pieces) -> list[list[Result]]:
        works = [self._samples[piece.sequence].works(piece, self._residents) for piece in pieces]
        with self._meter.timing(pieces, works) as forward:
            results = iter(run_step(forward, [work for own in works for work in own]))
        return [[next(results) for _ in own] for own in works]

    def _advance(self, sample: Sample, piece: ScheduledTokens, results: list[Result]) -> None:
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
        self._stats.drafted_tokens += len(piece.draft)
        self._stats.accepted_tokens += num_right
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

    def _emit(self, job: RequestState, sample: Sample) -> None:
        if job.first_token is None:
            job.first_token = time.monotonic()
            self._limiter.spare(job.request)
        if sample.finished:
            self._retire(sample)
            job.num_finished += 1
        if final := job.num_finished == job.prepared.params.n:
            self._drop(job, "ok")
        elif self._backlog.takes_back(job, sample.num_generated):
            for sibling in job.samples:
                self._retire(sibling)
        if job.request.stream or final:
            samples = [sample] if job.request.stream else job.samples
            outputs = [each.take_output() for each in samples]
            self._mailboxes.post(job.mailbox, Update(job.request, outputs, final))

    def _fail(self, job: RequestState, error: Exception) -> None:
        failure = as_loraplex_error(error)
        self._drop(job, failure.code)
        self._mailboxes.post(job.mailbox, Update(job.request, (), True, failure))

    def _drop(self, job: RequestState, outcome: str) -> None:
        self._stats.events.append(job.ended(outcome))
        del self._jobs[job.request]
        self._limiter.leave(job.request)
        self._backlog.remove(job)
        for sample in job.samples:
            self._retire(sample)
        self._intake.release(job.lease)

    def _retire(self, sample: Sample) -> None:
        if self._samples.pop(sample.sequence, None):
            self._scheduler.remove(sample.sequence)
