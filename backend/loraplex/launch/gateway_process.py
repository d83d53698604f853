"""The OpenAI gateway as a child of `serve`. Run as a module, this file is that child."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from dataclasses import asdict

import httpx

from loraplex.launch.children import dying_with_parent
from loraplex_client import LoraplexError
from loraplex_client.gateway.command import GatewayOptions, run

_HANG_SECONDS, _START_SECONDS = 20, 60


class GatewayProcess:
    def __init__(self, options: GatewayOptions, url: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,  # the keys must not show among its arguments
            start_new_session=True,
            preexec_fn=dying_with_parent(),
        )
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(asdict(options)).encode())
        self.has_started = False
        self._due = time.monotonic() + _START_SECONDS
        threading.Thread(target=self._probe, args=(url,), daemon=True).start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def failure(self) -> str | None:
        if not self.is_running:
            return f"the gateway exited with status {self._process.returncode}"
        return "the gateway is hung" if time.monotonic() > self._due else None

    def drain(self) -> None:
        """It closes its port, and exits once its open requests have ended."""
        self._process.terminate()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()

    def _probe(self, url: str) -> None:
        """Any answer will do, so it asks for a route that needs nothing of Triton."""
        with httpx.Client(trust_env=False, timeout=2) as http:
            while self._process.returncode is None:
                with contextlib.suppress(httpx.TransportError):
                    http.get(url)
                    self.has_started, self._due = True, time.monotonic() + _HANG_SECONDS
                time.sleep(2 if self.has_started else 0.1)


if __name__ == "__main__":
    try:
        run(GatewayOptions(**json.load(sys.stdin)), quiet=True)
    except LoraplexError as error:
        sys.exit(f"gateway: {error}")
