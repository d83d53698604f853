"""One JSON object of a request, each of whose fields is read, known to do nothing, or refused."""

import json
from collections.abc import Container, Mapping
from typing import Any

from loraplex_client.errors import InvalidArgumentError

_KINDS = {str: "a string", int: "a whole number", bool: "true or false"}
_KINDS |= {list: "a list", dict: "an object"}


class FieldError(InvalidArgumentError):
    def __init__(self, field: str, complaint: str) -> None:
        super().__init__(f"{field[:80]} {complaint}")
        self.field = field[:80]


class Body:
    """Hands out each field once, so that what is left over can be refused. Null is unset.

    `path` is where a nested object is in the request, as in "messages[0]".
    """

    def __init__(self, fields: Any, path: str = "", num_bytes: int = 0) -> None:
        if not isinstance(fields, dict):
            raise FieldError(path, "must be an object")
        self.path, self.num_bytes = path, num_bytes
        self._prefix = f"{path}." if path else ""
        self._fields = {name: value for name, value in fields.items() if value is not None}

    def take(self, name: str, *kinds: type, required: bool = False) -> Any:
        value = self._fields.pop(name, None)
        if value is None and required:
            raise self.error(name, "is required")
        if value is not None and kinds and type(value) not in kinds:
            raise self.error(name, f"must be {' or '.join(_KINDS[kind] for kind in kinds)}")
        return value

    def take_one_of(self, name: str, *values: str) -> str:
        """The first value is the default."""
        if (value := self.take(name, str)) not in (None, *values):
            raise self.error(name, f"must be {' or '.join(values)}")
        return value or values[0]

    def take_object(self, name: str, *, required: bool = False) -> "Body":
        return Body(self.take(name, dict, required=required) or {}, self._prefix + name)

    def take_objects(self, name: str, *, required: bool = False) -> list["Body"]:
        items = self.take(name, list, required=required) or []
        return [Body(item, f"{self._prefix}{name}[{index}]") for index, item in enumerate(items)]

    def take_rest(self) -> dict[str, Any]:
        rest, self._fields = self._fields, {}
        return rest

    def error(self, name: str, complaint: str) -> FieldError:
        return FieldError(self._prefix + name, complaint)

    def finish(
        self, ignored: Container[str] = (), neutral: Mapping[str, tuple[Any, ...]] | None = None
    ) -> None:
        """`neutral` has the fields that are not implemented, with the values that do nothing."""
        for name, value in self._fields.items():
            if neutral and name in neutral:
                if not neutral[name]:
                    raise self.error(name, "is not implemented")
                if value not in neutral[name]:
                    raise self.error(name, f"is implemented only as {json.dumps(neutral[name][0])}")
            elif name not in ignored:
                raise self.error(name, "is not a field that this server knows")
