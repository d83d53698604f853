"""One of a request's `n` samples: what it asks of each step, its text, and when it ends."""

import secrets

import numpy as np

from loraplex.engine.computation import Computation
from loraplex.engine.drafts import Drafter
from loraplex.engine.lengths import Lengths
from loraplex.engine.outputs import Alternatives, Output
from loraplex.engine.resident_adapters import ResidentAdapters
from loraplex.inputs.prepared import PreparedRequest
from loraplex.kernels.batching import Run
from loraplex.layers.adaptation import DeviceAdapter
from loraplex.runner.heads import Candidate, Head, NextToken, PromptScores
from loraplex.runner.step import Work
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.runtime.settings import Settings
from loraplex.sampling.draw import Draw, History
from loraplex.sampling.penalties import is_banned
from loraplex.scheduling.fairness import Tenant
from loraplex.scheduling.scheduler import ScheduledTokens
from loraplex.text.answer_format import call_format
from loraplex.text.answer_text import AnswerText
from loraplex.text.thinking import ThinkingSplitter


class Sample(Computation):
    def __init__(
        self, prepared: PreparedRequest, index: int, settings: Settings, tenant: Tenant
    ) -> None:
        super().__init__(prepared, index, tenant)
        request, params, tokenizer = prepared.request, prepared.params, prepared.tokenizer
        # What `generate` has as input_ids: no virtual tokens, and none of an encoder's.
        self._seen = self.sequence.token_ids
        if first := prepared.source_length or prepared.num_virtual:
            self._seen = self._seen[first:]
        self._prompt_length = len(self._seen)
        self._source = np.array(prepared.own_prompt) if prepared.source_length else None
        self._tokenizer = tokenizer
        self._seed = f"{secrets.randbits(64) if params.seed is None else params.seed}:{index}"
        self._stop_ids = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos and not params.is_guided else prepared.eos_ids
        )
        self._lengths = Lengths(prepared, self._prompt_length, self._stop_ids)
        self._history = History()
        self._text = AnswerText(tokenizer, params, () if prepared.source_length else self._seen[:])
        self._guide = prepared.guide and prepared.guide.copy()
        self._splitter = prepared.thinking and ThinkingSplitter(prepared.thinking)
        self._call_format = call_format(tokenizer.chat_template) if request.tools else ""
        self._drafter = None
        if settings.draft_tokens and not self._guide:
            self._drafter = Drafter(settings.draft_tokens)
        self._output = self._new_output()
        self._texts: list[str] = []  # of that output. Adding to a string would copy it each time
        self._thoughts: list[str] = []
        if request.echo:
            self._texts.append(request.text or tokenizer.decode(prepared.own_prompt, special=True))
        if params.return_prompt_ids and index == 0:
            self._output.prompt_token_ids = prepared.own_prompt
        # The samples share their prompt, so only the first scores it.
        if params.prompt_logprobs is not None and index == 0:
            self._output.prompt_logprobs = [None]
        elif settings.prefix_cache == "on":  # a cached page has no logits to score the prompt by
            self._use_prefix_cache()

    def works(self, item: ScheduledTokens, residents: ResidentAdapters) -> list[Work]:
        """Each token of a draft adds a run, whose next token is sampled as if the draft were right
        up to there."""
        runs = self._runs(item, residents)
        works = [self._work(run) for run in runs]
        for index, token in enumerate(item.draft):
            run = self._run([token], item.end + index, item, runs[-1].adapter)
            works.append(self._work(run, item.draft[: index + 1]))
        return works

    @property
    def can_run_ahead(self) -> bool:
        """Whether a token is drawn in a way that does not depend on the one before it."""
        return not (self._guide or self._drafter or self.prepared.params.is_penalised)

    def work_after(self, item: ScheduledTokens, work: Work) -> Work | None:
        """For the token that the launched work is drawing, unless that is sure to be the last."""
        if self._lengths.is_over(self.num_generated + 1):
            return None
        (head,) = (own for own in work.heads if isinstance(own, NextToken))
        run = self._run([0], item.end, item, work.run.adapter)
        return self._work(run._replace(queued_token=head.queued_token), (0,))

    def _work(self, run: Run[DeviceAdapter], draft: tuple[int, ...] = ()) -> Work:
        params, prompt = self.prepared.params, self.prepared.prompt
        end = run.start + len(run.token_ids)
        heads: list[Head] = []
        if self._output.prompt_logprobs is not None:
            # After a preemption the prompt is computed again, and part of it has its scores.
            first = len(self._output.prompt_logprobs) + self.prepared.num_virtual
            first = max(first, run.start + 1)
            token_ids, row = prompt[first : end + 1], first - 1 - run.start
            rows = range(row, row + len(token_ids))
            heads.append(PromptScores(rows, token_ids, params.prompt_logprobs or 0))
        if end == len(self.sequence.token_ids) + len(draft):
            heads.append(NextToken(len(run.token_ids) - 1, self._draw(draft)))
        return Work(run, heads)

    def _draw(self, draft: tuple[int, ...] = ()) -> Draw:
        token_ids, prompt_length = self._seen, self._prompt_length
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
            self._source,
        )

    def advance(self, works: list[Work], draft: tuple[int, ...]) -> int:
        num_right, own = 0, len(works) - len(draft)
        for work in works[:own]:
            self._take(work)
        for guess, work in zip(draft, works[own:], strict=True):
            if self.finished or guess != self.sequence.token_ids[-1] or not work.is_finite:
                break
            self._take(work)
            num_right += 1
        if self._drafter and self.num_generated and not self.finished:
            self._drafter.note(len(draft), num_right)
            room = self._lengths.limit - self.num_generated - 1
            self.sequence.draft = self._drafter.draft(self.sequence.token_ids, room)
        return num_right

    def _take(self, work: Work) -> None:
        for head in work.heads:
            if isinstance(head, PromptScores) and self._output.prompt_logprobs is not None:
                self._output.prompt_logprobs += map(self._describe, head.candidates)
            elif isinstance(head, NextToken) and head.token_id is not None:
                self._append(head.token_id, head.candidates)

    def _append(self, token: int, candidates: list[Candidate] | None) -> None:
        """Adds a token and its text to the output, and decides whether the sample ends."""
        output, params = self._output, self.prepared.params
        if self._guide and params.is_penalised and is_banned(self._draw(), token):
            raise InvalidArgumentError(
                "every token that the grammar allows is banned, by bad_words_ids, suppress_tokens, "
                "begin_suppress_tokens or a no_repeat_ngram_size. These may come from "
                "generation_config.json: override them in the request"
            )
        self.sequence.token_ids.append(token)
        if self._seen is not self.sequence.token_ids:
            self._seen.append(token)
        output.token_ids.append(token)
        if candidates and output.token_logprobs is not None and output.logprobs is not None:
            output.token_logprobs.append(candidates[0].logprob)
            output.logprobs.append(self._describe(candidates))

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
        if self._splitter:
            was_thinking = self._splitter.state == "thinking"
            thought, text = self._splitter.add(text, last=self.finished or at_stop_string)
            self._thoughts.append(thought)
            is_thought = was_thinking or bool(thought) or self._splitter.state == "thinking"
            output.num_thinking_tokens += is_thought
        self._texts.append(text)
        if self.finished or at_stop_string:
            self.finished = True
            output.finish_reason = "stop" if is_whole or at_stop_string else "length"
            output.stop_string = self._text.stop_string

    def take_output(self) -> Output:
        output, self._output = self._output, self._new_output()
        output.text, self._texts = "".join(self._texts), []
        output.thinking, self._thoughts = "".join(self._thoughts), []
        output.num_cached_tokens, output.call_format = self.num_cached, self._call_format
        return output

    def _new_output(self) -> Output:
        output = self._blank_output()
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
