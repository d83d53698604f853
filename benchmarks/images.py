"""How long SmolVLM takes over a picture, and what that does to another request's stream."""

import asyncio
import time
from itertools import pairwise

import numpy as np
from PIL import Image

from examples.local_server import local_server
from loraplex_client import AsyncClient

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


async def time_picture(client: AsyncClient, seed: int) -> float:
    """Seconds to the first token."""
    pixels = np.random.RandomState(seed).randint(0, 256, (480, 640, 3), np.uint8)
    start = time.perf_counter()
    await client.generate([Image.fromarray(pixels), "This picture shows"], max_tokens=1)
    return time.perf_counter() - start


async def gaps_during(client: AsyncClient, other: asyncio.Task[object]) -> np.ndarray:
    """In ms, of text requests that follow one another until `other` is done."""
    gaps = []
    while not other.done():
        stream = client.stream("Once upon a time", max_tokens=100, ignore_eos=True)
        times = [time.perf_counter() async for piece in stream for _ in piece.token_ids]
        gaps += [later - earlier for earlier, later in pairwise(times)]
    return 1000 * np.percentile(gaps, [50, 99, 100])


async def measure(url: str) -> None:
    async with AsyncClient(url) as client:
        quiet = await gaps_during(client, asyncio.create_task(asyncio.sleep(5)))
        alone, cached = await time_picture(client, 0), await time_picture(client, 0)
        picture = asyncio.create_task(time_picture(client, 1))
        busy = await gaps_during(client, picture)
    print(f"\nfirst token: {alone:.1f} s alone, {cached:.1f} s if cached", end=", ")
    print(f"{picture.result():.1f} s beside a stream")
    for name, gaps in (("alone", quiet), ("beside a picture", busy)):
        print(
            "a stream's gaps, {}: median {:.0f} ms, p99 {:.0f}, longest {:.0f}".format(name, *gaps)
        )


if __name__ == "__main__":
    with local_server(MODEL) as server:
        asyncio.run(measure(server.url))
