"""What a folder and a bucket have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from loraplex.registry.disk_cache import Download
from loraplex.registry.names import Patterns
from loraplex.registry.records import History

# Below the registry's root. Each name has a folder in both, since names may nest.
HISTORIES, ALIASES = ".loraplex/history", ".loraplex/aliases"
RECORD = ".record.json"

Change = Callable[[History], History]


class Found(NamedTuple):
    source: Path | Download
    version: int | None = None


class Registry(ABC):
    """Safe to use from any thread, and beside other processes. Each write is atomic."""

    staging: Path  # where uploads wait to be checked
    is_remote = False
    # Every reader sees a write this long after it was made.
    lag_seconds = 0.0

    @abstractmethod
    def find(self, name: str, number: int | None = None) -> Found | None:
        """That version of an adapter, or else what the name serves now."""

    @abstractmethod
    def names(self, patterns: Patterns) -> Iterable[str]:
        """Of the adapters that match, and perhaps of others."""

    @abstractmethod
    def history(self, name: str) -> History: ...

    @abstractmethod
    def commit(self, name: str, change: Change, files: Mapping[str, Path]) -> History:
        """Changes a history, and serves its current version. With none, removes the adapter.

        `files` has the folders of the new versions, by id, and may be moved. `change` may be
        called more than once.
        """

    @abstractmethod
    def targets(self, name: str) -> dict[str, float] | None:
        """If that is an alias."""

    @abstractmethod
    def set_targets(self, name: str, targets: Mapping[str, float] | None) -> None: ...

    @abstractmethod
    def aliases(self) -> Iterable[str]: ...

    def check_place(self, name: str) -> None:  # noqa: B027
        """Raises if an adapter of that name would harm something else."""
