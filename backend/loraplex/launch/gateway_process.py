"""The OpenAI gateway as a child of `serve`. Run as a module, this file is that child."""

import contextlib
import json
import subprocess
import sys
from dataclasses import asdict, dataclass
from typing import Any

from loraplex.launch.children import dying_with_parent
from loraplex.launch.probe import Probe
from loraplex_client import LoraplexError
from loraplex_client.gateway.command import run
from loraplex_client.gateway.options import GatewayOptions

_START_SECONDS = 60


@dataclass(frozen=True)
class GatewayPlan:
    options: GatewayOptions
    administration: dict[str, Any]  # the fields of `Administration`, which would bring FastAPI


class GatewayProcess:
    def __init__(self, plan: GatewayPlan, url: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,  # the keys must not show among its arguments
            start_new_session=True,
            preexec_fn=dying_with_parent(),
        )
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(json.dumps(asdict(plan)).encode())
        # With this method the route needs no Triton, and stays out of the request log.
        self._probe = Probe(self._process, f"{url}/health", _START_SECONDS, "OPTIONS")

    @property
    def has_started(self) -> bool:
        return self._probe.has_answered

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def failure(self) -> str | None:
        if not self.is_running:
            return f"the gateway exited with status {self._process.returncode}"
        return "the gateway is hung" if self._probe.is_hung else None

    def drain(self) -> None:
        """It closes its port, and exits once its open requests have ended."""
        self._process.terminate()

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


if __name__ == "__main__":
    from loraplex.admin.extension import Administration

    given = json.load(sys.stdin)
    try:
        run(
            GatewayOptions(**given["options"]),
            Administration(**given["administration"]),
            quiet=True,
        )
    except LoraplexError as error:
        sys.exit(f"gateway: {error}")
