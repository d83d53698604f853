"""Which folders an `adapter_id` means. The file system is the only register."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from loraplex.adapters.files import CONFIG_FILE
from loraplex.errors import InvalidArgumentError, NotFoundError, shown
from loraplex.paths import to_path, to_text

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", re.ASCII)
_TERM = re.compile(
    r"\s*+(.*?\S)\s*+:\s*+([-+]?(?>\d+\.?\d*|\.\d+)(?:[eE][-+]?\d++)?)\s*+(?:\+(?=.)|\Z)"
)
_UPLOAD = re.compile(r"\.upload-\w{1,64}", re.ASCII)
_MAX_TERMS, _MAX_WEIGHT, _MAX_ID_LENGTH = 32, 1e6, 4096


class Term(NamedTuple):
    name: str
    weight: float
    source: Path | str  # a folder, or a hub id that is not downloaded yet


Patterns = Sequence[str] | None


def is_visible(name: str, patterns: Patterns) -> bool:
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)


class Catalog:
    """Folders whose names start with a dot are passed over: copies in progress live there."""

    def __init__(
        self, root: str | None, aliases: Sequence[str], hub_patterns: Sequence[str]
    ) -> None:
        self._root = None if root is None else to_path(root).expanduser().absolute()
        if self._root is not None and not self._root.is_dir():
            raise InvalidArgumentError(f"the adapter folder {self._root} does not exist")
        self._hub_patterns = hub_patterns
        self.downloaded: dict[str, Path] = {}  # by hub id
        self._aliases: dict[str, Path | str] = {}
        self.base_names: set[str] = set()  # aliases of the base model itself
        for alias in aliases:
            name, _, target = alias.partition("=")
            if name in self._aliases or name in self.base_names:
                raise InvalidArgumentError(f"--adapter gives the name {shown(name)} twice")
            if not target or target in self.base_names:
                self.base_names.add(name)
            else:
                self._aliases[name] = self._read_target(name, target)

    def resolve(self, adapter_id: str, patterns: Patterns = None) -> list[Term]:
        """An exact name wins over a mix."""
        if len(adapter_id) > _MAX_ID_LENGTH:
            raise NotFoundError(f"no adapter {shown(adapter_id)}")
        try:
            return [Term(adapter_id, 1.0, self.source(adapter_id, patterns))]
        except NotFoundError:
            if ":" not in adapter_id:
                raise
        return [
            Term(name, weight, self.source(name, patterns))
            for name, weight in _parse_mix(adapter_id)
        ]

    def source(self, name: str, patterns: Patterns = None) -> Path | str:
        if not is_visible(name, patterns):
            self._below_root(name)  # which refuses what it would refuse of anyone
            raise NotFoundError(f"no adapter {shown(name)}")
        if name in self.base_names:
            raise InvalidArgumentError(f"{shown(name)} is the base model: leave it out")
        source = self._aliases.get(name) or self._below_root(name)
        if name not in self._aliases and not _holds_adapter(source):
            allowed = is_visible(name, self._hub_patterns)
            source = name if allowed and _HUB_ID.fullmatch(name) else None
        if isinstance(source, str):
            return self.downloaded.get(source, source)
        if source is None or not _holds_adapter(source):
            raise NotFoundError(f"no adapter {shown(name)}")
        return source

    def names(self, patterns: Patterns = None) -> list[str]:
        found: set[str] = set()
        if patterns is None or set("*?[").intersection("".join(patterns)):
            found.update(_walk(self._root, "", ()) if self._root else ())
        else:  # plain names need no walk through thousands of folders
            for name in patterns:
                with contextlib.suppress(InvalidArgumentError):
                    found.update([name] * _holds_adapter(self._below_root(name)))
        requested = self.downloaded.copy().keys() - self._aliases.values()
        found |= self._aliases.keys() | requested | self.base_names
        return sorted(name for name in found if is_visible(name, patterns))

    def staged(self, upload: str, name: str) -> Path:
        """The hidden folder in which an upload waits to become that adapter."""
        if name in self._aliases or name in self.base_names:
            raise InvalidArgumentError(f"{shown(name)} is an alias, which would hide the upload")
        if (
            self._root is None
            or not _UPLOAD.fullmatch(upload)
            or not (self._root / upload).is_dir()
        ):
            raise NotFoundError(f"no upload {shown(upload)}")
        return self._root / upload

    def _below_root(self, name: str) -> Path | None:
        parts = name.split("/")
        if name.startswith("/") or ".." in parts:
            raise InvalidArgumentError(
                f"the adapter name {shown(name)} leaves the adapter folder. "
                "A name is a path below it"
            )
        visible = all(part and not part.startswith(".") for part in parts)
        return self._root / to_path(name) if self._root and visible else None

    def _read_target(self, name: str, target: str) -> Path | str:
        """A path, another adapter's name, or a hub id."""
        if target in self._aliases:
            return self._aliases[target]
        is_path = target.startswith(("/", ".", "~"))
        folders = [None if is_path else self._below_root(target), to_path(target).expanduser()]
        if folder := next(filter(_holds_adapter, folders), None):
            return folder.absolute()
        if _HUB_ID.fullmatch(target):
            return target
        raise InvalidArgumentError(
            f"--adapter {name}={target}: that is no adapter's folder, name or hub id"
        )


def first_name(adapter_id: str) -> str:
    """The first of a mix's names in the alphabet, by its text alone."""
    if ":" in adapter_id and len(adapter_id) <= _MAX_ID_LENGTH:
        with contextlib.suppress(InvalidArgumentError):
            return min(name for name, _ in _parse_mix(adapter_id))
    return adapter_id[:_MAX_ID_LENGTH]


def _parse_mix(text: str) -> list[tuple[str, float]]:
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
    if len(terms) > _MAX_TERMS:
        raise InvalidArgumentError(f"the mix {shown(text)} has more than {_MAX_TERMS} terms")
    return terms


def _holds_adapter(folder: Path | str | None) -> bool:
    # Unlike Path.is_file, this is false for names too long for the file system.
    return folder is not None and os.path.isfile(Path(folder, CONFIG_FILE))  # noqa: PTH113


def _walk(folder: Path, prefix: str, ancestors: tuple[tuple[int, int], ...]) -> Iterator[str]:
    """Follows links, as hub caches and Kubernetes volumes need, but never in a circle."""
    try:
        status = folder.stat()
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
        folders = [entry for entry in entries if entry.is_dir()]
    except OSError:
        return
    if (identity := (status.st_dev, status.st_ino)) in ancestors:
        return
    if prefix and any(entry.name == CONFIG_FILE for entry in entries):
        yield to_text(prefix[:-1])
    for entry in folders:
        yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*ancestors, identity))
