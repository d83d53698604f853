"""Checks values with pydantic, and words its complaints as a user would."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import require_utf8

T = TypeVar("T")
# Left to itself, pydantic would describe each of a million bad items.
ListOf = Annotated[list[T], Field(fail_fast=True)]


@dataclass(frozen=True, eq=False)
class Rule:
    """A pydantic type, and the words that complete "NAME must be ..." for a value that fails it."""

    annotation: Any
    wanted: str
    shows_value: bool = True  # not where the value may be a secret

    def __call__(self, name: str, value: Any) -> Any:
        """Returns the value as that type. Raises InvalidArgumentError, which names it `name`."""
        try:
            return self._adapter.validate_python(value)
        except ValidationError as failure:
            for error in failure.errors(include_url=False):
                if error["type"] == "string_unicode" and isinstance(error["input"], str):
                    require_utf8(error["input"], name)
        given = f", not {shown(value)}" if self.shows_value else ""
        raise InvalidArgumentError(f"{name} must be {self.wanted}{given}")

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)
