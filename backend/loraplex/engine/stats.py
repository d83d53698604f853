"""What the engine has done, for metrics to report."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

# Events that are kept until they are taken. With no reader, the oldest are dropped.
_KEPT = 8192


class Ended(NamedTuple):
    """A request. Its times are seconds from its arrival."""

    adapters: tuple[str, ...] | None  # none if it ended before they were found
    outcome: str  # "ok", or an error's code
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token: float | None
    between_tokens: float | None  # the mean
    total: float


class Stepped(NamedTuple):
    seconds: float
    num_adapters: int


@dataclass
class EngineStats:
    """But for refusals, only the engine's thread writes it."""

    drafted_tokens: int = 0
    accepted_tokens: int = 0
    most_adapters_in_a_step: int = 0
    events: deque[Ended | Stepped] = field(default_factory=lambda: deque(maxlen=_KEPT))

    def note_step(self, seconds: float, num_adapters: int) -> None:
        self.most_adapters_in_a_step = max(self.most_adapters_in_a_step, num_adapters)
        self.events.append(Stepped(seconds, num_adapters))

    def note_refusal(self, code: str) -> None:
        self.events.append(Ended(None, code, 0, 0, 0, None, None, 0))

    def take_events(self) -> list[Ended | Stepped]:
        return [self.events.popleft() for _ in range(len(self.events))]
