"""Who is calling, and which adapters exist for them."""

import hashlib
import json
import logging
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from loraplex_client.errors import InvalidArgumentError
from loraplex_client.gateway.options import GatewayOptions

log = logging.getLogger(__name__)

_KEY = re.compile(r"[!-~]{1,512}")
_MAX_PATTERNS, _MAX_PATTERN_LENGTH = 1024, 512  # the server's limits


class Caller(NamedTuple):
    # For all models, or by model. None for one who sees every adapter.
    patterns: list[str] | dict[str, list[str]] | None = None
    secret: str = ""
    is_admin: bool = False

    def patterns_on(self, model: str) -> list[str] | None:
        return self.patterns.get(model, []) if isinstance(self.patterns, dict) else self.patterns

    def salt(self, asked: Any) -> Any:
        """A tenant's own, or a part of it. No other caller can spell it without the key."""
        return _digest(json.dumps([self.secret, asked or ""])) if self.secret else asked


class Keys:
    """Looked up by digest, so that the time taken says nothing of a key."""

    def __init__(self, options: GatewayOptions) -> None:
        self._is_open = options.api_key is None and options.keys is None
        self._fixed: dict[str, Caller] = {}
        for flag, key in (("--api-key", options.api_key), ("--admin-key", options.admin_key)):
            if key is not None:
                if _digest(_checked(key, flag)) in self._fixed:
                    raise InvalidArgumentError("--admin-key must differ from --api-key")
                self._fixed[_digest(key)] = Caller(is_admin=flag == "--admin-key")
        self._path = None if options.keys is None else Path(options.keys)
        self._stamp = self._look()
        self._tenants = self._read()

    def identify(self, authorization: str) -> Caller | None:
        scheme, _, key = authorization.partition(" ")
        if (stamp := self._look()) != self._stamp:
            self._stamp = stamp
            try:
                self._tenants = self._read()
            except InvalidArgumentError as error:
                log.warning("the earlier keys still hold: %s", error)
        digest = _digest(key.strip()) if scheme.lower() == "bearer" else ""
        known = self._fixed.get(digest) or self._tenants.get(digest)
        return known or (Caller() if self._is_open else None)

    def _look(self) -> object:
        try:
            status = self._path and self._path.stat()
        except OSError:
            return None
        return status and (status.st_ino, status.st_size, status.st_ctime_ns)

    def _read(self) -> dict[str, Caller]:
        """No message quotes the file, since it holds secrets."""
        if self._path is None:
            return {}
        try:
            data = self._path.read_bytes()
            text = data.decode(json.detect_encoding(data))
            entries = self._parse(text)
        except OSError as error:
            raise InvalidArgumentError(f"cannot read {self._path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            line = re.search(r"line \d+", str(error))
            raise InvalidArgumentError(
                f"{self._path} is not valid TOML or JSON{f' at {line[0]}' if line else ''}"
            ) from None
        tenants = {}
        for number, (key, patterns) in enumerate(entries.items(), 1):
            where = f"key {number} of {self._path}"
            if isinstance(patterns, dict):
                patterns = {model: _patterns(own, where) for model, own in patterns.items()}
            else:
                patterns = _patterns(patterns, where)
            if _digest(_checked(key, where)) in self._fixed:
                raise InvalidArgumentError(f"{where} is also --api-key or --admin-key")
            tenants[_digest(key)] = Caller(patterns, key)
        return tenants

    def _parse(self, text: str) -> dict[str, Any]:
        def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            if len(dict(pairs)) < len(pairs):
                raise InvalidArgumentError(f"{self._path} gives a key twice")
            return dict(pairs)

        if not text.strip():  # as it is while it is being rewritten
            raise InvalidArgumentError(f"{self._path} is empty. For no keys, write {{}}")
        if text.lstrip().startswith("{"):
            return json.loads(text, object_pairs_hook=unique)
        return tomllib.loads(text)


def _patterns(value: Any, where: str) -> list[str]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list) or not all(
        isinstance(x, str) and ", " not in x for x in patterns
    ):
        raise InvalidArgumentError(f'{where} needs a list, as in "KEY" = ["acme/*", "shared"]')
    if len(patterns) > _MAX_PATTERNS or any(len(x) > _MAX_PATTERN_LENGTH for x in patterns):
        raise InvalidArgumentError(
            f"{where} may have {_MAX_PATTERNS} patterns, each of {_MAX_PATTERN_LENGTH} characters"
        )
    return patterns


def _checked(key: str, what: str) -> str:
    if not _KEY.fullmatch(key):
        raise InvalidArgumentError(f"{what} must be 1 to 512 printable ASCII characters, no spaces")
    return key


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
