"""`loraplex top`: a running server's metrics, live in a terminal."""

import argparse
import os
import time
from collections import Counter
from collections.abc import Sequence

import httpx
from prometheus_client.samples import Sample
from rich.console import Console, Group
from rich.live import Live
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from loraplex.runtime.errors import InvalidArgumentError, UnavailableError
from loraplex.runtime.values import format_size
from loraplex.serving.metric_families import PREFIX
from loraplex_client.gateway.metrics import read_samples
from loraplex_client.inputs import is_loopback

_TOP_ADAPTERS = 12
_LATENCIES = {"first token": "first_token", "between tokens": "between_tokens", "step": "step"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default="http://127.0.0.1:8002", help="of the metrics (%(default)s)"
    )
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        default=os.environ.get("LORAPLEX_API_KEY"),
        help="with which a gateway names adapters (default: $LORAPLEX_API_KEY)",
    )
    parser.add_argument("--interval", type=float, default=1.0, metavar="SECONDS")
    parser.add_argument("--once", action="store_true", help="print one interval, and exit")


def top(args: argparse.Namespace) -> None:
    if not 0 < args.interval <= 3600:
        raise InvalidArgumentError("--interval must be above 0, and at most 3600")
    url = ("" if "://" in args.url else "http://") + args.url.rstrip("/")
    url = url.removesuffix("/metrics").removesuffix("/v1")
    console, before = Console(highlight=False), _scrape(url, args.api_key)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            time.sleep(args.interval)
            now = _scrape(url, args.api_key)
            live.update(_render(now, before, args.interval), refresh=True)
            if args.once or not console.is_terminal:
                return
            before = now


def _scrape(url: str, key: str | None) -> list[Sample]:
    headers = {"authorization": f"Bearer {key}"} if key else {}
    try:
        reply = httpx.get(f"{url}/metrics", headers=headers, trust_env=not is_loopback(url))
        return read_samples(reply.raise_for_status().text)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise UnavailableError(f"no metrics at {url}: {error}") from None


def _sums(samples: Sequence[Sample], name: str, *by: str) -> Counter[tuple[str, ...]]:
    sums = Counter[tuple[str, ...]]()
    for sample in samples:
        if sample.name == PREFIX + name:
            sums[tuple(sample.labels.get(label, "(all)") for label in ("model", *by))] += (
                sample.value
            )  # type: ignore[assignment]
    return sums


def _render(now: Sequence[Sample], before: Sequence[Sample], seconds: float) -> Group:
    def change(name: str, *by: str) -> Counter[tuple[str, ...]]:
        return _sums(now, name, *by) - _sums(before, name, *by)

    def mean(name: str, key: tuple[str, ...], scale: float = 1) -> str:
        count = change(f"{name}_count")[key]
        return f"{scale * change(f'{name}_sum')[key] / count:.1f}" if count else "-"

    def facts(key: tuple[str, ...]) -> dict[str, object]:
        pool, prompts = _sums(now, "pool_bytes", "use"), _sums(now, "prompt_tokens_total")[key]
        return {
            "running": int(_sums(now, "requests_running")[key]),
            "waiting": int(_sums(now, "requests_waiting")[key]),
            "requests/s": f"{change('requests_total')[key] / seconds:.1f}",
            **{f"{name}, ms": mean(f"{of}_seconds", key, 1e3) for name, of in _LATENCIES.items()},
            "adapters in a step": mean("step_adapters", key),
            **{
                f"pool: {use}": format_size(pool[*key, use])
                for use in ("kv", "adapter", "cached", "free")
            },
            "prefix hits": f"{_sums(now, 'prefix_hit_tokens_total')[key] / max(1, prompts):.0%}",
            "preemptions": int(_sums(now, "preemptions_total")[key]),
            "adapter loads": int(_sums(now, "adapter_loads_total")[key]),
            "adapter evictions": int(_sums(now, "adapter_evictions_total")[key]),
        }

    columns = {key[0]: facts(key) for key in sorted(_sums(now, "requests_running"))}
    if not columns:
        return Group("This server has no Loraplex model loaded.")
    models = Table("", *map(escape, columns), box=None)
    for row in next(iter(columns.values())):
        models.add_row(row, *(str(column[row]) for column in columns.values()))

    adapters = Table("model", "adapter", "requests", "output tokens", "tokens/s", box=None)
    tokens, lately = (
        _sums(now, "output_tokens_total", "adapter"),
        change("output_tokens_total", "adapter"),
    )
    requests = _sums(now, "requests_total", "adapter")
    for key in sorted(requests, key=lambda key: (-lately[key], -tokens[key]))[:_TOP_ADAPTERS]:
        # As Text, and without control characters, a name cannot style or steer the terminal.
        name = "".join(filter(str.isprintable, key[1])) or "(base)"
        counts = (requests[key], tokens[key], lately[key] / seconds)
        adapters.add_row(Text(key[0]), Text(name), *(f"{count:.0f}" for count in counts))
    return Group(models, "", adapters)
