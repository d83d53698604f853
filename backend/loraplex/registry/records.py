"""The records that a registry keeps beside its adapters, and their JSON."""

import json
import secrets
from collections.abc import Container
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from loraplex.registry.files import ADAPTER_FILES
from loraplex.runtime.errors import InvalidArgumentError, NotFoundError, shown

FORMAT = 1
MAX_RECORD_BYTES = 4 * 2**20


def _known_file(name: str) -> str:
    if name not in ADAPTER_FILES:
        raise ValueError(name)
    return name


# Both become parts of paths.
Id = Annotated[str, Field(pattern=r"^[0-9a-f]{24}$")]
FileName = Annotated[str, AfterValidator(_known_file)]


def new_id() -> str:
    return secrets.token_hex(12)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)
    format: Literal[1] = 1

    def dump(self) -> bytes:
        return json.dumps(self.model_dump()).encode()


R = TypeVar("R", bound=Record)


def parse_record(kind: type[R], data: bytes, where: str) -> R:
    try:
        fields = json.loads(data)
        if fields["format"] <= FORMAT:
            return kind.model_validate(fields)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InvalidArgumentError(f"{where} is damaged. Restore it, or remove it") from None
    raise InvalidArgumentError(
        f"{where} has format {shown(fields['format'])}, and this Loraplex reads only format "
        f"{FORMAT}. Upgrade Loraplex"
    )


class Alias(Record):
    """An empty target is the base model."""

    targets: Annotated[dict[str, Annotated[float, Field(ge=0)]], Field(min_length=1)]


class Version(BaseModel):
    model_config = ConfigDict(frozen=True)
    version: int = 0
    id: Id  # of the folder that holds its files
    files: dict[FileName, int]  # with their sizes
    digest: str | None
    created: int
    replaced: int | None = None  # the version that was current before it


class History(Record):
    versions: tuple[Version, ...] = ()  # oldest first
    current: int | None = None
    last: int = 0  # the highest number that was ever given
    is_loaded: bool = False  # a trainer made it, and may unload it

    def get(self, number: int | None) -> Version | None:
        return next((each for each in self.versions if each.version == number), None)

    def added(self, version: Version) -> Self:
        new = version.model_copy(update={"version": self.last + 1, "replaced": self.current})
        changes = {"versions": (*self.versions, new), "current": new.version, "last": new.version}
        return self.model_copy(update=changes)

    def trimmed(self, count: int, spared: Container[int]) -> Self:
        kept = [
            each
            for index, each in enumerate(self.versions, -len(self.versions))
            if index >= -count or each.version in spared or each.version == self.current
        ]
        return self.model_copy(update={"versions": tuple(kept)})

    def rolled_back(self, name: str, number: int | None) -> Self:
        """With no number, to the version that the current one replaced, or else the one below."""
        current, numbers = self.get(self.current), [each.version for each in self.versions]
        if number is None:
            earlier = [own for own in numbers if current is None or own < current.version]
            if not earlier:
                raise InvalidArgumentError(f"{shown(name)} has no earlier version to go back to")
            number = current.replaced if current and current.replaced in earlier else earlier[-1]
        if number not in numbers:
            kept = ", ".join(map(str, numbers)) or "none"
            raise NotFoundError(f"{shown(name)} has no version {number}. It has {kept}")
        return self.model_copy(update={"current": number})
