"""The stages that a request passes before it is scheduled. They run off the engine's thread."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from loraplex.adapters.cache.leases import Lease
from loraplex.adapters.cache.loader import AdapterLoader, Outcome
from loraplex.adapters.selection import Selection
from loraplex.inputs.checks import MAX_SCORES, Capacity, check_vocabulary, fit_max_tokens
from loraplex.inputs.framing import count_virtual, framed
from loraplex.inputs.pictures import Pictures
from loraplex.inputs.prepared import PreparedRequest
from loraplex.inputs.prompts import Prompt, read_prompt
from loraplex.inputs.request import Request, is_long, share_of
from loraplex.inputs.stages import called_back, run_stages
from loraplex.inputs.tasks import readout_for
from loraplex.inputs.thinking_guide import ThinkingGuide
from loraplex.inputs.whole_prompts import read_whole_prompt
from loraplex.inputs.workers import FairWorkers
from loraplex.kernels.interface import Kernels
from loraplex.models.readouts import Classifier, Embedder, Readout, Tasks
from loraplex.models.spec import ModelSpec
from loraplex.multimodal.encoder import Encoder
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.settings import Settings
from loraplex.sampling.params import SamplingParams
from loraplex.text.thinking import Thinking
from loraplex.text.tokenizer import TextRules

if TYPE_CHECKING:
    from loraplex.inputs.grammar import Grammars


@dataclass(eq=False)
class Intake:
    """Turns a `Request` into a `PreparedRequest`. Safe to call from any thread."""

    settings: Settings
    capacity: Capacity
    spec: ModelSpec
    text: TextRules  # the base model's
    tasks: Tasks  # the base model's
    adapters: AdapterLoader
    encoder: Encoder | None
    kernels: Kernels
    threads: int  # the engine's

    def __post_init__(self) -> None:
        # Each kind of slow work has its own threads, so a short text never waits behind it.
        # Slow work also takes a core from the engine, so one tenant gets few of those threads.
        few, many = max(1, self.threads // 4), min(8, max(2, self.threads // 2))
        self._short_workers = FairWorkers("intake", 6 + 2 * few, 1 + few)
        self._long_workers = FairWorkers("long-intake", 1 + few, few)
        self._picture_workers = FairWorkers("pictures", many, many)
        self._grammar_workers = FairWorkers("grammar", 2 + few, few)

    def start(
        self,
        request: Request,
        sampling: Mapping[str, Any],
        name: str,
        lease: Lease,
        report: Callable[[PreparedRequest | Exception], None],
    ) -> None:
        """Starts `_prepare` and returns. `report` gets its result, unless the lease is released
        first. `sampling` and `name` are from `read_sampling`."""
        stages = self._prepare(request, sampling, name, lease)
        run_stages(stages, report, lambda: not lease.released)

    async def _prepare(
        self, request: Request, sampling: Mapping[str, Any], name: str, lease: Lease
    ) -> PreparedRequest:
        """Every stage, in order. Each `await` moves the request to another thread."""
        tenant, limit = share_of(request, name), self.capacity.context_length
        text_workers = self._long_workers if is_long(request) else self._short_workers

        # 1. Bring the adapter into the host cache. It may have its own tokenizer.
        selection = None
        if name:
            await self._short_workers.enter(tenant)
            selection = await self._load_adapter(request, name, lease)

        # 2. Render the chat template, and tokenise.
        await text_workers.enter(tenant)
        own_tasks = selection and selection.terms[0][0].tasks
        readout = readout_for(request.task, own_tasks or self.tasks, name)
        if readout or self.spec.kind == "encoder-decoder":
            prompt, pictures = self._read_whole(request, sampling, selection, readout), None
        elif sampling.get("truncate"):
            raise InvalidArgumentError("truncate is not implemented for a prompt that is continued")
        else:
            prompt, pictures = self._read(request, selection, limit, sampling.get("cache_salt", ""))
        token_ids = prompt.token_ids

        # 3. Decode the pictures, which says how many tokens each one takes.
        if pictures:
            if not pictures.are_cached:
                await self._picture_workers.enter(tenant)
            token_ids = self._expand_pictures(pictures, limit)

        # 4. Check the whole request, before the costly stages.
        vision = self.spec.vision
        is_bidirectional = vision is not None and vision.bidirectional != "none"
        stretches = pictures.rows_in(token_ids) if pictures and is_bidirectional else ()
        prepared = self._check(request, sampling, name, selection, token_ids, readout)
        prepared = replace(prepared, pictures=stretches, read=prompt)
        prepared = self._fit(framed(prepared, self.spec, bool(pictures)), name)

        # 5. Run the pictures through the vision tower.
        if pictures:
            given, marks, points = pictures.encode(token_ids, lease, lambda: not lease.released)
            prepared = replace(prepared, given=given, picture_marks=marks, coordinates=points)

        # 6. Compile the grammar of structured output.
        if prepared.params.is_guided:
            await self._grammar_workers.enter(tenant)
            prepared = self._compile_grammar(prepared)
        return self._with_thinking(prepared) if prepared.params.separate_thinking else prepared

    def release(self, lease: Lease) -> None:
        """Call it when the request ends. That also stops whatever is still being done for it."""
        self.adapters.cache.release(lease)
        if self.encoder:
            self.encoder.release(lease)

    def tokenize(self, request: Request) -> list[int]:
        """Stages 1 to 3, on the calling thread."""
        limit = max(100_000, 4 * self.capacity.context_length)
        prompt, pictures = self._read(request, self._wait_for_adapter(request), limit)
        return self._expand_pictures(pictures, limit) if pictures else prompt.token_ids

    def detokenize(self, request: Request) -> str:
        selection, token_ids = self._wait_for_adapter(request), list(request.input_ids or ())
        check_vocabulary("the list", token_ids, self._vocab_size(selection))
        return self._text(selection).tokenizer.decode(token_ids, special=True)

    def close(self) -> None:
        self.adapters.close()
        if self.encoder:
            self.encoder.close()
        self._short_workers.close()
        self._long_workers.close()
        self._picture_workers.close()
        self._grammar_workers.close()

    async def _load_adapter(self, request: Request, name: str, lease: Lease) -> Selection | None:
        """It may return under the host cache's lock, so move to a worker straight afterwards."""
        fetch = partial(
            self.adapters.fetch, name, lease, patterns=request.adapter_patterns, user=request.user
        )
        outcome: Outcome = await called_back(fetch)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _wait_for_adapter(self, request: Request) -> Selection | None:
        patterns = request.adapter_patterns
        if not (name := self.adapters.canonical(request.adapter, patterns)):
            return None
        lease, outcome = Lease(), Future[Outcome]()
        try:
            self.adapters.fetch(name, lease, outcome.set_result, patterns, request.user)
            if isinstance(selection := outcome.result(self.settings.timeout), Exception):
                raise selection
            return selection
        finally:
            self.release(lease)

    def _read(
        self, request: Request, selection: Selection | None, limit: int, salt: str = ""
    ) -> tuple[Prompt, Pictures | None]:
        text = self._text(selection)
        with self.kernels.spare_cores(int(is_long(request))):
            prompt = read_prompt(text, request, self.settings, limit)
        lacks_pictures = self.spec.lacks_pictures or (self.spec.vision and not self.encoder)
        if lacks_pictures and (prompt.pictures or len(request.chunks or ()) > 1):
            cause = ", since it lacks its processor or its tower" if self.spec.vision else ""
            raise InvalidArgumentError(
                f"this {self.spec.family} model is served for text only{cause}. Send one text chunk"
            )
        if not (prompt.pictures and self.encoder and text.tokenizer.processor):
            return prompt, None
        return prompt, Pictures(prompt, text.tokenizer.processor, selection, self.encoder, salt)

    def _read_whole(
        self,
        request: Request,
        sampling: Mapping[str, Any],
        selection: Selection | None,
        readout: Readout | None,
    ) -> Prompt:
        limit = self.capacity.context_length - count_virtual(selection, self.spec)
        embedder = readout if isinstance(readout, Embedder) else None
        if embedder and sampling.get("dimensions", 0) > embedder.width:
            raise InvalidArgumentError(f"dimensions must be from 1 to {embedder.width}")
        with self.kernels.spare_cores(int(is_long(request))):
            rules = self._text(selection)
            prompt = read_whole_prompt(
                rules, request, self.settings, sampling, embedder, max(limit, 0)
            )
        if prompt.pictures:
            raise InvalidArgumentError(
                f"pictures are not implemented when the task is {request.task}"
            )
        width = len(readout.labels) if isinstance(readout, Classifier) and readout.per_token else 0
        if (count := width * len(prompt.token_ids)) > MAX_SCORES:
            raise InvalidArgumentError(f"that is {count} logits, and the limit is {MAX_SCORES}")
        return prompt

    def _expand_pictures(self, pictures: Pictures, limit: int) -> list[int]:
        with self.kernels.spare_cores(1):
            return pictures.process(limit)

    def _check(
        self,
        request: Request,
        sampling: Mapping[str, Any],
        name: str,
        selection: Selection | None,
        prompt: list[int],
        readout: Readout | None,
    ) -> PreparedRequest:
        text, vocab_size = self._text(selection), self._vocab_size(selection)
        params = SamplingParams(
            **{**({"max_tokens": 1} if readout else text.sampling_defaults), **sampling}
        )
        check_vocabulary("the prompt", prompt, vocab_size, name)
        check_vocabulary("logit_bias", params.logit_bias, vocab_size, name)
        check_vocabulary("stop_token_ids", params.stop_token_ids, vocab_size, name)
        return PreparedRequest(
            request,
            params,
            prompt,
            text.tokenizer,
            text.eos_ids(vocab_size),
            selection,
            selection.active_from(prompt) if selection else 0,
            readout=readout,
        )

    def _fit(self, prepared: PreparedRequest, name: str) -> PreparedRequest:
        pages = prepared.selection.num_pages if prepared.selection else 0
        length, source_length = len(prepared.prompt), prepared.source_length
        if prepared.prefix is not None and self.spec.state:
            length += len(prepared.prefix)
        # A prompt that is not continued may fill the context.
        source_length += prepared.readout is not None
        max_tokens = fit_max_tokens(
            prepared.params, length, self.capacity, name, pages, prepared.pictures, source_length
        )
        return replace(prepared, params=replace(prepared.params, max_tokens=max_tokens))

    def _compile_grammar(self, prepared: PreparedRequest) -> PreparedRequest:
        vocab_size = self._vocab_size(prepared.selection)
        with self.kernels.spare_cores(1):
            guide = self._grammars.compile(
                prepared.params, prepared.tokenizer, vocab_size, prepared.eos_ids
            )
        return replace(prepared, guide=guide)

    def _with_thinking(self, prepared: PreparedRequest) -> PreparedRequest:
        params, tokenizer, guide = prepared.params, prepared.tokenizer, prepared.guide
        is_continued = prepared.request.continue_final_message
        thinking = Thinking.after(prepared.own_prompt, tokenizer, is_continued=is_continued)
        if guide or params.thinking_budget:
            vocabulary = (tokenizer, self._vocab_size(prepared.selection), prepared.eos_ids)
            guide = ThinkingGuide(guide, thinking, params.thinking_budget, *vocabulary)
        kept = (*params.keep_special_tokens, *thinking.marks.tokens)
        params = replace(params, keep_special_tokens=kept)
        return replace(prepared, params=params, thinking=thinking, guide=guide)

    @cached_property
    def _grammars(self) -> "Grammars":
        from loraplex.inputs.grammar import Grammars  # `make gpu-check` runs without llguidance

        return Grammars()

    def _text(self, selection: Selection | None) -> TextRules:
        return selection.text if selection else self.text

    def _vocab_size(self, selection: Selection | None) -> int:
        return selection.vocab_size if selection else self.spec.vocab_size
