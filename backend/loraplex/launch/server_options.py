"""The options of `serve` that belong to no one model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from pydantic import StrictBool, StrictInt, StrictStr

from loraplex.runtime.errors import InvalidArgumentError, shown
from loraplex.runtime.validation import Rule
from loraplex.runtime.values import SIZE
from loraplex_client.gateway.options import KEY_VARIABLES, bracketed
from loraplex_client.inputs import is_loopback

_RULES: dict[type, Rule] = {
    str: Rule(StrictStr, "a string"),
    int: Rule(StrictInt, "a whole number"),
    bool: Rule(StrictBool, "true or false"),
}
# Those that name a file or a folder.
PATHS = ("keys", "state", "request_log", "load_from")


@dataclass(frozen=True)
class ServerOptions:
    """Each is a flag of `serve`, and a key of a config file's [server] table."""

    host: str = "127.0.0.1"
    triton_host: str = ""
    http_port: int = 8000
    grpc_port: int = 8001
    metrics_port: int = 8002
    openai_port: int = 9000  # 0 for no gateway
    model_control: bool = False
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    keys: str | None = None
    allowed_origins: str = ""
    max_upload: str = "2GiB"
    drain_seconds: int = 25
    strict: bool = False
    state: str | None = None
    request_log: str | None = None
    keep_versions: int = 10
    load_from: str | None = None
    reasoning: bool = False

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "ServerOptions":
        kinds = {o.name: str if o.default is None else type(o.default) for o in fields(cls)}
        options = {name: _as_flag(name, value) for name, value in options.items()}
        for name, value in options.items():
            if name not in kinds:
                raise InvalidArgumentError(
                    f"[server] has no key {shown(name)}. Its keys are {', '.join(kinds)}"
                )
            replace(_RULES[kinds[name]], shows_value=name not in KEY_VARIABLES)(name, value)
        keys: Any = {name: os.environ.get(variable) for name, variable in KEY_VARIABLES.items()}
        return cls(**keys | dict(options))

    def __post_init__(self) -> None:
        SIZE("max_upload", self.max_upload)
        if not self.host.strip():
            raise InvalidArgumentError("host is empty. For every address, give 0.0.0.0")
        # Triton would take any free port, and `serve` or the gateway would wait on the wrong one.
        if not self.http_port or (self.openai_port and not self.grpc_port):
            raise InvalidArgumentError("--http-port and --grpc-port must be from 1 to 65535, not 0")
        if self.drain_seconds < 0:
            raise InvalidArgumentError("drain_seconds must be 0 or more")
        if not 1 <= self.keep_versions <= 1000:
            raise InvalidArgumentError("keep_versions must be from 1 to 1000")
        if self.has_key and not self.openai_port:
            raise InvalidArgumentError("keys guard only the gateway, and --openai-port is 0")

    @property
    def has_key(self) -> bool:
        return any(key is not None for key in (self.api_key, self.keys, self.admin_key))

    @property
    def address(self) -> str:
        """Of Triton's ports, which would be a way round any key."""
        return self.triton_host or ("127.0.0.1" if self.has_key else self.host)

    @property
    def listeners(self) -> dict[str, tuple[str, int]]:
        """By flag."""
        ports = {"http": self.http_port, "grpc": self.grpc_port, "metrics": self.metrics_port}
        found = {f"--{name}-port": (self.address, port) for name, port in ports.items()}
        return found | (
            {"--openai-port": (self.host, self.openai_port)} if self.openai_port else {}
        )

    def url(self, name: str) -> str:
        """Where this machine reaches that port."""
        host, port = self.listeners[f"--{name}-port"]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"{'grpc' if name == 'grpc' else 'http'}://{bracketed(host)}:{port}"

    def warnings(self) -> list[str]:
        found = []
        if not is_loopback(bracketed(self.address)):
            found.append(
                f"Triton's ports on {self.address} have no authentication. Whoever reaches them "
                "may list and call every adapter"
            )
        is_guarded = self.api_key is not None or self.keys is not None
        if self.openai_port and not is_guarded and not is_loopback(bracketed(self.host)):
            found.append(f"the gateway on {self.host} has no key. Set --api-key or --keys")
        if self.load_from and not self.has_key and not is_loopback(bracketed(self.host)):
            found.append("anyone may load the adapters under --load-from. Set --admin-key")
        return found


def _as_flag(name: str, value: Any) -> Any:
    """TOML has numbers and lists, where a flag has only text."""
    if name == "max_upload" and type(value) is int:
        return str(value)
    is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return ",".join(value) if name == "allowed_origins" and is_list else value
