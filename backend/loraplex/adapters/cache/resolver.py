"""Which folders an `adapter_id` means. The file system is the only register."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from loraplex.adapters.peft.files import CONFIG_FILE
from loraplex.runtime.errors import InvalidArgumentError, NotFoundError, shown
from loraplex.runtime.paths import to_path, to_text

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", re.ASCII)
_TERM = re.compile(
    r"\s*+(.*?\S)\s*+:\s*+([-+]?(?>\d+\.?\d*|\.\d+)(?:[eE][-+]?\d++)?)\s*+(?:\+(?=.)|\Z)"
)
_WILDCARD = re.compile(r"[*?\[]")
_UPLOAD = re.compile(r"\.upload-\w{1,64}", re.ASCII)
_MAX_TERMS, _MAX_WEIGHT, _MAX_ID_LENGTH = 32, 1e6, 4096


class Term(NamedTuple):
    name: str
    weight: float
    source: Path | str  # a folder, or a hub id that is not downloaded yet


class _FolderOrHubId(NamedTuple):
    """An alias's target that could be either, and was no adapter's folder at the start."""

    hub_id: str
    folders: tuple[Path, ...]


Patterns = Sequence[str] | None


def is_visible(name: str, patterns: Patterns) -> bool:
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)


def is_hub_id(text: str) -> bool:
    return _HUB_ID.fullmatch(text) is not None


class AdapterResolver:
    """Folders whose names start with a dot are passed over: copies in progress live there."""

    def __init__(
        self, root: str | None, aliases: Sequence[str], hub_patterns: Sequence[str]
    ) -> None:
        self._root = None if root is None else to_path(root).expanduser().absolute()
        if self._root is not None and not self._root.is_dir():
            raise InvalidArgumentError(f"the adapter folder {self._root} does not exist")
        self._hub_patterns = hub_patterns
        self.downloaded: dict[str, Path] = {}  # by hub id
        self._aliases: dict[str, Path | _FolderOrHubId] = {}
        self.base_names: set[str] = set()  # aliases of the base model itself
        for alias in aliases:
            name, _, target = alias.partition("=")
            if name in self._aliases or name in self.base_names:
                raise InvalidArgumentError(f"--adapter gives the name {shown(name)} twice")
            if not target or target in self.base_names:
                self.base_names.add(name)
            else:
                self._aliases[name] = self._read_target(name, target)
                if readings := self.readings(name):
                    log.info("%s. Until then it is taken as a hub id", readings)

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
        target = self._aliases.get(name) or self._below_root(name)
        if isinstance(target, _FolderOrHubId):
            folder = next(filter(_holds_adapter, target.folders), None)
            return folder or self.downloaded.get(target.hub_id, target.hub_id)
        if target and _holds_adapter(target):
            return target
        is_alias = name in self._aliases
        if not is_alias and is_visible(name, self._hub_patterns) and is_hub_id(name):
            return self.downloaded.get(name, name)
        cause = ""
        if target and os.path.isdir(target):  # noqa: PTH112
            is_open = os.access(target, os.X_OK)
            cause = f": its folder {f'has no {CONFIG_FILE}' if is_open else 'may not be read'}"
        elif is_alias:
            cause = ": the folder that it stands for is gone"
        raise NotFoundError(f"no adapter {shown(name)}{cause}")

    def readings(self, name: str) -> str | None:
        """What an alias may mean, if that is open."""
        if not isinstance(target := self._aliases.get(name), _FolderOrHubId):
            return None
        return (
            f"adapter {shown(name)} is {shown(target.hub_id)}, which may be a folder or a hub id. "
            f"As a folder, it is served once {' or '.join(map(to_text, target.folders))} "
            f"holds an {CONFIG_FILE}"
        )

    def names(self, patterns: Patterns = None) -> list[str]:
        """Walks only where a pattern could match, so a tenant's listing costs only its own."""
        found: set[str] = set()
        stems = []  # the text before each pattern's first wildcard
        for pattern in ["*"] if patterns is None else patterns:
            if wildcard := _WILDCARD.search(pattern):
                stems.append(pattern[: wildcard.start()])
            else:
                with contextlib.suppress(InvalidArgumentError):
                    found.update([pattern] * _holds_adapter(self._below_root(pattern)))
        if stems and self._root:
            found.update(_walk(str(self._root), "", tuple(stems), ()))
        aliased = {x.hub_id for x in self._aliases.values() if isinstance(x, _FolderOrHubId)}
        found |= self._aliases.keys() | (self.downloaded.copy().keys() - aliased) | self.base_names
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

    def _read_target(self, name: str, target: str) -> Path | _FolderOrHubId:
        """A path, another adapter's name, or a hub id."""
        if target in self._aliases:
            return self._aliases[target]
        is_path = target.startswith(("/", ".", "~"))
        places = [None if is_path else self._below_root(target), to_path(target).expanduser()]
        folders = tuple(dict.fromkeys(place.absolute() for place in places if place))
        if folder := next(filter(_holds_adapter, folders), None):
            return folder
        if is_hub_id(target):
            return _FolderOrHubId(target, folders)
        raise InvalidArgumentError(
            f"--adapter {name}={target}: that is no adapter's folder, name or hub id. "
            f"There is no {CONFIG_FILE} in {' or '.join(map(to_text, folders))}"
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
    return folder is not None and os.path.isfile(f"{folder}/{CONFIG_FILE}")  # noqa: PTH113


def _walk(
    folder: str, prefix: str, stems: tuple[str, ...], ancestors: tuple[tuple[int, int], ...]
) -> Iterator[str]:
    """The names below `folder` that may start with one of the stems.

    Follows links, as hub caches and Kubernetes volumes need, but never in a circle.
    """
    try:
        status = os.stat(folder)  # noqa: PTH116
        if (identity := (status.st_dev, status.st_ino)) in ancestors:
            return
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError:
        return
    for entry in entries:
        if entry.name == CONFIG_FILE:
            if prefix:
                yield prefix[:-1]
        # A link is tried as a folder: asking where a looped one leads would raise.
        elif entry.is_symlink() or entry.is_dir():
            below = f"{prefix}{to_text(entry.name)}/"
            if below.startswith(stems) or any(stem.startswith(below) for stem in stems):
                yield from _walk(entry.path, below, stems, (*ancestors, identity))
