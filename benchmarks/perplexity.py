"""What --quantize int8 costs in perplexity, on the prose of Python's own language reference."""

import math
import statistics
from pydoc_data.topics import topics

from benchmarks.workload import MODEL
from loraplex import Engine, Request, Settings

PASSAGES, TOKENS = 24, 512


def perplexity(engine: Engine, adapter: str | None) -> float:
    texts = (engine.tokenize(Request(text=text[:4000])) for _, text in sorted(topics.items()))
    passages = [tokens[:TOKENS] for tokens in texts if len(tokens) >= TOKENS][:PASSAGES]
    sampling = {"max_tokens": 1, "prompt_logprobs": 0}
    requests = [Request(input_ids=ids, adapter=adapter, sampling=sampling) for ids in passages]
    scores = [
        entry[token]["logprob"]
        for ids, (output,) in zip(passages, engine.generate(requests), strict=True)
        for token, entry in zip(ids[1:], output.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(-statistics.mean(scores))


def main() -> None:
    figures = []
    for quantize in (None, "int8"):
        with Engine(Settings(MODEL, "examples/adapters", quantize=quantize)) as engine:
            figures.append([perplexity(engine, adapter) for adapter in (None, "pirate")])
    for name, plain, int8 in zip(("base", "pirate"), *figures, strict=True):
        print(f"{name}: {plain:.3f}, and {int8:.3f} in int8 ({int8 / plain - 1:+.2%})")


if __name__ == "__main__":
    main()
