"""When a sample may end and when it must, by its request and by generation_config.json."""

import math
import time
from collections.abc import Collection

from loraplex.inputs.prepared import PreparedRequest
from loraplex.runtime.errors import InvalidArgumentError
from loraplex.sampling.params import Refusal


class Lengths:
    """Every count is of generated tokens."""

    def __init__(
        self, prepared: PreparedRequest, prompt_length: int, stop_ids: Collection[int]
    ) -> None:
        """`prompt_length` is as `generate` counts it."""
        params = prepared.params
        self._params, self._prompt_length, self._stop_ids = params, prompt_length, stop_ids
        self._eos_ids = () if params.ignore_eos else prepared.eos_ids
        self._least = _configured(prepared, prompt_length, "min") or 0
        self.limit = params.max_tokens or 1
        if (most := _configured(prepared, prompt_length, "max")) is not None:
            if most < 1:
                raise InvalidArgumentError(
                    f"generation_config.json: max_length is {params.max_length}, and the prompt "
                    f"has {prompt_length} tokens. Set 'max_tokens' in the request to override it"
                )
            self.limit = min(self.limit, max(most, params.min_tokens))
        self._deadline = time.monotonic() + params.max_time if params.max_time else math.inf
        for key in ("forced_bos_token_id", "forced_eos_token_id"):
            if (ids := getattr(params, key)) and max(ids) >= _vocab_size(prepared):
                raise InvalidArgumentError(f"{key} has the id {max(ids)}, outside the vocabulary")

    def too_early(self, count: int) -> Collection[int]:
        """The tokens that may not come after that many."""
        if count < self._params.min_tokens:
            return self._stop_ids
        return self._eos_ids if count < self._least else ()

    def forced(self, count: int) -> Collection[int]:
        """The tokens of which one must come after that many, if there are any."""
        if count == self.limit - 1 and self._params.forced_eos_token_id:
            return self._params.forced_eos_token_id
        return self._params.forced_bos_token_id if self._prompt_length + count == 1 else ()

    def is_over(self, count: int) -> bool:
        if count == self.limit:
            return True
        is_late = self._deadline != math.inf and time.monotonic() > self._deadline
        return is_late and count >= self._params.min_tokens


def _configured(prepared: PreparedRequest, prompt_length: int, bound: str) -> int | None:
    """The file's "min" or "max", unless the request has its own. As in `generate`, a count of new
    tokens wins over a length, which includes the prompt."""
    if prepared.request.sampling.get(f"{bound}_tokens") is not None:
        return None
    for key, before in ((f"{bound}_new_tokens", 0), (f"{bound}_length", prompt_length)):
        if isinstance(value := getattr(prepared.params, key), Refusal):
            raise InvalidArgumentError(value.message)
        if value is not None:
            return value - before
    return None


def _vocab_size(prepared: PreparedRequest) -> int:
    return prepared.selection.vocab_size if prepared.selection else prepared.tokenizer.size
