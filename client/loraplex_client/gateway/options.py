"""How a gateway is set up."""

from dataclasses import dataclass, field

from loraplex_client.inputs import DEFAULT_URL

# Unlike a flag, a variable does not show in the list of processes.
KEY_VARIABLES = {"api_key": "LORAPLEX_API_KEY", "admin_key": "LORAPLEX_ADMIN_KEY"}


@dataclass(frozen=True)
class GatewayOptions:
    url: str = DEFAULT_URL
    host: str = "127.0.0.1"
    openai_port: int = 9000
    metrics_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    keys: str | None = None
    allowed_origins: str = ""
    admin_key: str | None = field(default=None, repr=False)
    state: str | None = None
    request_log: str | None = None
    reasoning: bool = False


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
