"""Sends each line to a gateway, which may be in this process, and writes its result."""

import argparse
import asyncio
import contextlib
import random
import sqlite3
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from loraplex.launch.ask import api_key
from loraplex.launch.batch.lines import Line, Lines, Results
from loraplex.launch.batch.own_engines import OwnEngines
from loraplex.launch.repository import TritonModel
from loraplex.runtime.errors import InvalidArgumentError, UnavailableError
from loraplex.runtime.settings import Settings
from loraplex_client.gateway.app import make_app
from loraplex_client.gateway.options import GatewayOptions
from loraplex_client.gateway_http import checked, client_options, reaching

Json = dict[str, Any]
# A server that stays away for this long ends the run, which can be resumed.
_PATIENCE_SECONDS, _ATTEMPTS_AT_503 = 120, 4
_REPORT_SECONDS = 10
_WEEK = 7 * 24 * 3600


def batch(args: argparse.Namespace, models: Sequence[TritonModel]) -> None:
    if args.url and not args.url.startswith(("http://", "https://")):
        raise InvalidArgumentError("--url must be a gateway's, such as http://127.0.0.1:9000")
    start = time.monotonic()
    with (
        contextlib.closing(_read(args.input, args.output)) as lines,
        contextlib.closing(Results(args.output, lines)) as results,
    ):
        if before := results.num_done:
            print(f"{before} of {lines.total} lines were done before", file=sys.stderr)
        if before < lines.total:
            engines = OwnEngines([*map(_patient, models)]) if models else None
            asyncio.run(_run(args, engines, lines, results))
    print(
        f"{results.num_done} lines are in {args.output}, of which {results.num_failed} failed. "
        f"This run did {results.num_done - before} in {time.monotonic() - start:.1f} s",
        file=sys.stderr,
    )


def _read(name: str, output: Path) -> Lines:
    try:
        if name == "-":
            return Lines(sys.stdin.buffer)
        if output.exists() and output.samefile(name):
            raise InvalidArgumentError("the output must be another file than the input")
        with Path(name).open("rb") as file:
            return Lines(file)
    except (OSError, UnicodeError, sqlite3.Error) as error:
        raise InvalidArgumentError(
            f"cannot read {name}: {getattr(error, 'strerror', error)}"
        ) from None


def _patient(model: TritonModel) -> TritonModel:
    """Nobody waits on one line, so by default it has no deadline to speak of."""
    if model.instances > 1:
        raise InvalidArgumentError("--instances needs a server. Start one, and give its --url")
    if model.settings.timeout != Settings.timeout:
        return model
    return replace(model, settings=replace(model.settings, timeout=_WEEK))


async def _run(
    args: argparse.Namespace, engines: OwnEngines | None, lines: Lines, results: Results
) -> None:
    todo = iter(lines)

    async def work() -> None:
        async with connect() as http:
            for line in todo:
                response = None if line.fault else await _send(http, line)
                if engines and engines.failure:
                    raise engines.failure
                results.add(line, response)
                show()

    async with _gateway(args, engines) as connect:
        with _progress(lines.total, results) as show:
            count = min(args.concurrency, lines.total - results.num_done)
            tasks = [asyncio.create_task(work()) for _ in range(count)]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def _gateway(
    args: argparse.Namespace, engines: OwnEngines | None
) -> AsyncIterator[Callable[[], httpx.AsyncClient]]:
    """Each worker gets a client, since one pool's work grows with the square of its connections."""
    if engines:
        transport = httpx.ASGITransport(make_app(GatewayOptions(), transport=engines), False)
        try:
            yield lambda: httpx.AsyncClient(
                transport=transport, base_url="http://batch", trust_env=False
            )
        finally:
            await engines.close()
        return
    options = client_options(args.url, api_key(args))
    options["verify"] = httpx.create_ssl_context()  # once, since it is slow
    with reaching(args.url):
        async with httpx.AsyncClient(**options) as http:
            checked(await http.get("/v1/adapters?limit=0"))
    yield lambda: httpx.AsyncClient(**options)


async def _send(http: httpx.AsyncClient, line: Line) -> Json:
    """Waits out limits and restarts, so that only a line's own fault becomes its result."""
    away_since, attempts = None, 0
    while True:
        wait = 1.0
        try:
            reply = await http.post(line.route, content=line.body)
            if reply.status_code == 401:
                checked(reply)
            if reply.status_code == 503:
                (await http.get("/health")).raise_for_status()
                attempts += 1
            if reply.status_code != 429 and (
                reply.status_code != 503 or attempts == _ATTEMPTS_AT_503
            ):
                request_id = reply.headers.get("x-request-id")
                return {
                    "status_code": reply.status_code,
                    "request_id": request_id,
                    "body": reply.json(),
                }
            away_since, wait = None, float(reply.headers.get("retry-after", 1))
        except (httpx.HTTPError, ValueError) as error:
            away_since = away_since or time.monotonic()
            if time.monotonic() - away_since > _PATIENCE_SECONDS:
                raise UnavailableError(
                    f"no answer for {_PATIENCE_SECONDS} s ({type(error).__name__}). "
                    "Run the command again to go on"
                ) from None
        await asyncio.sleep(wait * random.uniform(1, 1.5))


@contextlib.contextmanager
def _progress(total: int, results: Results) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and now and then a line in a log."""
    console, reported = Console(stderr=True), time.monotonic()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("lines", total=total, completed=results.num_done)

        def show() -> None:
            nonlocal reported
            bar.update(task, completed=results.num_done)
            if not console.is_terminal and time.monotonic() - reported > _REPORT_SECONDS:
                reported = time.monotonic()
                print(f"{results.num_done} of {total} lines", file=sys.stderr, flush=True)

        yield show
