"""Which files an `adapter_id` means, through aliases, versions and mixes."""

import logging
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from loraplex.registry.disk_cache import Download
from loraplex.registry.files import CONFIG_FILE
from loraplex.registry.folder import FolderRegistry, holds_adapter
from loraplex.registry.interface import Found, Registry
from loraplex.registry.names import (
    MAX_ID_LENGTH,
    MAX_TERMS,
    Patterns,
    choose_target,
    is_plain_path,
    is_visible,
    parse_mix,
    split_version,
)
from loraplex.runtime.errors import InvalidArgumentError, NotFoundError, UnavailableError, shown
from loraplex.runtime.paths import to_path, to_text

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?", re.ASCII)
_UPLOAD = re.compile(r"\.upload-\w{1,64}", re.ASCII)
# For one id, over all its aliases. It also ends a circle.
_MAX_ALIASES = 64

Source = Path | str | Download  # the second is a hub id that is not downloaded yet


class Term(NamedTuple):
    name: str  # as the request gave it
    weight: float
    source: Source
    exact: str  # with its version, and past any aliases that were set while serving


class _FolderOrHubId(NamedTuple):
    """An alias's target that could be either, and was no adapter's folder at the start."""

    hub_id: str
    folders: tuple[Path, ...]


def is_hub_id(text: str) -> bool:
    return _HUB_ID.fullmatch(text) is not None


class AdapterResolver:
    """Folders whose names start with a dot are passed over: copies in progress live there."""

    def __init__(
        self, registry: Registry | None, aliases: Sequence[str], hub_patterns: Sequence[str]
    ) -> None:
        self.registry, self._hub_patterns = registry, hub_patterns
        self._root = registry.root if isinstance(registry, FolderRegistry) else None
        self.downloaded: dict[str, Path] = {}  # by hub id
        # Those of the settings. A target is first looked for in the registry, if it could be there.
        self._aliases: dict[str, Path | _FolderOrHubId | None] = {}
        self._stored_as: dict[str, str] = {}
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

    def resolve(self, adapter_id: str, patterns: Patterns = None, user: str = "") -> list[Term]:
        """Empty if an alias leads to the base model. `user` chooses a side of each split."""
        budget = iter(range(_MAX_ALIASES))
        terms = self._resolve(adapter_id, patterns, user or secrets.token_hex(8), budget)
        if len(terms) > MAX_TERMS:
            raise InvalidArgumentError(f"{shown(adapter_id)} has more than {MAX_TERMS} terms")
        return terms

    def source(self, name: str) -> Source:
        return self.term(name).source

    def term(self, name: str, patterns: Patterns = None) -> Term:
        """For a name or a version. A name that has an @ wins over a version."""
        self._check_path(name)
        if not is_visible(name, patterns):
            plain, number = split_version(name)
            may_see = number and is_visible(plain, patterns)
            if may_see and self.registry and (found := self.registry.find(plain, number)):
                return Term(name, 1.0, found.source, name)
            raise NotFoundError(f"no adapter {shown(name)}")
        if name in self.base_names:
            raise InvalidArgumentError(f"{shown(name)} is the base model: leave it out")
        stored = self._stored_as.get(name, "") if name in self._aliases else name
        if found := self._stored(stored):
            is_numbered = found.version is None or stored.endswith(f"@{found.version}")
            exact = stored if is_numbered else f"{stored}@{found.version}"
            return Term(name, 1.0, found.source, exact)
        return Term(name, 1.0, self._elsewhere(name), name)

    def targets(self, name: str) -> dict[str, float] | None:
        """If it is an alias that was set while serving."""
        stored = self._stored_as.get(name) if name in self._aliases else name
        if not stored or not self.registry or name in self.base_names:
            return None
        return self.registry.targets(stored)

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
        found = (
            {*self.registry.names(patterns), *self.registry.aliases()} if self.registry else set()
        )
        aliased = {x.hub_id for x in self._aliases.values() if isinstance(x, _FolderOrHubId)}
        found |= self._aliases.keys() | (self.downloaded.copy().keys() - aliased) | self.base_names
        return sorted(name for name in found if is_visible(name, patterns))

    def is_fixed(self, name: str) -> bool:
        """Whether the settings give that name its meaning."""
        return name in self._aliases or name in self.base_names or name in self.downloaded

    def staged(self, upload: str, name: str) -> Path:
        """The hidden folder in which an upload waits to become that adapter."""
        if name in self._aliases or name in self.base_names:
            raise InvalidArgumentError(f"{shown(name)} is an alias, which would hide the upload")
        home = self.registry.staging if self.registry else None
        if home is None or not _UPLOAD.fullmatch(upload) or not (home / upload).is_dir():
            raise NotFoundError(f"no upload {shown(upload)}")
        return home / upload

    def _resolve(
        self, text: str, patterns: Patterns, user: str, budget: Iterator[int]
    ) -> list[Term]:
        """An exact name wins over a mix."""
        if len(text) > MAX_ID_LENGTH:
            raise NotFoundError(f"no adapter {shown(text)}")
        try:
            return self._follow(text, patterns, user, budget)
        except NotFoundError:
            if ":" not in text:
                raise
        return [
            term._replace(weight=weight * term.weight)
            for name, weight in parse_mix(text)
            for term in self._follow(name, patterns, user, budget)
        ]

    def _follow(
        self, name: str, patterns: Patterns, user: str, budget: Iterator[int]
    ) -> list[Term]:
        if not (targets := self.targets(name) if is_visible(name, patterns) else None):
            return [self.term(name, patterns)]
        if next(budget, None) is None:
            raise InvalidArgumentError(
                f"the aliases form a circle, or there are over {_MAX_ALIASES} on the way"
            )
        target = choose_target(name, targets, user)
        if not target or target in self.base_names:
            return []
        try:
            return [term._replace(name=name) for term in self._resolve(target, None, user, budget)]
        except NotFoundError:
            raise NotFoundError(f"no adapter {shown(name)}: what it stands for is gone") from None

    def _stored(self, name: str) -> Found | None:
        if not self.registry or not name:
            return None
        plain, number = split_version(name)
        found = self.registry.find(name)
        return found if found or not number else self.registry.find(plain, number)

    def _elsewhere(self, name: str) -> Path | str:
        target, is_alias = self._aliases.get(name) or self._below_root(name), name in self._aliases
        if isinstance(target, _FolderOrHubId):
            folder = next(filter(holds_adapter, target.folders), None)
            return folder or self.downloaded.get(target.hub_id, target.hub_id)
        if target and holds_adapter(target):
            return target
        if not is_alias and is_visible(name, self._hub_patterns) and is_hub_id(name):
            return self.downloaded.get(name, name)
        cause = ""
        if target and os.path.isdir(target):  # noqa: PTH112
            is_open = os.access(target, os.X_OK)
            cause = f": its folder {f'has no {CONFIG_FILE}' if is_open else 'may not be read'}"
        elif is_alias:
            cause = ": the folder that it stands for is gone"
        raise NotFoundError(f"no adapter {shown(name)}{cause}")

    def _check_path(self, name: str) -> None:
        if name not in self._aliases and (name.startswith("/") or ".." in name.split("/")):
            raise InvalidArgumentError(
                f"the adapter name {shown(name)} leaves the adapter folder. "
                "A name is a path below it"
            )

    def _below_root(self, name: str) -> Path | None:
        self._check_path(name)
        return self._root / to_path(name) if self._root and is_plain_path(name) else None

    def _read_target(self, name: str, target: str) -> Path | _FolderOrHubId | None:
        """A path, another adapter's name, or a hub id. None if only the registry can have it."""
        if target in self._aliases:
            self._stored_as[name] = self._stored_as.get(target, "")
            return self._aliases[target]
        is_path, path = target.startswith(("/", ".", "~")), to_path(target).expanduser().absolute()
        if not is_path:
            self._stored_as[name] = target
        elif self._root and path.is_relative_to(self._root):
            self._stored_as[name] = to_text(path.relative_to(self._root))
        places = [None if is_path else self._below_root(target), path]
        folders = tuple(dict.fromkeys(place for place in places if place))
        if folder := next(filter(holds_adapter, folders), None):
            return folder
        if not is_path and self._may_be_stored(target):
            return None
        if is_hub_id(target):
            return _FolderOrHubId(target, folders)
        raise InvalidArgumentError(
            f"--adapter {name}={target}: that is no adapter's folder, name or hub id. "
            f"There is no {CONFIG_FILE} in {' or '.join(map(to_text, folders))}"
        )

    def _may_be_stored(self, name: str) -> bool:
        try:
            return bool(self._stored(name) or (self.registry and self.registry.targets(name)))
        except UnavailableError:
            return not is_hub_id(name)
