"""A long run of mixed traffic on a tiny model, with cancellations, replacements and reloads."""

import argparse
import asyncio
import contextlib
import json
import random
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from benchmarks.random_adapters import link_adapter
from loraplex.adapters.peft.files import content_digest
from loraplex.registry.files import CONFIG_FILE, WEIGHTS_FILES
from loraplex_client import AsyncClient, Completion, InvalidArgumentError, NotFoundError
from tests.support.engines import GREEDY
from tests.support.judge import Judge
from tests.support.server import Server, wait_for
from tests.support.tiny import ADAPTERS, Tiny, Zoo, random_prompt

CALLERS, HANG_SECONDS, JUDGED, ROUNDS = 32, 120, 60, 5
BAD = [
    (NotFoundError, {"adapter": "nobody"}),
    (InvalidArgumentError, {"adapter": "broken"}),
    (InvalidArgumentError, {"temperature": -1}),
    (InvalidArgumentError, {"max_tokens": 10_000}),
    (InvalidArgumentError, {"regex": "("}),
]


class Footprint(NamedTuple):
    processes: int
    memory: int
    shared: int


class Folder:
    """Served names, each a link to a version that never changes."""

    def __init__(self, source: Tiny, home: Path, count: int, draw: random.Random) -> None:
        self.served, self.versions = home / "served", home / "versions"
        self._source, self._draw = source, draw
        self.history: defaultdict[str, dict[str, str]] = defaultdict(dict)  # versions, by digest
        self.names = [f"a{number}" for number in range(count)]
        (self.served / "broken").mkdir(parents=True)
        (self.served / "broken" / CONFIG_FILE).write_text("{")
        for name in self.names:
            self.replace(name)

    def replace(self, name: str) -> None:
        version = self.versions / f"{name}-{len(self.history[name])}-{self._draw.getrandbits(32)}"
        source = self._source.adapters / self._draw.choice([*ADAPTERS])
        link_adapter(version, source, self._draw.uniform(1, 16))
        config, weights = ((version / x).read_bytes() for x in (CONFIG_FILE, WEIGHTS_FILES[0]))
        self.history[name][content_digest({CONFIG_FILE: config, "weights": weights})] = version.name
        (self.served / ".new").symlink_to(version)
        (self.served / ".new").replace(self.served / name)


class Soak:
    def __init__(self, server: Server, folder: Folder, draw: random.Random) -> None:
        self._server, self._folder, self._draw = server, folder, draw
        self.outcomes = Counter[str]()
        self.answers: list[tuple[str, list[int], Completion]] = []

    async def round(self, count: int, *, reload: bool) -> None:
        turns = iter(range(count))

        async def keep_asking(client: AsyncClient) -> None:
            for _ in turns:
                self.outcomes[await asyncio.wait_for(self._ask(client), HANG_SECONDS)] += 1

        async with self._server.async_client() as client, asyncio.TaskGroup() as group:
            for _ in range(CALLERS):
                group.create_task(keep_asking(client))
            if reload:
                group.create_task(self._reload())

    def settle(self) -> Footprint:
        """Waits for the pool to empty, and for every replaced engine to end."""

        def has_one_engine() -> bool:
            with contextlib.suppress(psutil.NoSuchProcess):
                return sum(p.name().startswith("triton_python") for p in self._processes()) == 1
            return False

        with self._server.client() as client:
            keys = ("running", "waiting", "kv_pages")
            wait_for(lambda: not any(map(client.info().get, keys)), HANG_SECONDS)
        wait_for(has_one_engine, HANG_SECONDS)
        wait_for(lambda: self._server.metric("kv_cache_usage") == 0, HANG_SECONDS)
        processes = [psutil.Process(self._server.process.pid), *self._processes()]
        paths = {m.path for p in processes for m in p.memory_maps() if "/dev/shm/" in m.path}
        shared = sum(Path(path).stat().st_blocks * 512 for path in paths if Path(path).exists())
        return Footprint(len(processes), sum(p.memory_full_info().uss for p in processes), shared)

    def _processes(self) -> list[psutil.Process]:
        return [p for p in self._server.descendants() if p.status() != psutil.STATUS_ZOMBIE]

    async def _ask(self, client: AsyncClient) -> str:
        draw, names = self._draw, self._folder.names
        name = names[int(len(names) * draw.random() ** 3)]
        prompt = random_prompt(draw.choice([3, 20, 40, 70]), draw.randrange(50))
        options: dict[str, Any] = {"adapter": name, "max_tokens": draw.randint(1, 24), **GREEDY}
        luck = draw.random()
        if luck < 0.005:
            self._folder.replace(name)
        elif luck < 0.055:
            kind, fault = draw.choice(BAD)
            try:
                await client.generate(prompt, **options | fault)
            except kind:
                return "refused"
            raise AssertionError(f"{fault} was answered")
        elif luck < 0.155:
            task = asyncio.create_task(client.generate(prompt, **options))
            await asyncio.sleep(0.05 * draw.random())
            if task.cancel():
                return "cancelled"
            task.result()
            return "answered"

        if draw.random() < 0.5:
            answer = await client.generate(prompt, **options)
        else:
            answer, *later = [piece async for piece in client.stream(prompt, **options)]
            for piece in later:
                answer.token_ids.extend(piece.token_ids)
                answer.token_logprobs.extend(piece.token_logprobs)
        assert len(answer.token_ids) == options["max_tokens"]
        self.answers.append((self._folder.history[name][answer.adapter_digest], prompt, answer))
        return "answered"

    async def _reload(self) -> None:
        url = f"{self._server.url('http')}/v2"
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=300) as http:
            config = (await http.get("/models/loraplex/config")).json()
            config["parameters"]["timeout"]["string_value"] = str(self._draw.uniform(500, 600))
            body = {"parameters": {"config": json.dumps(config)}}
            (await http.post("/repository/models/loraplex/load", json=body)).raise_for_status()
        self.outcomes["reloads"] += 1


def soak(tiny: Tiny, home: Path, requests: int, adapters: int, rounds: int) -> list[Footprint]:
    """Raises unless every request ends as it should. Returns the footprint after each round."""
    draw = random.Random(0)
    folder = Folder(tiny, home, adapters, draw)
    flags = ["--model-control", "--memory=2MiB", "--host-cache=8MiB"]
    with Server.serve(Tiny(tiny.model, folder.served), *flags) as server:
        run, footprints, start = Soak(server, folder, draw), [], time.monotonic()
        for number in range(rounds):
            # The last round shares its engine with the one before, so that a leak there shows.
            asyncio.run(run.round(requests // rounds, reload=number < rounds - 1))
            footprints.append(run.settle())
            print(f"{time.monotonic() - start:4.0f} s: {dict(run.outcomes)}, {footprints[-1]}")
        assert "Restarting" not in server.log, server.log
    judge = Judge(tiny.model, folder.versions)
    for version, prompt, answer in draw.sample(run.answers, JUDGED):
        judge.check(version, prompt, answer)
    return footprints


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    with tempfile.TemporaryDirectory() as scratch:
        tiny = Zoo(Path(scratch))["llama"]
        first, *_, last = soak(tiny, Path(scratch), parser.parse_args().requests, 500, ROUNDS)
    growth = {name: getattr(last, name) / getattr(first, name) - 1 for name in ("memory", "shared")}
    print(f"None was lost or hung, {JUDGED} answers equal PEFT, and the pool is empty.")
    print(f"Since round one, memory grew {growth['memory']:.1%}, /dev/shm {growth['shared']:.1%}")
    if max(growth.values()) >= 0.05:
        raise SystemExit("That is over the limit of 5%.")


if __name__ == "__main__":
    main()
