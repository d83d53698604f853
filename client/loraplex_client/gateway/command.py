"""The gateway's flags, and running it."""

import argparse
import gc
import os
import socket
import sys
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from loraplex_client.errors import InvalidArgumentError, LoraplexError
from loraplex_client.gateway.options import KEY_VARIABLES, GatewayOptions, bracketed
from loraplex_client.inputs import DEFAULT_URL, is_loopback, split_url

if TYPE_CHECKING:
    from loraplex_client.gateway.app import Extension


def add_access_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--openai-port", type=int, metavar="N", help="(default: 9000)")
    parser.add_argument(
        "--api-key", metavar="KEY", help="callers must send it (default: $LORAPLEX_API_KEY)"
    )
    parser.add_argument(
        "--keys", metavar="FILE", help="more keys, each with the adapter names that it may use"
    )
    parser.add_argument(
        "--allowed-origins", metavar="LIST", help="web origins that may call it, with commas, or *"
    )
    parser.add_argument(
        "--reasoning",
        action="store_true",
        default=None,
        help="give a chat's thinking a field of its own",
    )


def add_record_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--state", metavar="DIR", help="keep usage here (default: until it stops)")
    parser.add_argument("--request-log", metavar="FILE", help="add a JSON line for each request")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"Triton's gRPC port (default: {DEFAULT_URL})")
    parser.add_argument("--metrics-url", help="Triton's metrics (default: port 8002 of that host)")
    parser.add_argument("--host", help=f"(default: {GatewayOptions.host})")
    add_access_flags(parser)
    parser.add_argument(
        "--admin-key", metavar="KEY", help="reads usage (default: $LORAPLEX_ADMIN_KEY)"
    )
    add_record_flags(parser)


def from_flags(args: argparse.Namespace) -> None:
    given: dict[str, Any] = {name: os.environ.get(x) for name, x in KEY_VARIABLES.items()}
    values = ((option.name, getattr(args, option.name, None)) for option in fields(GatewayOptions))
    options = GatewayOptions(**given | {name: x for name, x in values if x is not None})
    if not (options.api_key or options.keys or is_loopback(bracketed(options.host))):
        print(
            f"warning: anyone who reaches {options.host} may call. Set --api-key", file=sys.stderr
        )
    run(options)


def run(options: GatewayOptions, extend: "Extension | None" = None, *, quiet: bool = False) -> None:
    """Returns after SIGINT or SIGTERM, once the open requests have ended."""
    if split_url(options.url)[0]:
        raise InvalidArgumentError(f"--url must be Triton's gRPC port, as in {DEFAULT_URL}")
    try:
        import resource

        import uvicorn

        from loraplex_client.gateway.app import make_app
    except ImportError as error:
        raise LoraplexError(f"{error}: install loraplex-client[gateway]") from None
    app = make_app(options, extend)
    # Each open stream takes a file descriptor, and the usual soft limit is 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if most != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # After each system call the event loop waits this long for a busy worker to give up the GIL.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # so that a full collection does not walk all that was imported
    with listen(options.host, options.openai_port, "--openai-port") as listener:
        if not quiet:
            print(f"Ready on http://{bracketed(options.host)}:{options.openai_port}/v1", flush=True)
        # Longer than a proxy keeps an idle connection, or it would send into a closing one.
        config = uvicorn.Config(app, log_level="warning", access_log=False, timeout_keep_alive=75)
        uvicorn.Server(config).run([listener])


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InvalidArgumentError(
            f"cannot listen on {host} port {port}: {error}. Choose another {flag}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which connections inherit
    return listener


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Serve OpenAI's API in front of a Loraplex server."
    )
    add_flags(parser)
    try:
        from_flags(parser.parse_args())
    except LoraplexError as error:
        print(f"{Path(parser.prog).name}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
