"""Adapters by name, through a bounded cache in host memory."""

import threading
from collections import OrderedDict
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from loraplex.adapters.catalog import Catalog
from loraplex.adapters.config import CONFIG_FILE, parse_config
from loraplex.adapters.reader import WEIGHTS_FILE, Adapter, AdapterReader
from loraplex.errors import InvalidArgumentError, LoraplexError, shown
from loraplex.parsing import read_object


class AdapterStore:
    """Safe to call from any thread."""

    def __init__(
        self, catalog: Catalog, reader: AdapterReader, loaders: Executor, capacity: int
    ) -> None:
        self._catalog = catalog
        self._reader = reader
        self._loaders = loaders
        self._capacity = capacity
        self._lock = threading.Lock()
        self._cache: OrderedDict[object, Future[Adapter]] = OrderedDict()  # by last use
        self._sizes: dict[object, int] = {}

    def fetch(self, name: str) -> Future[Adapter]:
        """The adapter as its files are now. Reading happens on a loader thread."""
        folder = self._catalog.folder(name)
        key = (name, _stamp(folder / CONFIG_FILE), _stamp(folder / WEIGHTS_FILE))
        with self._lock:
            if key not in self._cache:
                self._cache[key] = self._loaders.submit(self._load, key, name, folder)
            self._cache.move_to_end(key)
            return self._cache[key]

    def describe(self) -> list[dict[str, Any]]:
        """Reads configs only."""
        listing: list[dict[str, Any]] = []
        for name in self._catalog.names():
            try:
                config = parse_config(read_object(self._catalog.folder(name) / CONFIG_FILE))
                listing.append({"name": name, "rank": config.rank})
            except LoraplexError as error:
                listing.append({"name": name, "error": str(error)})
        return listing

    def close(self) -> None:
        self._loaders.shutdown(wait=False, cancel_futures=True)

    def _load(self, key: object, name: str, folder: Path) -> Adapter:
        try:
            adapter = self._reader.read(folder)
        except Exception as error:
            with self._lock:
                del self._cache[key]
            raise InvalidArgumentError(f"adapter {shown(name)} is refused: {error}") from error
        with self._lock:
            self._sizes[key] = adapter.tiled.pages.nbytes
            excess = sum(self._sizes.values()) - self._capacity
            for old in [old for old in self._cache if old in self._sizes]:
                if excess > 0:
                    excess -= self._sizes.pop(old)
                    del self._cache[old]
        return adapter


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Changes when the file does. A copy can keep the modification time, but not the ctime."""
    try:
        status = path.stat()
    except OSError:
        return None
    return (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
