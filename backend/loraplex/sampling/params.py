"""The sampling keys of a request: their defaults, their ranges, and reading them from JSON."""

import difflib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.sampling import values
from loraplex.sampling.values import BadWords, Reader, SequenceBiases, TokenIds

DEFAULT_MAX_TOKENS = 256
# Below this, dividing by the temperature could overflow, and only the best token has any weight.
_GREEDY_BELOW = 1e-5
_GUIDES = ("json_schema", "regex", "choice")
_WEEK = 7 * 24 * 3600
# The keys that cut off a distribution's tail, and so mean nothing to a greedy request.
CUTS = ("top_h", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
# The keys that change the logits.
PENALTIES = (
    *("sequence_bias", "encoder_repetition_penalty", "repetition_penalty"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids"),
    *("exponential_decay_length_penalty", "suppress_tokens", "begin_suppress_tokens"),
)


class Refusal(NamedTuple):
    """A default that cannot be obeyed. It refuses each request that does not override it."""

    message: str


@dataclass(frozen=True, kw_only=True)
class Unimplemented:
    """What `generate` can do and Loraplex cannot, each with the value that turns it off.

    A request gives that value to override generation_config.json.
    """

    num_beams: int = 1
    penalty_alpha: int = 0
    guidance_scale: int = 1
    dola_layers: bool = False
    constraints: bool = False
    force_words_ids: bool = False
    token_healing: bool = False
    watermarking_config: bool = False
    is_assistant: bool = False
    assistant_ensemble_weight: int = 1
    cache_implementation: str = "dynamic"


@dataclass(frozen=True)
class SamplingParams(Unimplemented):
    """The defaults are OpenAI's. A key that `generate` has means what it means there."""

    max_tokens: int | None = None
    fill_context: bool = False  # then an unset max_tokens is all that there is room for
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    n: int = 1
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_prompt_ids: bool = False
    timeout_s: float | None = None
    cache_salt: str = ""
    json_schema: str | None = None
    regex: str | None = None
    choice: tuple[str, ...] = ()
    max_values: int = 1  # of the json_schema, each on a line
    separate_thinking: bool = False
    thinking_budget: int | None = None
    skip_special_tokens: bool = True
    keep_special_tokens: tuple[str, ...] = ()  # exceptions to that

    top_h: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    sequence_bias: SequenceBiases = SequenceBiases()  # noqa: RUF009
    bad_words_ids: BadWords = BadWords()  # noqa: RUF009
    suppress_tokens: TokenIds = TokenIds()  # noqa: RUF009
    begin_suppress_tokens: TokenIds = TokenIds()  # noqa: RUF009
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0  # `generate` takes the prompt for the encoder's input
    encoder_repetition_penalty: float = 1.0
    exponential_decay_length_penalty: tuple[int, float] | tuple[()] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    max_time: float = 0.0

    # Only generation_config.json sets these. A request has max_tokens and min_tokens.
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int | None = None
    eos_token_id: tuple[int, ...] = ()

    # For a prompt that an encoder reads, or that is classified or embedded.
    truncate: bool = False
    prompt_name: str | None = None
    dimensions: int | None = None

    def __post_init__(self) -> None:
        refusals = {key: x for key, x in vars(self).items() if isinstance(x, Refusal)}
        for key, refusal in refusals.items():
            is_overridden = key in CUTS and "temperature" not in refusals and self.is_greedy
            if not is_overridden and key not in LENGTHS:  # a length's turn comes with the prompt
                raise InvalidArgumentError(refusal.message)

    @cached_property
    def bias_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([*self.logit_bias]), np.array([*self.logit_bias.values()], np.float32)

    @property
    def is_guided(self) -> bool:
        return any(getattr(self, key) for key in _GUIDES)

    @cached_property
    def is_greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @cached_property
    def is_penalised(self) -> bool:
        own = self.logit_bias or self.presence_penalty or self.frequency_penalty
        return bool(own) or any(getattr(self, key) != _DEFAULTS[key] for key in PENALTIES)


def parse_sampling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked values for SamplingParams. Null is unset, and numbers and booleans may be strings."""
    for key in given:
        if key not in READERS:
            raise InvalidArgumentError(f"unknown sampling key {shown(key)}. {_hint(key)}")
    if sum(given.get(key) is not None for key in _GUIDES) > 1:
        raise InvalidArgumentError(f"give at most one of {', '.join(_GUIDES)}")
    parsed = {key: READERS[key](key, value) for key, value in given.items() if value is not None}
    for key, needed in (("max_values", "json_schema"), ("thinking_budget", "separate_thinking")):
        if key in parsed and not parsed.get(needed):
            raise InvalidArgumentError(f"{key} needs {needed}")
    if parsed.pop("use_generation_config", True):
        return parsed
    return {key: _DEFAULTS[key] for key in _CONFIGURABLE} | parsed


def _hint(key: object) -> str:
    if key in LENGTHS:
        return f"Did you mean {LENGTHS[key]!r}?"
    near = difflib.get_close_matches(str(key)[:40], [*READERS, "adapter_id"], 1)
    return f"Did you mean {near[0]!r}?" if near else f"The keys are {', '.join(READERS)}"


_DEFAULTS = {f.name: f.default for f in fields(SamplingParams) if f.default is not MISSING}
UNIMPLEMENTED = {f.name: f.default for f in fields(Unimplemented)}
# The lengths of generation_config.json, and the key of a request that overrides each.
LENGTHS: dict[Any, str] = {
    "max_new_tokens": "max_tokens",
    "max_length": "max_tokens",
    "min_new_tokens": "min_tokens",
    "min_length": "min_tokens",
}
# The keys that a request and generation_config.json spell alike.
SHARED = (
    *("temperature", *CUTS, *PENALTIES, *UNIMPLEMENTED),
    *("forced_bos_token_id", "forced_eos_token_id", "max_time"),
)
_CONFIGURABLE = (*SHARED, *LENGTHS, "stop", "n", "fill_context")

READERS: dict[str, Reader] = {
    "max_tokens": values.integer(1),
    "fill_context": values.boolean,
    "min_tokens": values.integer(0),
    "temperature": values.real(0, 100),
    "top_p": values.real(0, 1, above=True),
    "top_k": values.integer(-1),  # 0 and -1 both turn it off, as in transformers and vLLM
    "min_p": values.real(0, 1),
    "seed": values.integer(-(2**63), 2**64 - 1),
    "n": values.integer(1, 128),
    "repetition_penalty": values.real(0.01, 100),
    "presence_penalty": values.real(-2, 2),
    "frequency_penalty": values.real(-2, 2),
    "logit_bias": values.logit_bias,
    "stop": values.strings,
    "stop_token_ids": values.few_token_ids,
    "ignore_eos": values.boolean,
    "skip_special_tokens": values.boolean,
    "keep_special_tokens": values.token_texts,
    "logprobs": values.integer(0, 100),
    "prompt_logprobs": values.integer(0, 100),
    "return_prompt_ids": values.boolean,
    "cache_salt": values.salt,
    "json_schema": values.schema,
    "regex": values.grammar_text,
    "choice": values.choices,
    "max_values": values.integer(1, 128),
    "separate_thinking": values.boolean,
    "thinking_budget": values.integer(1),
    "timeout_s": values.real(0, _WEEK, above=True),
    "use_generation_config": values.boolean,
    "truncate": values.boolean,
    "prompt_name": values.salt,
    "dimensions": values.integer(1),
    "top_h": values.real(0, 1),
    "typical_p": values.real(0, 1, above=True),
    "epsilon_cutoff": values.real(0, 1),
    "eta_cutoff": values.real(0, 1),
    "sequence_bias": values.sequence_biases,
    "bad_words_ids": values.bad_words,
    "suppress_tokens": values.token_ids,
    "begin_suppress_tokens": values.token_ids,
    "no_repeat_ngram_size": values.integer(0, values.MAX_SEQUENCE_TOKENS),
    "encoder_no_repeat_ngram_size": values.integer(0, values.MAX_SEQUENCE_TOKENS),
    "encoder_repetition_penalty": values.real(0.01, 100),
    "exponential_decay_length_penalty": values.decay,
    "forced_bos_token_id": values.few_token_ids,
    "forced_eos_token_id": values.few_token_ids,
    "max_time": values.real(0, _WEEK),
    **{key: values.only(off) for key, off in UNIMPLEMENTED.items()},
}
