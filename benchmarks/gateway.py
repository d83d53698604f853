"""What the OpenAI gateway costs on the standard workload, beside a gRPC client of Triton."""

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

from benchmarks import workload
from benchmarks.workload import MODEL, NAMES, NEW_TOKENS, SAMPLING, fresh_prompt
from examples.local_server import LocalServer, local_server
from loraplex_client import AsyncClient

ROUNDS = int(sys.argv[1]) if sys.argv[1:] else 9


async def compare(server: LocalServer, stream: bool) -> list[tuple[float, float]]:
    """Tokens each second, directly and through the gateway, in each round."""
    async with (
        AsyncClient(server.url) as client,
        httpx.AsyncClient(base_url=server.gateway, trust_env=False, timeout=600) as http,
    ):

        async def direct(name: str) -> None:
            if stream:
                _ = [piece async for piece in client.stream(fresh_prompt(), name, **SAMPLING)]
            else:
                await client.generate(fresh_prompt(), name, **SAMPLING)

        async def fronted(name: str) -> None:
            body = {"model": name, "prompt": fresh_prompt(), "stream": stream, **SAMPLING}
            reply = await http.post("/v1/completions", json=body)
            assert '"length"' in reply.text, reply.text

        async def speed(through_gateway: bool) -> float:
            start = time.perf_counter()
            await asyncio.gather(*map(fronted if through_gateway else direct, NAMES))
            return len(NAMES) * NEW_TOKENS / (time.perf_counter() - start)

        await speed(True)
        rounds = []
        for number in range(ROUNDS):
            # Each goes first in turn, so that the machine's drift favours neither.
            speeds = {way: await speed(way) for way in (bool(number % 2), not number % 2)}
            rounds.append((speeds[False], speeds[True]))
        return rounds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        workload.write_adapters(Path(scratch))
        with local_server(MODEL, Path(scratch), "--memory=1GiB", "--device=cpu") as server:
            for stream in (False, True):
                rounds = asyncio.run(compare(server, stream))
                direct, fronted = map(statistics.median, zip(*rounds, strict=True))
                costs = sorted(1 - behind / plain for plain, behind in rounds)
                print(
                    f"{'streamed' if stream else 'unstreamed'}: {direct:.0f} tokens/s, and "
                    f"{fronted:.0f} through the gateway. The median cost is "
                    f"{statistics.median(costs):.1%} (target: 5%; "
                    f"{costs[0]:.1%} to {costs[-1]:.1%})"
                )


if __name__ == "__main__":
    main()
