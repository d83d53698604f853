"""Asks a child over HTTP, again and again, whether it is still there."""

import subprocess
import threading
import time

import httpx

HANG_SECONDS = 20
_ASK_SECONDS = 2


class Probe:
    """Any answer will do. It ends with the process."""

    def __init__(
        self, process: subprocess.Popen[bytes], url: str, start_seconds: float, method: str = "GET"
    ) -> None:
        self.has_answered = False
        self._patience = start_seconds
        threading.Thread(target=self._run, args=(process, method, url), daemon=True).start()

    @property
    def is_hung(self) -> bool:
        return self._patience <= 0

    def _run(self, process: subprocess.Popen[bytes], method: str, url: str) -> None:
        with httpx.Client(trust_env=False, timeout=_ASK_SECONDS) as http:
            while process.returncode is None:
                start = time.monotonic()
                time.sleep(_ASK_SECONDS if self.has_answered else 0.1)
                try:
                    http.request(method, url)
                    self.has_answered, self._patience = True, HANG_SECONDS
                except httpx.TransportError:
                    # Any longer, and it was this process that stood still, as after Ctrl-Z.
                    self._patience -= min(time.monotonic() - start, 2 * _ASK_SECONDS)
