"""Reads the adapters at start-up, to tell the operator of refusals before a caller meets them."""

import logging
import math
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from loraplex.adapters.cache.resolver import AdapterResolver
from loraplex.adapters.peft.files import Stamp
from loraplex.adapters.peft.reader import AdapterReader
from loraplex.registry.disk_cache import Download
from loraplex.runtime.errors import InvalidArgumentError, LoraplexError, NotFoundError, shown
from loraplex.runtime.threads import use_threads

log = logging.getLogger(__name__)

# Reading stops after the first. Start-up goes on after the second, as when a mount is slow to list.
_READ_SECONDS, _WAIT_SECONDS = 3.0, 10.0
_PROGRESS_SECONDS = 10
_MAX_REASONS, _MAX_NAMES, _MAX_REASON_LENGTH = 5, 3, 400
# What differs between two adapters that are refused for one reason.
_DETAILS = re.compile(r"\[.*?\]|(?<!\w)'.*?'|\d+")


class AdapterCheck:
    """It reads as a request would, and keeps nothing. Adapters on the hub are passed over."""

    def __init__(
        self,
        resolver: AdapterResolver,
        reader: AdapterReader,
        num_pages: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._resolver, self._reader, self._num_pages = resolver, reader, num_pages
        self._clock = clock

    def require_all(self) -> None:
        if summary := self._run(math.inf):
            raise InvalidArgumentError(
                f"{summary}, and the check is strict. Mend or remove them, or start without "
                "--strict"
            )

    def warn(self) -> None:
        """Reads as many as a few seconds allow."""

        def run() -> None:
            use_threads(1)
            self._run(_READ_SECONDS)

        thread = threading.Thread(target=run, name="loraplex-adapter-check", daemon=True)
        thread.start()
        thread.join(_WAIT_SECONDS)

    def _run(self, seconds: float) -> str | None:
        """Logs the refusals, and returns their count in words."""
        names = [name for name in self._resolver.names() if name not in self._resolver.base_names]
        if names:
            log.info("checking the adapters")
        random.Random(0).shuffle(names)  # so that a part speaks for all the folders
        refused, num_read = {}, 0
        start = reported = self._clock()
        for num_read, name in enumerate(names, 1):
            if reason := self._reason(name):
                refused[name] = reason
            if (now := self._clock()) - start > seconds:
                break
            if now - reported > _PROGRESS_SECONDS:
                reported = now
                log.info("checked %d of %d adapters", num_read, len(names))
        if not refused:
            return None
        verb = "is" if len(refused) == 1 else "are"
        summary = f"{len(refused)} of {num_read} adapters {verb} refused"
        if num_read < len(names):
            summary += f", in a sample of the {len(names)}. --strict reads them all"
        for line in (summary, *_grouped(refused)):
            log.warning("%s", line)
        return summary

    def _reason(self, name: str) -> str | None:
        try:
            if isinstance(folder := self._resolver.source(name), str):
                return None
            if isinstance(download := folder, Download):
                _hold, folder = download.fetch(self._reader.check_size), download.folder
            assert isinstance(folder, Path)
            adapter = self._reader.read(folder, Stamp.of(folder))
        except NotFoundError:
            return None  # removed just now
        except LoraplexError as error:
            return str(error)
        except OSError as error:
            return f"a file cannot be read: {error.strerror}"
        except Exception as error:  # which would fail only this adapter's requests
            return f"{type(error).__name__}: {error}"
        if adapter.adaptation.num_pages >= self._num_pages:
            return "it would leave no room in the pool. Raise --memory"
        return None


def _grouped(refused: Mapping[str, str]) -> Iterator[str]:
    """A line for each of the commonest reasons, in the words that its first adapter got."""
    groups: dict[str, list[str]] = {}
    for name in sorted(refused):
        groups.setdefault(_DETAILS.sub("", refused[name]), []).append(name)
    ordered = sorted(groups.values(), key=len, reverse=True)
    for names in ordered[:_MAX_REASONS]:
        listed = ", ".join(map(shown, names[:_MAX_NAMES]))
        more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
        reason = refused[names[0]][:_MAX_REASON_LENGTH]
        yield f"  {listed}{more}: " + "".join(c if c.isprintable() else " " for c in reason)
    if rest := ordered[_MAX_REASONS:]:
        yield f"  {sum(map(len, rest))} more, for other reasons. `loraplex check` gives each one's"
