"""A bucket's objects, through obstore, with its errors in our words."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore import exceptions
from obstore.store import from_url

from loraplex.registry.records import MAX_RECORD_BYTES
from loraplex.runtime.errors import InvalidArgumentError, UnavailableError

_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
# A request for an answer may be waiting on a look-up. A transfer may be of gigabytes.
_LOOK_UP_SECONDS, _TRANSFER_SECONDS = 2, 600
_MISSING = (FileNotFoundError, exceptions.NotFoundError)


class Objects:
    """Credentials and endpoints come from the provider's usual environment variables."""

    def __init__(self, url: str) -> None:
        if url.partition(":")[0] not in _SCHEMES:
            raise InvalidArgumentError("a bucket's URL starts with s3://, gs:// or az://")
        try:
            self._quick, self._slow = _open(url, _LOOK_UP_SECONDS), _open(url, _TRANSFER_SECONDS)
        except (exceptions.BaseError, ValueError) as error:
            raise InvalidArgumentError(f"cannot use {url}: {_reason(error)}") from None

    def read(self, path: str) -> tuple[bytes, Any] | None:
        """A small object, and the tag by which `replace` knows that it has not changed since."""
        with _failures(), contextlib.suppress(*_MISSING):
            found = self._quick.get(path)
            if (meta := found.meta)["size"] > MAX_RECORD_BYTES:
                raise InvalidArgumentError(f"{path} is over {MAX_RECORD_BYTES} bytes")
            return bytes(found.bytes()), {x: meta[x] for x in ("e_tag", "version") if meta[x]}
        return None

    def replace(self, path: str, data: bytes, tag: Any) -> bool:
        """False if another writer came first. With no tag, the object must not exist."""
        lost = (exceptions.PreconditionError, exceptions.AlreadyExistsError)
        with _failures(), contextlib.suppress(*lost):
            self._slow.put(path, data, mode=tag or "create")
            return True
        return False

    def write(self, path: str, content: bytes | Path) -> None:
        with _failures():
            self._slow.put(path, content)

    def download(self, path: str, size: int, e_tag: str | None, file: Path) -> None:
        changed = UnavailableError("the adapter changed in the bucket meanwhile. Try again")
        with _failures():
            try:
                found = self._slow.get(path, options={"if_match": e_tag} if e_tag else None)
            except (*_MISSING, exceptions.PreconditionError):
                raise changed from None
            if found.meta["size"] != size:
                raise changed
            with file.open("wb") as out:
                out.writelines(found.stream(2**20))
                out.flush()
                os.fsync(out.fileno())

    def exists(self, path: str) -> bool:
        with _failures(), contextlib.suppress(*_MISSING):
            return bool(self._quick.head(path))
        return False

    def children(self, folder: str) -> tuple[list[Any], list[str]]:
        """The objects and the folders directly in it."""
        with _failures():
            found = self._quick.list_with_delimiter(folder)
        return list(found["objects"]), list(found["common_prefixes"])

    def below(self, folder: str) -> Iterator[Any]:
        with _failures():
            for page in self._slow.list(folder or None, chunk_size=1000):
                yield from page

    def delete(self, paths: list[str]) -> None:
        for path in paths:
            with _failures(), contextlib.suppress(*_MISSING):
                self._slow.delete(path)


def _open(url: str, seconds: float) -> Any:
    client: Any = {
        "timeout": timedelta(seconds=seconds),
        "connect_timeout": timedelta(seconds=_LOOK_UP_SECONDS),
        "allow_http": True,  # which only an endpoint that the operator names can use
    }
    retries: Any = {"max_retries": 2, "retry_timeout": timedelta(seconds=seconds)}
    return from_url(url, client_options=client, retry_config=retries)


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except (exceptions.BaseError, ValueError) as error:
        raise UnavailableError(f"the bucket cannot be used: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    """Callers see it, so it names no endpoint."""
    return re.sub(r"https?://\S+", "the store", str(error).partition("\n")[0])[:300]
