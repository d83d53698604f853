"""The engine's loop, which owns all state that changes. Other threads reach it through its inbox.

The caller drives it, by calling `step`. Under Triton, that is `Instance._run` in serving/.

A request's way:

1. `submit` checks its sampling keys, gives it a place in the queue, and starts the intake.
2. The intake (inputs/intake.py) prepares it on worker threads, and posts the result to the inbox.
3. `_start_samples` takes it from the backlog, and gives the scheduler a sequence for each sample.
4. `_run` computes each batch that the scheduler chooses. `_advance` gives a sample its token.
5. `_emit` posts an `Update` to the caller's mailbox. After the last one, `_drop` frees everything.
"""

import contextlib
import math
import queue
import time
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch

from loraplex.adapters.selection import Selection
from loraplex.engine.assembly import assemble
from loraplex.engine.backlog import Backlog
from loraplex.engine.computation import Computation
from loraplex.engine.cost_meter import CostMeter
from loraplex.engine.inspector import Inspector
from loraplex.engine.mailboxes import Mailbox, Mailboxes
from loraplex.engine.outputs import Update
from loraplex.engine.queue_limiter import QueueLimiter
from loraplex.engine.reading import Reading
from loraplex.engine.request_state import RequestState
from loraplex.engine.resident_adapters import ResidentAdapters, needs_of
from loraplex.engine.run_ahead import RunAhead
from loraplex.engine.sample import Sample
from loraplex.engine.stats import EngineStats
from loraplex.engine.step_faults import Items, run_isolating_faults
from loraplex.inputs.checks import read_sampling
from loraplex.inputs.prepared import PreparedRequest
from loraplex.inputs.request import Request
from loraplex.runner.step import Work, launch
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

# Between two steps, the most CPU time for making one tenant's samples.
_START_SECONDS = 0.01
# A tenant may hold this many samples beyond each request's first, or the step's budget if more.
_LEAST_MAX_SAMPLES = 1024
# A request with at most this max_tokens may take the last room in the host cache.
_BRIEF_TOKENS = 128


class _IntakeDone(NamedTuple):
    state: RequestState
    outcome: PreparedRequest | Exception


class _Abort(NamedTuple):
    request: Request
    error: LoraplexError | None = None  # to end it with, if it is not its caller who left
    mailbox: Mailbox | None = None  # if given, the request is ended only if it reports there


class _AdapterDropped(NamedTuple):
    """That adapter has left the host cache, so no request will use its copy in the pool."""

    digest: str


_Message = RequestState | _IntakeDone | _Abort | _AdapterDropped  # the first is an arrival


class EngineLoop:
    """Any thread may call the public methods. The private ones run on the thread that steps."""

    def __init__(self, settings: Settings, device: str, sharers: int) -> None:
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._states: dict[Request, RequestState] = {}
        self._samples: dict[Sequence, Computation] = {}  # those in the scheduler
        self._next_deadline = math.inf
        parts = assemble(
            settings,
            device,
            sharers,
            on_adapter_dropped=lambda digest: self._inbox.put(_AdapterDropped(digest)),
            is_busy=lambda: bool(self._samples),
        )
        self._intake, self._scheduler, self._runner = parts.intake, parts.scheduler, parts.runner
        self._settings, self._threads = parts.settings, parts.threads
        self._limiter = QueueLimiter(settings.max_queue, settings.weight)
        self._backlog = Backlog(max(_LEAST_MAX_SAMPLES, parts.scheduler.max_batch_tokens))
        self._residents = ResidentAdapters(parts.runner, parts.intake.adapters.cache)
        self._ahead = RunAhead(parts.runner, parts.scheduler, self._samples)
        self._meter = CostMeter(parts.scheduler.shares, parts.runner.rank.kernels.device)
        self._stats = EngineStats()
        self.mailboxes = Mailboxes(self._prepare_thread)
        self.inspector = Inspector(parts, self._residents, self._states, self._limiter, self._stats)
        try:
            is_plain_gpu = parts.runner.side_stream and not parts.spec.state
            if is_plain_gpu and "run-ahead" not in settings.disable:
                self._ahead.turn_on()
            for selection in parts.intake.adapters.pin(settings.pin):
                self._pin(selection)
        except BaseException:
            self.close()
            raise

    def submit(self, request: Request, mailbox: Mailbox) -> None:
        """Raises for bad sampling keys, or when the queue is full. Other faults come as updates."""
        adapters, running = self._intake.adapters, self._scheduler.running_requests
        sampling, name = read_sampling(request)
        name = adapters.canonical(name, request.adapter_patterns)
        tenant = self._limiter.tenant_of(name, request)
        try:
            if name and self._limiter.is_full(running):  # or a misspelt name could shed a request
                adapters.resolver.resolve(name, request.adapter_patterns)
            shed = self._limiter.enter(request, tenant, running)
        except LoraplexError as error:
            self._stats.note_refusal(error.code)
            raise
        if shed:
            self._inbox.put(_Abort(shed, self._limiter.full_error()))
        timeout = sampling.get("timeout_s", self._settings.timeout)
        state = RequestState(request, name, tenant, timeout, mailbox)
        state.lease.is_brief = sampling.get("max_tokens", math.inf) <= _BRIEF_TOKENS
        self._inbox.put(state)
        self._intake.start(
            request, sampling, name, state.lease, lambda x: self._inbox.put(_IntakeDone(state, x))
        )

    def step(self, mailbox: Mailbox, wait: float) -> list[Update]:
        """Runs a step, or waits for the one that another thread is running. Empties the mailbox."""

        def work() -> None:
            self._read_inbox(0 if self._samples or mailbox or self._backlog.tenants() else wait)
            self._runner.between_steps()
            self._expire()
            self._start_samples()
            self._run(self._scheduler.schedule())

        self.mailboxes.take_turn(work)
        return self.mailboxes.collect(mailbox)

    def abort(self, request: Request) -> None:
        """Ends the request before the next step."""
        self._inbox.put(_Abort(request))

    def abort_now(self, requests: Iterable[Request], mailbox: Mailbox) -> None:
        """Ends those of the requests that report to that mailbox, and returns when they have."""
        for request in requests:
            self._inbox.put(_Abort(request, mailbox=mailbox))
        # Twice, since the first may only wait out a step that has already read the inbox.
        for _ in range(2):
            self.mailboxes.take_turn(partial(self._read_inbox, 0))

    def close(self) -> None:
        self._intake.close()
        self._runner.close()

    def _prepare_thread(self) -> None:
        """The CUDA device and OpenMP's threads belong to a thread."""
        use_threads(self._threads)
        if (device := self._runner.pool.pages.device).type == "cuda":
            torch.cuda.set_device(device)

    def _read_inbox(self, wait: float) -> None:
        """Handles every message. If there is none, first waits up to `wait` seconds for one."""
        with contextlib.suppress(queue.Empty):
            while True:
                message, wait = self._inbox.get(timeout=wait), 0
                if isinstance(message, RequestState):
                    self._states[message.request] = message
                    self._next_deadline = min(self._next_deadline, message.deadline)
                elif isinstance(message, _Abort):
                    self._abort(*message)
                elif isinstance(message, _AdapterDropped):
                    self._scheduler.pages.discard(message.digest)
                elif self._states.get(message.state.request) is message.state:
                    self._enqueue(message.state, message.outcome)

    def _abort(self, request: Request, error: Exception | None, mailbox: Mailbox | None) -> None:
        if error is None and mailbox is None:
            self.mailboxes.discard(request)
        state = self._states.get(request)
        if state is None or (mailbox is not None and mailbox is not state.mailbox):
            return
        if error:
            self._fail(state, error)
        elif mailbox is None and state.mailbox is not self.mailboxes.submitted:
            self._fail(state, CancelledError("the request was aborted"))  # `generate` waits for it
        else:
            self._drop(state, CancelledError.code)

    def _enqueue(self, state: RequestState, outcome: PreparedRequest | Exception) -> None:
        if isinstance(outcome, Exception):
            self._fail(state, outcome)
        else:
            state.prepared = outcome
            self._backlog.add(state)

    def _start_samples(self) -> None:
        """Makes each tenant's samples a few at a time, since a grammar's first mask may be slow."""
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

    def _start_sample(self, state: RequestState, index: int) -> None:
        if index == len(state.samples):
            try:
                prepared, more = state.prepared, (self._settings, state.tenant)
                state.samples.append(
                    Reading(prepared, *more) if prepared.readout else Sample(prepared, index, *more)
                )
            except Exception as error:  # it decodes with a tokenizer that an adapter may bring
                self._fail(state, error)
                return
        sample = state.samples[index]
        if index == 0 and state.prepared.params.prompt_logprobs is not None:
            sample.sequence.num_scored = len(state.prepared.prompt)
        sample.sequence.state_pages = self._intake.capacity.state_pages
        if not sample.finished:
            self._samples[sample.sequence] = sample
            self._scheduler.add(sample.sequence)

    def _expire(self) -> None:
        now = time.monotonic()
        if now < self._next_deadline:
            return
        for state in [state for state in self._states.values() if state.deadline <= now]:
            message = f"the request passed its deadline of {state.timeout:g} s (timeout_s)"
            self._fail(state, UnavailableError(message))
        self._next_deadline = min(
            (state.deadline for state in self._states.values()), default=math.inf
        )

    def _run(self, batch: ScheduledBatch) -> None:
        for digest in batch.evicted:
            self._residents.forget(digest)
        if not batch.items:
            return
        start = time.monotonic()
        for sequence in batch.early:
            if selection := self._samples[sequence].prepared.selection:
                with contextlib.suppress(RuntimeError):  # its own step will try again, and fail
                    self._residents.place_ahead(selection, sequence.adapter_pages)
        outcomes = run_isolating_faults(batch, self._compute, self._scheduler, self._runner)
        for item, outcome in zip(batch.items, outcomes, strict=True):
            if (sample := self._samples.get(item.sequence)) is None:
                continue  # another sample of its request failed
            self._meter.charge_to(item.sequence.tenant)
            if outcome is None:
                self._scheduler.preempt(item.sequence)
            elif isinstance(outcome, Exception):
                self._fail(self._states[sample.prepared.request], outcome)
            else:
                self._advance(sample, item, outcome)
        self._meter.end(self._scheduler.forward_cost(batch))
        num_adapters = len({item.sequence.adapters for item in batch.items} - {()})
        self._stats.note_step(time.monotonic() - start, num_adapters)

    def _compute(self, items: Items) -> list[list[Work]]:
        """Returns each item's works, whose heads hold the results."""
        begun, steps = self._ahead.take(items)
        works = [
            begun.get(item.sequence) or self._samples[item.sequence].works(item, self._residents)
            for item in items
        ]
        pairs = zip(items, works, strict=True)
        new = [work for item, own in pairs if item.sequence not in begun for work in own]
        with self._meter.step(items, works):
            if new:
                steps.append(launch(self._runner, new, self._meter.heads))
            self._ahead.launch_after(items, works)
            with self._meter.collecting():
                for step in steps:
                    step.collect()
        return works

    def _advance(self, sample: Computation, item: ScheduledTokens, works: list[Work]) -> None:
        state, num_before = self._states[sample.prepared.request], sample.num_generated
        if not all(work.is_finite for work in works[: len(works) - len(item.draft)]):
            self._scheduler.distrust(item, wholly=True)
            source = f"adapter {shown(state.adapter_name)}" if state.adapter_name else "the model"
            self._fail(state, LoraplexError(f"{source} gave logits that are not finite"))
            return
        try:
            num_right = sample.advance(works, item.draft)
        except Exception as error:  # its grammar or its adapter's tokenizer, and no other's
            self._fail(state, error)
            return
        if num_right:
            self._scheduler.accept(item.sequence, num_right)
        self._stats.drafted_tokens += len(item.draft)
        self._stats.accepted_tokens += num_right
        if sample.num_generated > num_before or sample.finished:
            self._emit(state, sample)

    def _pin(self, selection: Selection) -> None:
        pages, needs = self._scheduler.pages, [n._replace(pinned=True) for n in needs_of(selection)]
        if not pages.has_room(1, needs):
            raise InvalidArgumentError(
                "the pinned adapters leave no room in the pool: raise --memory"
            )
        self._residents.get(selection, pages.hold(needs))
        pages.release(needs)

    def _emit(self, state: RequestState, sample: Computation) -> None:
        if state.first_token is None:
            state.first_token = time.monotonic()
            self._limiter.spare(state.request)
        if sample.finished:
            self._retire(sample)
            state.num_finished += 1
        if final := state.num_finished == state.prepared.params.n:
            self._drop(state, "ok")
        elif self._backlog.takes_back(state, sample.num_generated):
            for sibling in state.samples:
                self._retire(sibling)
        if state.request.stream or final:
            samples = [sample] if state.request.stream else state.samples
            outputs = [each.take_output() for each in samples]
            self.mailboxes.post(state.mailbox, Update(state.request, outputs, final))

    def _fail(self, state: RequestState, error: Exception) -> None:
        failure = as_loraplex_error(error)
        self._drop(state, failure.code)
        self.mailboxes.post(state.mailbox, Update(state.request, (), True, failure))

    def _drop(self, state: RequestState, outcome: str) -> None:
        self._stats.events.append(state.ended(outcome))
        del self._states[state.request]
        self._limiter.leave(state.request)
        self._backlog.remove(state)
        for sample in state.samples:
            self._retire(sample)
        self._intake.release(state.lease)

    def _retire(self, sample: Computation) -> None:
        if self._samples.pop(sample.sequence, None):
            self._scheduler.remove(sample.sequence)
