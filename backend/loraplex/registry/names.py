"""What an adapter's id says by its text alone: a name, a version of one, or a mix."""

import contextlib
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from loraplex.runtime.errors import InvalidArgumentError, shown

MAX_TERMS, MAX_ID_LENGTH = 32, 4096
_MAX_WEIGHT = 1e6
_TERM = re.compile(
    r"\s*+(.*?\S)\s*+:\s*+([-+]?(?>\d+\.?\d*|\.\d+)(?:[eE][-+]?\d++)?)\s*+(?:\+(?=.)|\Z)"
)
_VERSIONED = re.compile(r"(.+)@([1-9][0-9]{0,17})", re.DOTALL)
_NEW_NAME = re.compile(r"\w[\w.@=-]{0,99}(/\w[\w.@=-]{0,99}){0,7}")

Patterns = Sequence[str] | None


def is_visible(name: str, patterns: Patterns) -> bool:
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)


def is_plain_path(name: str) -> bool:
    """Whether it stays below a folder, and passes through no hidden one."""
    return all(part and not part.startswith(".") for part in name.split("/"))


def is_new_name(name: str) -> bool:
    """Whether a push or an alias may take it."""
    return _NEW_NAME.fullmatch(name) is not None


def require_new_name(name: str) -> None:
    if not is_new_name(name):
        raise InvalidArgumentError(
            "an adapter's name is letters, digits and _ . @ = -, perhaps in folders as a/b"
        )


def split_version(name: str) -> tuple[str, int | None]:
    match = _VERSIONED.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def first_name(adapter_id: str) -> str:
    """The first of a mix's names in the alphabet, without its version."""
    if ":" in adapter_id and len(adapter_id) <= MAX_ID_LENGTH:
        with contextlib.suppress(InvalidArgumentError):
            adapter_id = min(name for name, _ in parse_mix(adapter_id))
    return split_version(adapter_id[:MAX_ID_LENGTH])[0]


def names_in(adapter_id: str) -> list[str]:
    return [name for name, _ in parse_mix(adapter_id)] if ":" in adapter_id else [adapter_id]


def parse_mix(text: str) -> list[tuple[str, float]]:
    terms: list[tuple[str, float]] = []
    at = 0
    while at < len(text):
        match = _TERM.match(text, at)
        if not match or ":" in match[1].rpartition("+")[0] or abs(float(match[2])) > _MAX_WEIGHT:
            raise InvalidArgumentError(
                f"{shown(text)} is neither an adapter's name nor a mix such as 'a:0.7+b:0.3', "
                f"with finite weights of at most {_MAX_WEIGHT:g}"
            )
        terms.append((match[1], float(match[2])))
        at = match.end()
    if len(terms) > MAX_TERMS:
        raise InvalidArgumentError(f"the mix {shown(text)} has more than {MAX_TERMS} terms")
    return terms


def choose_target(alias: str, targets: Mapping[str, float], user: str) -> str:
    """By rendezvous hashing: a target whose weight grows keeps every user that it had."""

    def distance(target: str) -> float:
        digest = hashlib.sha256(ascii((alias, target, user)).encode()).digest()
        return -math.log((int.from_bytes(digest[:6]) + 1) / 2**48) / targets[target]

    return min((target for target in targets if targets[target] > 0), key=distance)
