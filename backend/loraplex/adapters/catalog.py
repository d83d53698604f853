"""Which folder an adapter's name means. The file system is the only register."""

import os
from collections.abc import Iterator
from pathlib import Path

from loraplex.adapters.config import CONFIG_FILE
from loraplex.errors import InvalidArgumentError, NotFoundError, shown
from loraplex.paths import to_path, to_text


class Catalog:
    """Folders whose names start with a dot are passed over: copies in progress live there."""

    def __init__(self, root: str | None) -> None:
        self._root = None if root is None else Path(root).expanduser().absolute()
        if self._root is not None and not self._root.is_dir():
            raise InvalidArgumentError(f"the adapter folder {self._root} does not exist")

    def folder(self, name: str) -> Path:
        parts = name.split("/")
        if name.startswith("/") or ".." in parts:
            raise InvalidArgumentError(
                f"the adapter name {shown(name)} leaves the adapter folder. "
                "A name is a path below it"
            )
        visible = all(part and not part.startswith(".") for part in parts)
        folder = self._root / to_path(name) if self._root and visible else None
        # Unlike Path.is_file, this is false for names too long for the file system.
        if folder and os.path.isfile(folder / CONFIG_FILE):  # noqa: PTH113
            return folder
        raise NotFoundError(f"no adapter {shown(name)}")

    def names(self) -> list[str]:
        return sorted(_walk(self._root, "", ())) if self._root else []


def _walk(folder: Path, prefix: str, ancestors: tuple[tuple[int, int], ...]) -> Iterator[str]:
    """Follows links, as hub caches and Kubernetes volumes need, but never in a circle."""
    try:
        status = folder.stat()
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError:
        return
    if (identity := (status.st_dev, status.st_ino)) in ancestors:
        return
    if prefix and any(entry.name == CONFIG_FILE for entry in entries):
        yield to_text(prefix[:-1])
    for entry in entries:
        if os.path.isdir(entry):  # noqa: PTH112
            yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*ancestors, identity))
