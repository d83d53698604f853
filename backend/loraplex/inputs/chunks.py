"""The one form that every prompt takes inside the engine: ordered, typed parts."""

import base64
import binascii
from collections.abc import Sequence
from typing import NamedTuple

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.parsing import require_utf8


class Chunk(NamedTuple):
    """A part of a prompt, such as Chunk("Describe it.") or Chunk(data, "image/png").

    `;base64` at the end of the type marks encoded data.
    """

    data: str | bytes | Sequence[int]
    media_type: str = "text/plain"

    @property
    def is_text(self) -> bool:
        return self._fields_of_type()[0].startswith("text/")

    def text(self, label: str) -> str:
        """`label` says where in the request it is."""
        for field in self._fields_of_type():
            if field.startswith("charset=") and field[8:].strip('"') not in _CHARSETS:
                raise InvalidArgumentError(f"{label} has {shown(field)}: send text as UTF-8")
        if isinstance(self.data, str) and "base64" not in self._fields_of_type():
            return require_utf8(self.data, label)
        try:
            return self.content(label).decode()
        except UnicodeDecodeError as error:
            raise InvalidArgumentError(
                f"{label} is not valid UTF-8 at byte {error.start}"
            ) from None

    def content(self, label: str) -> bytes:
        if not isinstance(self.data, str | bytes):
            raise InvalidArgumentError(f"{label} must hold a string or bytes")
        data = self.data.encode(errors="replace") if isinstance(self.data, str) else self.data
        if "base64" not in self._fields_of_type():
            return data
        # Tools wrap its lines, drop its padding, or use the alphabet for URLs.
        data = data.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
        try:
            return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
        except binascii.Error as error:
            raise InvalidArgumentError(f"{label} is not valid base64: {error}") from None

    def _fields_of_type(self) -> list[str]:
        return [field.strip() for field in self.media_type.lower().split(";")]


# The type of a chunk whose data are token ids already.
TOKENS = "application/x-token-ids"
_CHARSETS = ("utf-8", "utf8", "us-ascii")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def pair_chunks(chunks: object, types: object) -> list[Chunk]:
    """From the two lists that carry them over the wire."""
    if not isinstance(chunks, list) or not isinstance(types, list):
        raise InvalidArgumentError("chunks and chunk_types go together, as two lists")
    if len(chunks) != len(types):
        raise InvalidArgumentError(
            f"chunks has {len(chunks)} entries and chunk_types has {len(types)}: give each a type"
        )
    return [
        Chunk(data, kind.decode(errors="replace") if isinstance(kind, bytes) else str(kind))
        for data, kind in zip(chunks, types, strict=True)
    ]
