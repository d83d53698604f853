"""What all guides share: how their JSON is spaced, and reading a mask from llguidance."""

from typing import Any

import numpy as np
from llguidance import LLMatcher

from loraplex.runtime.errors import InvalidArgumentError

# With free whitespace a model can write it until its budget ends.
ONE_LINE: Any = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}


def allowed_tokens(matcher: LLMatcher, vocab_size: int, label: str) -> np.ndarray:
    """A bool for each token. `label` names the grammar in an error."""
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)
    if matcher.is_error() or not (matcher.is_stopped() or allowed.any()):
        reason = " ".join(matcher.get_error().split())[:300] or "no token fits it"
        raise InvalidArgumentError(f"{label} cannot be followed: {reason}")
    return allowed
