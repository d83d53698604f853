"""Reads from a model's own `tp_plan` how tensor-parallel ranks divide its modules."""

import re
from typing import Any

from loraplex.layers.modules import Split

_STYLES = {
    "colwise": Split("outputs"),
    "rowwise": Split("inputs"),
    "colwise_gather_output": Split("outputs", is_hidden=True),
    "rowwise_split_input": Split("inputs", is_hidden=True),
    # These differ from no style only in their gradients.
    "replicated_with_grad_allreduce": Split(),
    "mla_kv_a_proj": Split(),
}


class TpPlan:
    """The embedding, the LM head and the experts are divided in our own way."""

    def __init__(self, model: Any) -> None:
        self._styles: dict[str, str] = getattr(model, "tp_plan", None) or {}
        config = model.config.get_text_config(decoder=True)
        heads = _count(config, "num_attention_heads") or 1
        self.heads = (heads, _count(config, "num_key_value_heads") or heads)
        self._used: set[str] = set()

    def split(self, name: str) -> Split:
        """Of a linear module."""
        style = self._styles.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
        if style is not None:
            self._used.add(style)
        return _STYLES.get(style or "", Split())

    @property
    def fault(self) -> str | None:
        """Why it cannot be followed. Ask once every module has its split."""
        if unknown := self._used - _STYLES.keys():
            return f"has the style {min(unknown)} in its tp_plan, which is not implemented"
        return None if self._used else "has no tp_plan for its linear modules in transformers"


def _count(config: Any, key: str) -> int | None:
    """Some configs raise for a number that differs between layers."""
    value = vars(config).get(config.attribute_map.get(key, key))
    return value if isinstance(value, int) else None
