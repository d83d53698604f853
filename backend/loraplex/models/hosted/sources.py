"""Finds a model's parameters among a checkpoint's tensors, by transformers' own rules."""

from copy import deepcopy
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from loraplex.models.protocol import StoredTensors


class _Conversion(NamedTuple):
    """Tensors that transformers joins, splits or transposes as it loads them."""

    converter: Any
    keys: dict[str, list[str]]  # by the converter's source pattern


class Sources:
    """`model` has no weights. Every name is one of its state dict's, and every key a file's."""

    def __init__(self, model: Any, stored: StoredTensors) -> None:
        self._model, self._stored = model, stored
        self.renamed: dict[str, str] = {}  # the key of each name that needs no conversion
        self._conversions: dict[str, _Conversion] = {}  # by the first name that each one gives
        self._firsts: dict[str, str] = {}  # that first name, for every name
        self.unplaced: list[str] = []  # quantised tensors that are no parameter
        # A stack of experts is asked for once for each expert.
        self._convert = lru_cache(1)(self._run_conversion)

        rules, names = get_model_conversion_mapping(model), model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: own for own in converters for pattern in own.source_patterns}
        prefix = model.base_model_prefix
        for key in sorted(stored.names, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, prefix, names)
            if name not in names and key in names:
                name, pattern = key, None
            if name not in names:
                self.unplaced += [name] * (key in stored.coded)
            elif pattern is None:
                self.renamed[name] = key
            else:
                converter, keys = self._conversions.setdefault(
                    name, _Conversion(by_pattern[pattern], {})
                )
                keys.setdefault(pattern, []).append(key)
                first, *others = converter.target_patterns
                self._firsts |= {name.replace(first, own): name for own in (first, *others)}

    def groups(self) -> list[tuple[list[str], list[str]]]:
        """Each set of names, with the keys that they are made from."""
        found = [([name], [key]) for name, key in self.renamed.items()]
        made: dict[str, list[str]] = {}
        for name, first in self._firsts.items():
            made.setdefault(first, []).append(name)
        for first, (_, keys) in self._conversions.items():
            found.append((made[first], [key for own in keys.values() for key in own]))
        return found

    def expert_keys(self, name: str) -> list[list[str]] | None:
        """For a stack that is stored expert by expert: for each part, the key of each expert."""
        if name not in self._conversions:
            return None
        converter, keys = self._conversions[name]
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
        merge, join = (loading.MergeModulelist, 0), (loading.Concatenate, 1)
        if steps not in ([merge], [merge, join]):
            return None
        return [keys.get(pattern, []) for pattern in converter.source_patterns]

    def converted(self, name: str) -> torch.Tensor:
        value = self._convert(self._firsts[name])[name]
        return value[0] if isinstance(value, list) else value

    def forget(self) -> None:
        """Frees the last conversion's result."""
        self._convert.cache_clear()

    def _run_conversion(self, first: str) -> dict[str, Any]:
        converter, keys = self._conversions[first]
        converter = deepcopy(converter)
        for pattern, own in keys.items():
            for key in own:
                converter.add_tensor(first, key, pattern, partial(self._stored.read, key))
        return converter.convert(first, model=self._model, config=self._model.config)
