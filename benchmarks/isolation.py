"""How long a short request takes beside each of another adapter's heavy loads."""

import asyncio
import json
import random
import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import httpx
import psutil
import torch
import transformers

from benchmarks.heavy_loads import (
    ALONE,
    COLD,
    HEAVY,
    LARGE,
    PINNED,
    PLAIN,
    WARM,
    Body,
    Load,
    completion,
)
from benchmarks.random_adapters import link_adapter, write_adapter
from benchmarks.workload import MODEL, RANK, fresh_prompt
from examples.local_server import LocalServer, local_server
from loraplex.loading.download import locate_model
from loraplex_client import AsyncClient

TARGET = 5
# Each load is probed for this long, and then until each probe has this many times that count.
SECONDS, LEAST_TIMES, PATIENCE_SECONDS = 6, 7, 120


def _short(adapter: str) -> Body:
    return completion(fresh_prompt(16), model=adapter, max_tokens=8, temperature=0)


PROBES: dict[str, Callable[[], tuple[str, str, Body | None]]] = {
    "short request": lambda: ("POST", "/v1/completions", _short(WARM)),
    "short request, pinned": lambda: ("POST", "/v1/completions", _short(PINNED)),
    "short request, cold": lambda: ("POST", "/v1/completions", _short(random.choice(COLD))),
    "/v1/models": lambda: ("GET", "/v1/models", None),
    "small /tokenize": lambda: ("POST", "/tokenize", {"model": WARM, "prompt": "A few words."}),
}


@dataclass
class Trial:
    times: dict[str, list[float]]  # by probe
    num_ended: int = 0  # of the load's calls
    peak_bytes: int = 0
    failures: list[str] = field(default_factory=list)


def write_tiny_model(folder: Path) -> Path:
    """SmolLM2's vocabulary on two narrow layers. All but the forward pass then weighs the most."""
    source = locate_model(MODEL, weights=False)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16}
    config = transformers.AutoConfig.from_pretrained(
        source, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    for path in source.glob("tokenizer*.json"):
        shutil.copy(path, folder)
    return folder


def _write_adapters(folder: Path, model: Path) -> int:
    """Returns the size of a host cache that holds the small ones and four of the large."""
    write_adapter(folder / HEAVY, model, RANK, 0)
    write_adapter(folder / LARGE[0], model, 8 * RANK, 1)
    for source, names in ((HEAVY, [WARM, PINNED, *COLD]), (LARGE[0], LARGE[1:])):
        for alpha, name in enumerate(names):
            link_adapter(folder / name, folder / source, 1 + alpha / 100)
    return int(4.9 * (folder / LARGE[0] / "adapter_model.safetensors").stat().st_size)


def _connect(server: LocalServer) -> httpx.AsyncClient:
    # Plain HTTP, so loading certificates for each client would only take time.
    return httpx.AsyncClient(base_url=server.gateway, trust_env=False, timeout=None, verify=False)


async def _call_for_ever(server: LocalServer, load: Load, caller: int, trial: Trial) -> None:
    async with _connect(server) as http:
        while True:
            body, headers = json.dumps(load.body(caller)), {"content-type": "application/json"}
            async with http.stream("POST", load.route, content=body, headers=headers) as response:
                if response.is_error:
                    trial.failures.append((await response.aread()).decode()[:300])
                    return
                async for _ in response.aiter_raw():
                    if load.leaves_early:
                        break
            trial.num_ended += 1


async def _try(server: LocalServer, load: Load) -> Trial:
    trial = Trial({probe: [] for probe in load.probes})
    async with AsyncClient(server.url) as client, _connect(server) as http:
        engine = psutil.Process((await client.info())["ranks"][0]["pid"])

        async def probe(name: str) -> float:
            (method, route, body), start = PROBES[name](), time.perf_counter()
            (await http.request(method, route, json=body)).raise_for_status()
            return time.perf_counter() - start

        async def is_running() -> bool:
            trial.peak_bytes = max(trial.peak_bytes, engine.memory_info().rss)
            if trial.failures or any(task.done() for task in callers):
                raise SystemExit(f"{load.title} did not keep running: {trial.failures[:1]}")
            return (await client.info())["running"] >= load.running

        def is_enough() -> bool:
            has_run = load.running or not load.callers or trial.num_ended >= 2
            return bool(has_run) and min(map(len, trial.times.values())) >= LEAST_TIMES

        while (info := await client.info())["running"] or info["waiting"]:
            await asyncio.sleep(0.1)
        for name in load.probes:
            await probe(name)
        calls = (_call_for_ever(server, load, caller, trial) for caller in range(load.callers))
        callers = [*map(asyncio.create_task, calls)]
        start = time.monotonic()
        try:
            while time.monotonic() - start < SECONDS or not is_enough():
                if time.monotonic() - start > PATIENCE_SECONDS:
                    raise SystemExit(f"Too few probes ended while {load.title} ran: {trial}")
                for name in load.probes:
                    # The load has the server to itself meanwhile, so the probe meets a full step.
                    await asyncio.sleep(random.uniform(0.1, 0.3))
                    if await is_running():
                        seconds = await probe(name)
                        trial.times[name] += [seconds] * await is_running()
        finally:
            for task in callers:
                task.cancel()
            await asyncio.gather(*callers, return_exceptions=True)
    return trial


def measure(scratch: Path, loads: Sequence[Load], *, tiny: bool) -> bool:
    """Prints a table, and returns whether every median is within the target."""
    model = write_tiny_model(scratch / "model") if tiny else locate_model(MODEL)
    host_cache = _write_adapters(scratch / "adapters", model)
    flags = ("--device=cpu", "--memory=1GiB", f"--host-cache={host_cache}", f"--pin={PINNED}")
    with local_server(model, scratch / "adapters", *flags) as server:
        first = [(load, asyncio.run(_try(server, load))) for load in (ALONE, PLAIN)]
        plain = {name: statistics.median(times) for name, times in first[1][1].times.items()}
        worst_ratio = 0.0
        print("\n| beside | probe | median | worst | ratio | engine's peak RSS |")
        print("|---" * 6 + "|")
        later = ((load, asyncio.run(_try(server, load))) for load in loads)
        for load, trial in chain(first, later):
            for name, times in trial.times.items():
                median = statistics.median(times)
                ratio = median / max(plain["short request"], plain.get(name, 0))
                worst_ratio = max(worst_ratio, ratio)
                print(
                    f"| {load.title} | {name} | {median * 1e3:.0f} ms | {max(times) * 1e3:.0f} ms "
                    f"| {ratio:.1f} | {trial.peak_bytes / 1e9:.2f} GB |",
                    flush=True,
                )
    print(f"\nthe worst ratio of medians: {worst_ratio:.1f} (target: {TARGET})")
    return worst_ratio <= TARGET
