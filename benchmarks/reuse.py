"""What the prefix cache and drafts save, and what drafts cost where they miss."""

import random
import statistics
import time
from pathlib import Path

from benchmarks.workload import MODEL, VOCAB_SIZE
from examples.local_server import local_server
from loraplex_client import Client

ADAPTERS, RUNS = Path("examples/adapters"), 5
SOURCE = """def moving_average(values, window):
    if window <= 0:
        raise ValueError("the window must be positive")
    totals = [0.0]
    for value in values:
        totals.append(totals[-1] + value)
    return [(totals[end] - totals[end - window]) / window for end in range(window, len(totals))]
"""
# name: the prompt, and the temperature
TASKS = {
    "copying": (f"{SOURCE}\n# The same function again:\n{SOURCE[:25]}", 0),
    "free writing": ("Here is a story about a lighthouse keeper.", 1),
}


def time_first_tokens(client: Client) -> tuple[float, float]:
    """Seconds for a new system prompt of 1,000 tokens, and for the same with another question."""
    system, times = random.choices(range(100, VOCAB_SIZE), k=1000), []
    for _ in range(2):
        prompt, start = system + random.choices(range(100, VOCAB_SIZE), k=16), time.perf_counter()
        client.generate(prompt, "pirate", max_tokens=1)
        times.append(time.perf_counter() - start)
    return times[0], times[1]


def time_task(client: Client, prompt: str, temperature: float, seed: int) -> tuple[float, str]:
    """Tokens each second after the first, and the text."""
    options = {"max_tokens": 80, "temperature": temperature, "seed": seed, "ignore_eos": True}
    pieces = [(time.perf_counter(), piece) for piece in client.stream(prompt, **options)]
    count = sum(len(piece.token_ids) for _, piece in pieces[1:])
    return count / (pieces[-1][0] - pieces[0][0]), "".join(piece.text for _, piece in pieces)


def main() -> None:
    with (
        local_server(MODEL, ADAPTERS) as first,
        local_server(MODEL, ADAPTERS, "--draft-tokens=8") as second,
        Client(first.url) as plain,
        Client(second.url) as drafting,
    ):
        plain.generate([1], "pirate", max_tokens=1)
        cold, warm = map(
            statistics.median, zip(*(time_first_tokens(plain) for _ in range(RUNS)), strict=True)
        )
        print(f"\nfirst token: {cold * 1e3:.0f} ms, and {warm * 1e3:.0f} ms when cached", end=", ")
        print(f"{cold / warm:.0f} times sooner (target: 10)")
        for name, task in TASKS.items():
            # The two take turns, so that a slow spell of the machine touches both.
            runs = [[time_task(c, *task, seed) for c in (plain, drafting)] for seed in range(RUNS)]
            same = sum(without[1] == drafted[1] for without, drafted in runs)
            slow, fast = (statistics.median(run[i][0] for run in runs) for i in range(2))
            print(
                f"{name}: {slow:.0f} tokens/s, and {fast:.0f} with drafts ({fast / slow:.2f})",
                end="",
            )
            print(f"; the same text in {same} of {RUNS} runs")


if __name__ == "__main__":
    main()
