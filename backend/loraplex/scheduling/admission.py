"""The rules that keep new prompts from interrupting the running requests too often."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

# With only a count to wait for, a lone arrival would wait for every running request to end.
LONGEST_HOLD = 128
# A step with fewer rows is no quicker, since it still reads all the weights.
_LEAST_WORK = 16
# Prompts may add this many times the decodes' own work to a step.
_PROMPT_WORK = 2.25


@dataclass(frozen=True)
class Admission:
    """The defaults hold nothing back. The settings of these names say what each one means."""

    accumulate_requests: int | None = None
    steps_between_polls: int | None = None
    max_running: int | None = None
    prefill_share: float | None = None

    def releases(self, num_held: int, steps_held: int) -> bool:
        """Whether the held requests go in, when the first has sat out `steps_held` steps."""
        count, steps = self.accumulate_requests, self.steps_between_polls
        if count is None and steps is None:
            return True
        return num_held >= (count or math.inf) or steps_held >= (steps or LONGEST_HOLD)

    def has_place(self, num_running: int) -> bool:
        return num_running < (self.max_running or math.inf)

    def prefill_budget(self, max_batch_tokens: int) -> int:
        """Prompt tokens in a step that also decodes."""
        return max(1, round((self.prefill_share or 1) * max_batch_tokens))


@dataclass(frozen=True)
class Pace:
    """Bounds how long prompts hold up a stream, on a device that is bound by its arithmetic.

    Work is counted in tokens' passes through the matrices.
    """

    attention_span: float  # a token that attends to this many positions costs twice as much

    def work(self, position: int) -> float:
        return 1 + position / self.attention_span

    def allowance(self, decoding_positions: Iterable[int]) -> float:
        return _PROMPT_WORK * max(_LEAST_WORK, sum(map(self.work, decoding_positions)))
