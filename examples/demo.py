"""Streams one question through the base model and three adapters at once, in live columns."""

import argparse
import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from examples.local_server import local_server
from loraplex_client import AsyncClient

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = Path(__file__).parent / "adapters"
COLOURS = {"": "white", "pirate": "yellow", "json": "cyan", "newsflash": "magenta"}


@dataclass
class Column:
    adapter: str
    text: str = ""
    num_tokens: int = 0


def render(question: str, columns: list[Column], seconds: float) -> Group:
    table = Table(title=Text(question, "bold"), expand=True)
    for column in columns:
        table.add_column(column.adapter or "base model", ratio=1, style=COLOURS[column.adapter])
    table.add_row(*(Text(column.text.strip(), overflow="fold") for column in columns))
    total = sum(column.num_tokens for column in columns)
    speed = f"{total} tokens in {seconds:.1f} s: {total / seconds:.0f} tokens/s across the batch"
    return Group(table, Text(speed, "dim"))


async def ask(url: str, question: str) -> None:
    columns = [Column(adapter) for adapter in COLOURS]
    chat = [{"role": "user", "content": question}]
    async with AsyncClient(url) as client:
        start = time.perf_counter()

        async def fill(column: Column, live: Live) -> None:
            async for piece in client.stream(chat, column.adapter, max_tokens=80, temperature=0):
                column.text += piece.text
                column.num_tokens += len(piece.token_ids)
                live.update(render(question, columns, time.perf_counter() - start))

        with Live(refresh_per_second=15) as live:
            await asyncio.gather(*(fill(column, live) for column in columns))
        shared = (await client.info())["most_adapters_in_a_step"]
    print(f"\nOne copy of the model, with up to {shared} adapters in each forward pass.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is a black hole?")
    question = parser.parse_args().question
    with local_server(MODEL, ADAPTERS) as server:
        asyncio.run(ask(server.url, question))
    Console(soft_wrap=True, highlight=False).print(
        f"Keep it running with: .venv/bin/loraplex serve {MODEL} --adapters examples/adapters"
    )


if __name__ == "__main__":
    main()
