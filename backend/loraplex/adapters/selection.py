"""The adapters that one request runs with: one, or a weighted mix."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from loraplex.adapters.peft.reader import Adapter
from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.text.tokenizer import TextRules


@dataclass(frozen=True)
class Selection:
    terms: tuple[tuple[Adapter, float], ...]  # each adapter once
    text: TextRules
    pinned: frozenset[str] = frozenset()  # digests
    names: tuple[str, ...] = ()  # as the request gave them
    version: str = ""  # the id that would ask for exactly these, if they have versions

    @property
    def is_plain(self) -> bool:
        return len(self.terms) == 1 and self.terms[0][1] == 1

    @property
    def digest(self) -> str:
        if self.is_plain:
            return self.terms[0][0].digest
        return hashlib.sha256(repr([(a.digest, w) for a, w in self.terms]).encode()).hexdigest()

    @property
    def vocab_size(self) -> int:
        return self.terms[0][0].adaptation.vocab_size

    @property
    def num_pages(self) -> int:
        return sum(adapter.adaptation.num_pages for adapter, _ in self.terms)

    def marks(self, active_from: int | None) -> list[tuple[int, object]]:
        """For the prefix cache: what the KV depends on, from which positions.

        Before its invocation an activated LoRA is the base model, unless it replaces weights.
        """
        adapter, marks = self.terms[0][0], list[tuple[int, object]]()
        if adapter.replaces:
            marks.append((0, self.digest))
        if active_from is not None:
            marks.append((active_from, ("deltas", self.digest)))
        return marks

    def active_from(self, prompt: list[int]) -> int | None:
        """The first position that gets the deltas. As in PEFT, an activated LoRA begins at the
        last invocation in the prompt, and nowhere if there is none."""
        adapter = self.terms[0][0]
        if adapter.is_dormant:
            return None
        invocation = list(adapter.invocation)
        if not invocation:
            return 0
        starts = range(len(prompt) - len(invocation), -1, -1)
        return next((i for i in starts if prompt[i : i + len(invocation)] == invocation), None)


def select(
    named: Sequence[tuple[str, Adapter, float]], base: TextRules, pinned: frozenset[str]
) -> Selection:
    """Refuses a mix that has no meaning as a sum of deltas."""
    first_name, text = named[0][0], base
    totals: dict[str, tuple[Adapter, float]] = {}
    for name, adapter, weight in named:
        if adapter.unmixable and (len(named) > 1 or weight != 1):
            raise InvalidArgumentError(
                f"adapter {shown(name)} cannot be weighted or mixed, because it "
                f"{adapter.unmixable}. Ask for it by its name alone"
            )
        if adapter.text is not base:
            if text is not base and adapter.text != text:
                raise InvalidArgumentError(
                    f"adapters {shown(first_name)} and {shown(name)} cannot be mixed, because "
                    "their tokenizers, templates or generation configs differ. Give both the same"
                )
            first_name, text = name, adapter.text
        totals[adapter.digest] = (adapter, weight + totals.get(adapter.digest, (None, 0.0))[1])
    # In a fixed order, so that a+b and b+a are one mix.
    terms = tuple(totals[digest] for digest in sorted(totals))
    return Selection(terms, text, pinned, tuple(sorted({name for name, _, _ in named})))
