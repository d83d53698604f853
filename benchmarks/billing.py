"""Tenants call, cancel, push and roll back amid kills. Is each one's bill right?"""

import argparse
import asyncio
import contextlib
import json
import math
import random
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from loraplex_client.uploads import push_adapter
from loraplex_client.usage import COUNTS, UsageStore
from tests.support.server import Server
from tests.support.tiny import Tiny, Zoo, random_prompt

# The last one leaves half of its streams early. The others' bills can therefore be exact.
TENANTS = ("acme", "globex", "hasty")
CALLERS, MAX_TOKENS = 12, 24
# docs/tenants.md: a killed gateway loses its open requests, and those that had only just ended.
LOSS_SECONDS = 1.0
ROUNDS = (None, "gateway", "engine", "serve", None, "gateway", "engine", "serve")


@dataclass
class Seen:
    """What a client knows of one request."""

    tenant: str
    began: float
    ended: float = math.inf
    usage: dict[str, Any] | None = None
    was_left: bool = False

    def counts(self) -> Counter[str]:
        if not self.usage:
            return Counter()
        cached = self.usage["prompt_tokens_details"]["cached_tokens"]
        own = (1, self.usage["prompt_tokens"], cached, self.usage["completion_tokens"])
        return Counter(dict(zip(COUNTS, own, strict=True)))


class Traffic:
    def __init__(self, server: Server, tiny: Tiny, draw: random.Random) -> None:
        self._server, self._tiny, self._draw = server, tiny, draw
        self.seen: dict[str, Seen] = {}  # by request id
        self.losses: list[tuple[float, float]] = []  # when a gateway was killed, from and to

    async def run(self, count: int, victim: str | None) -> None:
        turns, url = iter(range(count)), self._server.gateway

        async def keep_asking() -> None:
            async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=120) as http:
                for turn in turns:
                    if victim and turn == count // 2:
                        self._kill(victim)
                    if self._server.process.poll() is not None:
                        return
                    try:
                        await self._ask(http)
                    except (httpx.NetworkError, httpx.RemoteProtocolError, ConnectionError):
                        assert victim, "a request failed with no kill"
                        await asyncio.sleep(1)

        await asyncio.gather(*(keep_asking() for _ in range(CALLERS)))

    def _kill(self, victim: str) -> None:
        began, own = time.time(), self._server.descendants()
        gateway = next(x for x in own if "gateway" in "".join(x.cmdline()[-1:]))
        engine = next(x for x in own if x.name().startswith("triton_python"))
        {"gateway": gateway, "engine": engine, "serve": self._server.process}[victim].kill()
        if victim != "engine":
            with contextlib.suppress(psutil.NoSuchProcess):
                while gateway.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)
            self.losses.append((began - LOSS_SECONDS, time.time()))

    async def _ask(self, http: httpx.AsyncClient) -> None:
        draw, tenant = self._draw, self._draw.choice(TENANTS)
        request_id = f"r{draw.getrandbits(64)}"
        headers = {"authorization": f"Bearer {tenant}-key", "x-request-id": request_id}
        if draw.random() < 0.01:
            return await self._change_version(http, tenant, headers)
        body = {
            "model": draw.choice([f"{tenant}/own", "full", "q-v", "loraplex"]),
            "prompt": random_prompt(draw.choice([3, 20, 40]), draw.randrange(20)),
            "max_tokens": draw.randint(1, MAX_TOKENS),
        }
        if draw.random() < 0.5:
            body |= {"stream": True, "stream_options": {"continuous_usage_stats": True}}
        seen = self.seen[request_id] = Seen(tenant, time.time())
        try:
            async with http.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
                if reply.status_code == 503:
                    raise ConnectionError
                assert reply.is_success, await reply.aread()
                leaves = tenant == TENANTS[-1] and "stream" in body and draw.random() < 0.5
                async for line in reply.aiter_lines():
                    if (text := line.removeprefix("data: ")).startswith("{"):
                        seen.usage = json.loads(text).get("usage") or seen.usage
                        if leaves:
                            seen.was_left = True
                            break
        finally:
            seen.ended = time.time()

    async def _change_version(
        self, http: httpx.AsyncClient, tenant: str, headers: dict[str, str]
    ) -> None:
        route = f"/admin/adapters/{tenant}/own/rollback"
        reply = await http.post(route, json={"version": self._draw.randint(1, 2)}, headers=headers)
        assert reply.status_code in (200, 503), reply.text


def audit(traffic: Traffic, bill: dict[str, Counter[str]], log: dict[str, Any]) -> dict[str, Any]:
    """Raises unless each difference between the clients' counts and the bill has its reason."""
    counted, logged, lost = ({name: Counter[str]() for name in TENANTS} for _ in range(3))
    for request_id, seen in traffic.seen.items():
        own, line = seen.counts(), log.get(request_id, {})
        written = Counter({x: line.get(x, 1) for x in COUNTS} if "prompt_tokens" in line else {})
        counted[seen.tenant] += own
        logged[seen.tenant] += written
        met_kill = any(seen.began <= end and start <= seen.ended for start, end in traffic.losses)
        if met_kill and not line:
            lost[seen.tenant] += own
        elif seen.was_left:  # the tokens that were on their way count too
            assert own <= written, (seen, line)
            assert written["completion_tokens"] <= MAX_TOKENS, line
        else:
            assert own == written, (seen, line)
    for name in TENANTS:
        # The usage is written just before the log, and a kill may come between the two.
        assert logged[name] <= bill[name], (name, logged[name], bill[name])
        if name != TENANTS[-1]:
            assert bill[name] <= counted[name], (name, counted[name], bill[name])
            assert counted[name] - bill[name] <= lost[name], (name, counted[name], bill[name])
    return {name: (counted[name], bill[name]) for name in TENANTS}


def read_bill(state: Path) -> dict[str, Counter[str]]:
    bill = {name: Counter[str]() for name in TENANTS}
    with contextlib.closing(UsageStore(state, create=False)) as store:
        for row in store.rows({}):
            bill[row["tenant"]] += {name: row[name] for name in COUNTS}
    return bill


def soak(source: Tiny, home: Path, count: int, rounds: Sequence[str | None]) -> list[dict]:
    """Each round has `count` requests and one victim. Returns its counts and bills, by tenant."""
    tiny, draw, results = source.copy(home), random.Random(0), []
    table = '[tenants.{0}]\nkeys = ["{0}-key"]\nadapters = ["*"]\npush = true\n'
    (home / "keys").write_text("".join(map(table.format, TENANTS)))
    flags = [f"--{name}={home / name}" for name in ("keys", "state", "request-log")]
    before = {name: Counter[str]() for name in TENANTS}
    with contextlib.ExitStack() as stack:
        server = None
        for number, victim in enumerate(rounds):
            if server is None or server.process.poll() is not None:
                server = stack.enter_context(Server.serve(tiny, "--memory=8MiB", *flags))
            for tenant in TENANTS * (number == 0):
                for name in ("full", "wide"):
                    folder = tiny.adapters / name
                    push_adapter(server.gateway, f"{tenant}-key", f"{tenant}/own", folder)
            traffic = Traffic(server, tiny, draw)
            asyncio.run(traffic.run(count, victim))
            time.sleep(LOSS_SECONDS)
            lines = map(json.loads, (home / "request-log").read_text().splitlines())
            total = read_bill(home / "state")
            bill, before = {name: total[name] - before[name] for name in TENANTS}, total
            results.append(audit(traffic, bill, {x["request_id"]: x for x in lines}))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000, help="in each round")
    with tempfile.TemporaryDirectory() as scratch:
        tiny, home = Zoo(Path(scratch))["llama"], Path(scratch) / "home"
        results = soak(tiny, home, parser.parse_args().requests, ROUNDS)
    for victim, result in zip(ROUNDS, results, strict=True):
        print(f"\n{victim or 'nothing'} killed. The clients' count, and the bill less that count:")
        for name, (counted, bill) in result.items():
            cells = (f"{counted[x]:7} {bill[x] - counted[x]:+5} {x}" for x in COUNTS)
            print(f"  {name:7}", *cells)


if __name__ == "__main__":
    main()
