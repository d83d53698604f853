"""Reads the keys file. No message quotes it, since it holds secrets."""

import glob
import hashlib
import json
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from loraplex_client.errors import InvalidArgumentError

_KEY = re.compile(r"[!-~]{1,512}")
_HASHED = re.compile(r"sha256:([0-9a-f]{64})", re.IGNORECASE)
_TENANT_NAME = re.compile(r"\w[\w.@-]{0,99}")
_MAX_PATTERNS, _MAX_PATTERN_LENGTH = 1024, 512  # the server's limits
_MAX_FILE_BYTES = 64 * 2**20

# For all models, or by model.
Patterns = list[str] | dict[str, list[str]]


class Limits(NamedTuple):
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_open_requests: int | None = None


_TENANT_KEYS = ("keys", "adapters", "base_model", "push", "weight", *Limits._fields)


class Caller(NamedTuple):
    name: str = "(anonymous)"  # in the usage and the log
    patterns: Patterns | None = None  # None for one who sees every adapter
    secret: str = ""
    is_admin: bool = False
    is_tenant: bool = False  # then all its requests get one share
    weight: float = 1.0
    may_use_base: bool = True
    pushes: Patterns = []  # noqa: RUF012
    limits: Limits = Limits()

    def patterns_on(self, model: str) -> list[str] | None:
        return None if self.patterns is None else _on(self.patterns, model)

    def pushes_on(self, model: str) -> list[str] | None:
        return None if self.is_admin else _on(self.pushes, model)

    def salt(self, asked: Any) -> Any:
        """A tenant's own, or a part of it. No other caller can spell it without the key."""
        return digest(json.dumps([self.secret, asked or ""])) if self.secret else asked


def read_keys(path: Path, taken: set[str]) -> dict[str, Caller]:
    """By each key's digest, which may be none of `taken`."""
    entries, callers = _load(path), dict[str, Caller]()

    def add(key_digest: str, caller: Caller, where: str) -> None:
        if key_digest in taken:
            raise InvalidArgumentError(f"{where} is also --api-key or --admin-key")
        if callers.setdefault(key_digest, caller) is not caller:
            raise InvalidArgumentError(f"{where} is given twice")

    for number, (key, value) in enumerate(entries.items(), 1):
        is_table = isinstance(value, dict) and (not value or dict in map(type, value.values()))
        if key == "tenants" and is_table:
            for index, (name, table) in enumerate(value.items(), 1):
                digests, tenant = _read_tenant(name, table, f"tenant {index} of {path}")
                for own in digests:
                    add(own, tenant, f"a key of tenant {index} of {path}")
        else:
            own = digest(checked(key, where := f"key {number} of {path}"))
            add(own, Caller(f"(key {own[:8]})", _read_patterns(value, where), key), where)
    return callers


def checked(key: Any, what: str) -> str:
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        raise InvalidArgumentError(f"{what} must be 1 to 512 printable ASCII characters, no spaces")
    return key


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _on(patterns: Patterns, model: str) -> list[str]:
    return patterns.get(model, []) if isinstance(patterns, dict) else patterns


def _read_tenant(name: str, table: Any, where: str) -> tuple[list[str], Caller]:
    if not _TENANT_NAME.fullmatch(name) or not isinstance(table, dict):
        raise InvalidArgumentError(
            f"{where} must be a table, as in [tenants.acme], named in letters, digits and _ . @ -"
        )
    for number, key in enumerate(table, 1):
        if key not in _TENANT_KEYS:
            raise InvalidArgumentError(
                f"line {number} of the table of {where} sets none of {', '.join(_TENANT_KEYS)}. "
                "A key with no tenant goes above the first table"
            )
    keys = [table["keys"]] if isinstance(table.get("keys"), str) else table.get("keys")
    if not isinstance(keys, list):
        raise InvalidArgumentError(f'{where} needs a list, as in keys = ["KEY"]')
    digests = [_read_key(key, f"each key of {where}") for key in keys]
    limits = Limits(*map(table.get, Limits._fields))
    for field, limit in limits._asdict().items():
        if limit is not None and not (type(limit) is int and 0 < limit < 2**53):
            raise InvalidArgumentError(f"{field} of {where} must be a whole number above 0")
    weight, may_use_base, push = (
        table.get("weight", 1),
        table.get("base_model", True),
        table.get("push", False),
    )
    if type(weight) not in (int, float) or not 0.001 <= weight <= 1000:
        raise InvalidArgumentError(f"weight of {where} must be from 0.001 to 1000")
    if not isinstance(may_use_base, bool):
        raise InvalidArgumentError(f"base_model of {where} must be true or false")
    own = [f"{glob.escape(name)}/*"]
    return digests, Caller(
        name,
        _read_patterns(table.get("adapters", own), f"adapters of {where}"),
        secret=" ".join([name, *sorted(digests)]),
        is_tenant=True,
        weight=weight,
        may_use_base=may_use_base,
        pushes=own * push if isinstance(push, bool) else _read_patterns(push, f"push of {where}"),
        limits=limits,
    )


def _read_key(key: Any, what: str) -> str:
    if match := _HASHED.fullmatch(checked(key, what)):
        return match[1].lower()
    if key.lower().startswith("sha256:"):
        raise InvalidArgumentError(f"{what} that starts with sha256: needs 64 hex digits after it")
    return digest(key)


def _read_patterns(value: Any, where: str) -> Patterns:
    if isinstance(value, dict):
        return {model: _read_list(own, where) for model, own in value.items()}
    return _read_list(value, where)


def _read_list(value: Any, where: str) -> list[str]:
    patterns = [value] if isinstance(value, str) else value
    if not isinstance(patterns, list) or not all(
        isinstance(x, str) and ", " not in x for x in patterns
    ):
        raise InvalidArgumentError(f'{where} needs a list, as in ["acme/*", "shared"]')
    if len(patterns) > _MAX_PATTERNS or any(len(x) > _MAX_PATTERN_LENGTH for x in patterns):
        raise InvalidArgumentError(
            f"{where} may have {_MAX_PATTERNS} patterns, each of {_MAX_PATTERN_LENGTH} characters"
        )
    return patterns


def _load(path: Path) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise InvalidArgumentError(f"{path} gives a key twice")
        return dict(pairs)

    try:
        with path.open("rb") as file:
            if len(data := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
                raise InvalidArgumentError(f"{path} is over {_MAX_FILE_BYTES} bytes")
        if not (text := data.decode(json.detect_encoding(data))).strip():  # as while it is saved
            raise InvalidArgumentError(f"{path} is empty. For no keys, write {{}}")
        if text.lstrip().startswith("{"):
            return json.loads(text, object_pairs_hook=unique)
        return tomllib.loads(text)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        line = re.search(r"line \d+", str(error))
        raise InvalidArgumentError(
            f"{path} is not valid TOML or JSON{f' at {line[0]}' if line else ''}"
        ) from None
