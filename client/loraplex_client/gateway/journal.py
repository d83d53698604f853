"""Writes the usage and the request log on one thread, so that no request waits for the disk."""

import asyncio
import json
import logging
from collections import defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from loraplex_client.errors import InvalidArgumentError
from loraplex_client.gateway.options import GatewayOptions
from loraplex_client.usage import COUNTS, UsageStore

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, options: GatewayOptions) -> None:
        self._store = UsageStore(Path(options.state) if options.state else None)
        self._log = Path(options.request_log) if options.request_log else None
        try:
            self._append("")
        except OSError as error:
            raise InvalidArgumentError(f"cannot write {self._log}: {error.strerror}") from None
        self._thread = ThreadPoolExecutor(1, "journal")
        self._entries: deque[dict[str, Any]] = deque()
        # Counts stay here for as long as they cannot be written, as on a full disk.
        self._unsaved = defaultdict[tuple[str, ...], list[int]](lambda: [0] * len(COUNTS))
        self._complaint = ""

    def record(self, entry: dict[str, Any]) -> None:
        """One line of the log. It counts as usage if it has the counts."""
        if self._log or "prompt_tokens" in entry:
            self._entries.append(entry)
            self._thread.submit(self._write)

    async def usage(self, filters: Mapping[str, str]) -> list[dict[str, Any]]:
        """With every request that has ended."""
        self._thread.submit(self._write)
        return await asyncio.wrap_future(self._thread.submit(self._store.rows, filters))

    def close(self) -> None:
        self._thread.submit(self._write)
        self._thread.shutdown()
        self._store.close()

    def _write(self) -> None:
        entries = [self._entries.popleft() for _ in range(len(self._entries))]
        for entry in (entry for entry in entries if "prompt_tokens" in entry):
            sums = self._unsaved[entry["tenant"], entry["model"], entry["time"][:10]]
            sums[:] = (total + entry.get(name, 1) for total, name in zip(sums, COUNTS, strict=True))
        try:
            if self._unsaved:
                self._store.add((*key, *sums) for key, sums in self._unsaved.items())
                self._unsaved.clear()
        except InvalidArgumentError as error:
            self._complain(f"usage is kept in memory for now: {error}")
        try:
            if entries:
                self._append("".join(f"{json.dumps(entry)}\n" for entry in entries))
        except OSError as error:
            self._complain(f"lines of {self._log} are lost: {error.strerror}")

    def _append(self, text: str) -> None:
        """Opens the file each time, so that it can be rotated."""
        if self._log:
            with self._log.open("ab", buffering=0) as file:
                file.write(text.encode())

    def _complain(self, text: str) -> None:
        if text != self._complaint:
            self._complaint = text
            log.warning("%s", text)
