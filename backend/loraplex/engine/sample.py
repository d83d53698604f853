"""One of a request's `n` samples: what it asks of each step, its text, and when it ends."""

import secrets

from loraplex.engine.detokenizer import Detokenizer, StopStrings
from loraplex.engine.drafts import Drafter
from loraplex.engine.intake import Prepared
from loraplex.engine.pictures import spans_within
from loraplex.engine.request import Alternatives, Output
from loraplex.engine.residents import Residents, needs_of
from loraplex.kernels.batching import Run
from loraplex.kernels.layout import PAGE_TOKENS
from loraplex.models.adaptation import DeviceAdapter
from loraplex.models.runner import Result, Work
from loraplex.models.sampler import Candidate, Draw
from loraplex.scheduling.fairness import Tenant
from loraplex.scheduling.prefixes import PrefixKeys
from loraplex.scheduling.scheduler import Piece, Sequence
from loraplex.settings import Settings


class Sample:
    def __init__(self, prepared: Prepared, index: int, settings: Settings, tenant: Tenant) -> None:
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
        decode = tokenizer.decoder(
            skip_special=params.skip_special_tokens, keep=params.keep_special_tokens
        )
        self._detokenizer = Detokenizer(decode, prepared.prompt)
        self._stop_strings = StopStrings(params.stop)
        self._guide = prepared.guide and prepared.guide.copy()
        self._drafter = None
        if settings.draft_tokens and not self._guide:
            self._drafter = Drafter(settings.draft_tokens)
        self._output = self._new_output()
        if request.echo:
            self._output.text = request.text or tokenizer.decode(prepared.prompt, special=True)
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

    def works(self, piece: Piece, residents: Residents) -> list[Work]:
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
        works = [self._work(run, token_ids) for run in runs]
        for index, token in enumerate(piece.draft):
            run = Run([token], piece.end + index, piece.pages, runs[-1].adapter)
            works.append(self._work(run, [*token_ids, *piece.draft[: index + 1]]))
        return works

    def _work(self, run: Run[DeviceAdapter], token_ids: list[int]) -> Work:
        params, prompt = self.prepared.params, self.prepared.prompt
        end = run.start + len(run.token_ids)
        draw = None
        if end == len(token_ids):
            banned = self._stop_ids if end - len(prompt) < params.min_tokens else ()
            allowed = self._guide.allowed if self._guide else None
            draw = Draw(params, self._seed, token_ids, len(prompt), banned, allowed)
        if self._output.prompt_logprobs is None:
            return Work(run, draw)
        # After a preemption the prompt is computed again, and part of it has its scores.
        first = max(len(self._output.prompt_logprobs), run.start + 1)
        unscored = range(first, min(end + 1, len(prompt)))
        scored = [(position - 1 - run.start, prompt[position]) for position in unscored]
        return Work(run, draw, scored, params.prompt_logprobs or 0)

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
            room = (self.prepared.params.max_tokens or 0) - self.num_generated - 1
            self.sequence.draft = self._drafter.draft(self.sequence.token_ids, room)
        return num_right

    def _take(self, result: Result) -> None:
        output, params, token = self._output, self.prepared.params, result.token_id
        if output.prompt_logprobs is not None:
            output.prompt_logprobs += map(self._describe, result.prompt_candidates)
        if token is None:
            return
        self.sequence.token_ids.append(token)
        output.token_ids.append(token)
        if result.candidates and output.token_logprobs is not None and output.logprobs is not None:
            output.token_logprobs.append(result.candidates[0].logprob)
            output.logprobs.append(self._describe(result.candidates))

        at_stop_token = token in self._stop_ids
        if self._guide and not at_stop_token:
            self._guide.consume(token)
        is_whole = at_stop_token or bool(self._guide and self._guide.is_complete)
        self.finished = is_whole or self.num_generated == params.max_tokens
        text = "" if at_stop_token else self._detokenizer.add(token)
        if self.finished:
            text += self._detokenizer.flush()
        safe, at_stop_string = self._stop_strings.add(text, self.num_generated >= params.min_tokens)
        output.text += safe
        if self.finished or at_stop_string:
            self.finished = True
            output.text += self._stop_strings.flush()
            output.finish_reason = "stop" if is_whole or at_stop_string else "length"

    def take_output(self) -> Output:
        output, self._output = self._output, self._new_output()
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
