"""One of a request's `n` samples: what it asks of each step, its text, and when it ends."""

import secrets

from loraplex.engine.drafts import Drafter
from loraplex.engine.intake import PreparedRequest
from loraplex.engine.lengths import Lengths
from loraplex.engine.resident_adapters import ResidentAdapters, needs_of
from loraplex.inputs.pictures import spans_within
from loraplex.inputs.request import Alternatives, Output
from loraplex.kernels.batching import Run
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.layers.adaptation import DeviceAdapter
from loraplex.runner.step import Candidate, Result, Work
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.settings import Settings
from loraplex.sampling.draw import Draw, History
from loraplex.sampling.penalties import is_banned
from loraplex.scheduling.fairness import Tenant
from loraplex.scheduling.prefixes import PrefixKeys
from loraplex.scheduling.scheduler import ScheduledTokens, Sequence
from loraplex.text.answer_text import AnswerText


class Sample:
    def __init__(
        self, prepared: PreparedRequest, index: int, settings: Settings, tenant: Tenant
    ) -> None:
        request, params, tokenizer = prepared.request, prepared.params, prepared.tokenizer
        self.prepared = prepared
        self.sequence = Sequence(
            list(prepared.prompt), needs_of(prepared.selection), request, request.stream, tenant
        )
        self.finished = False
        self._index = index
        self._digest = prepared.selection.digest if prepared.selection else ""
        self._runs: list[Run[DeviceAdapter]] = []  # kept, because that keeps their mixes alive
        self._tokenizer = tokenizer
        self._seed = f"{secrets.randbits(64) if params.seed is None else params.seed}:{index}"
        self._stop_ids = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos and not prepared.guide else prepared.eos_ids
        )
        self._lengths = Lengths(prepared, self._stop_ids)
        self._history = History()
        self._text = AnswerText(tokenizer, params, prepared.prompt)
        self._guide = prepared.guide and prepared.guide.copy()
        self._drafter = None
        if settings.draft_tokens and not self._guide:
            self._drafter = Drafter(settings.draft_tokens)
        self._output = self._new_output()
        self._texts: list[str] = []  # of that output. Adding to a string would copy it each time
        if request.echo:
            self._texts.append(request.text or tokenizer.decode(prepared.prompt, special=True))
        # The samples share their prompt, so only the first scores it.
        if params.prompt_logprobs is not None and index == 0:
            self._output.prompt_logprobs = [None]
        elif settings.prefix_cache == "on":  # a cached page has no logits to score the prompt by
            marks = [(0, params.cache_salt), *prepared.picture_marks]
            marks += prepared.selection.marks(prepared.active_from) if prepared.selection else []
            self.sequence.keys = PrefixKeys(PAGE_TOKENS, marks)

    @property
    def num_generated(self) -> int:
        return len(self.sequence.token_ids) - len(self.prepared.prompt)

    def works(self, piece: ScheduledTokens, residents: ResidentAdapters) -> list[Work]:
        """One, or two if an activated LoRA begins inside the piece. Then one for each token of
        the draft, which is drawn for as if the tokens before it were right."""
        selection, active_from = self.prepared.selection, self.prepared.active_from
        turn = piece.end if active_from is None else min(max(active_from, piece.start), piece.end)
        runs, token_ids = [], self.sequence.token_ids
        for start, end, active in ((piece.start, turn, False), (turn, piece.end, True)):
            if start < end:
                pages = piece.adapter_pages
                adapter = residents.get(selection, pages, active=active) if selection else None
                given = spans_within(self.prepared.given, start, end)
                runs.append(Run(token_ids[start:end], start, piece.pages, adapter, given))
        self._runs = runs
        works = [self._work(run) for run in runs]
        for index, token in enumerate(piece.draft):
            run = Run([token], piece.end + index, piece.pages, runs[-1].adapter)
            works.append(self._work(run, piece.draft[: index + 1]))
        return works

    def _work(self, run: Run[DeviceAdapter], draft: tuple[int, ...] = ()) -> Work:
        params, prompt = self.prepared.params, self.prepared.prompt
        end = run.start + len(run.token_ids)
        draw = self._draw(draft) if end == len(self.sequence.token_ids) + len(draft) else None
        if self._output.prompt_logprobs is None:
            return Work(run, draw)
        # After a preemption the prompt is computed again, and part of it has its scores.
        first = max(len(self._output.prompt_logprobs), run.start + 1)
        unscored = range(first, min(end + 1, len(prompt)))
        scored = [(position - 1 - run.start, prompt[position]) for position in unscored]
        return Work(run, draw, scored, params.prompt_logprobs or 0)

    def _draw(self, draft: tuple[int, ...] = ()) -> Draw:
        token_ids, prompt_length = self.sequence.token_ids, len(self.prepared.prompt)
        num_generated = len(token_ids) + len(draft) - prompt_length
        allowed = self._guide.allowed if self._guide else None
        return Draw(
            self.prepared.params,
            self._seed,
            token_ids,
            prompt_length,
            self._lengths.too_early(num_generated),
            allowed,
            self._lengths.forced(num_generated) if allowed is None else (),
            draft,
            self._history,
        )

    def advance(self, results: list[Result], draft: tuple[int, ...]) -> int:
        """Takes a piece's results, as far as its draft was right. Returns how far that was."""
        num_right, own = 0, len(results) - len(draft)
        for result in results[:own]:
            self._take(result)
        for guess, result in zip(draft, results[own:], strict=True):
            if self.finished or guess != self.sequence.token_ids[-1] or not result.sound:
                break
            self._take(result)
            num_right += 1
        if self._drafter and self.num_generated and not self.finished:
            self._drafter.note(len(draft), num_right)
            room = self._lengths.limit - self.num_generated - 1
            self.sequence.draft = self._drafter.draft(self.sequence.token_ids, room)
        return num_right

    def _take(self, result: Result) -> None:
        output, params, token = self._output, self.prepared.params, result.token_id
        if output.prompt_logprobs is not None:
            output.prompt_logprobs += map(self._describe, result.prompt_candidates)
        if token is None:
            return
        if self._guide and params.is_penalised and is_banned(self._draw(), token):
            raise InvalidArgumentError(
                "every token that the grammar allows is banned, by bad_words_ids, suppress_tokens, "
                "begin_suppress_tokens or a no_repeat_ngram_size. These may come from "
                "generation_config.json: override them in the request"
            )
        self.sequence.token_ids.append(token)
        output.token_ids.append(token)
        if result.candidates and output.token_logprobs is not None and output.logprobs is not None:
            output.token_logprobs.append(result.candidates[0].logprob)
            output.logprobs.append(self._describe(result.candidates))

        at_stop_token = token in self._stop_ids
        if self._guide and not at_stop_token:
            self._guide.consume(token)
        is_whole = at_stop_token or bool(self._guide and self._guide.is_complete)
        self.finished = is_whole or self._lengths.is_over(self.num_generated)
        text, at_stop_string = self._text.add(
            token,
            shown=not at_stop_token,
            may_stop=self.num_generated >= params.min_tokens,
            last=self.finished,
        )
        self._texts.append(text)
        if self.finished or at_stop_string:
            self.finished = True
            output.finish_reason = "stop" if is_whole or at_stop_string else "length"

    def take_output(self) -> Output:
        output, self._output = self._output, self._new_output()
        output.text, self._texts = "".join(self._texts), []
        output.num_cached_tokens = self.sequence.num_cached or 0
        return output

    def _new_output(self) -> Output:
        output = Output(self._index, len(self.prepared.prompt), self._digest)
        if self.prepared.params.logprobs is not None:
            output.token_logprobs, output.logprobs = [], []
        return output

    def _describe(self, candidates: list[Candidate]) -> Alternatives:
        entries: Alternatives = {}
        for token, logprob, rank in candidates:
            text = self._tokenizer.spell(token)
            entries[token] = {"logprob": logprob, "rank": rank, "decoded_token": text}
            if "\ufffd" in text:
                entries[token]["bytes"] = list(self._tokenizer.raw_bytes(token))
        return entries
