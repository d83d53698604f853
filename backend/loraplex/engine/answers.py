"""Gathers updates into whole answers, for `Engine.generate`."""

from collections.abc import Iterable

from loraplex.engine.outputs import Output, Update
from loraplex.inputs.request import Request
from loraplex.runtime.errors import LoraplexError


class Answers:
    def __init__(self, requests: Iterable[Request], *, keeps_errors: bool) -> None:
        self.unfinished = dict.fromkeys(requests)
        self._keeps_errors = keeps_errors
        self._samples: dict[Request, dict[int, Output]] = {r: {} for r in self.unfinished}
        self._errors: dict[Request, LoraplexError] = {}

    def take(self, update: Update) -> None:
        """Raises the update's error, unless errors are kept."""
        if update.final:
            del self.unfinished[update.request]
        if update.error and not self._keeps_errors:
            raise update.error
        if update.error:
            self._errors[update.request] = update.error
        for output in update.outputs:
            whole = self._samples[update.request].setdefault(output.index, output)
            if whole is not output:
                whole.extend(output)

    def of(self, request: Request) -> list[Output] | LoraplexError:
        samples = self._samples[request]
        return self._errors.get(request) or [samples[index] for index in sorted(samples)]
